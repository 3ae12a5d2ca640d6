"""Class labels in a text or CSV file: one per line, or beside each sample's name."""

import csv
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from isp2npu.data.samples import is_in_memory, normalize_name
from isp2npu.support.errors import InputError
from isp2npu.support.files import read_text
from isp2npu.support.typing import Array

UNLABELLED = -1
"""The class of a sample that has no label."""

_LABEL_HEADING = re.compile(r"label|class|target|category", re.IGNORECASE)
_INDEX_HEADING = re.compile(r"|#|id|idx|index|row|no\.?|unnamed: \d+", re.IGNORECASE)

type _SampleIndex = dict[tuple[str, ...], list[int]]
"""The indices of the samples whose paths end in each sequence of path components."""


@dataclass(frozen=True)
class _Row:
    path: Path
    line_number: int
    text: str
    cells: list[str]

    def get_cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    def build_error(self, cause: str) -> InputError:
        return InputError(f"{self.path}, line {self.line_number}: {cause}: {self.text!r}")

    def parse_label(self, column: int) -> int:
        label = _parse_integer(self.get_cell(column))
        if label is None:
            raise self.build_error(f"expected a 0-based class number in column {column + 1}")
        return label


def read_label_table(path: Path, sample_names: Sequence[str]) -> Array:
    """Return the class of each sample, or UNLABELLED.

    Titles, comments and rows for other samples are skipped.

    Raises:
        InputError: The file is ambiguous, or a sample's row has no class number.
    """
    rows = [
        _Row(path, line_number, line, _split_cells(line))
        for line_number, line in enumerate(read_text(path).splitlines(), 1)
        if line.strip(' \t,;"\xa0') and not re.match(r"#(?![,;\t])", line.lstrip())
    ]
    samples = _index_by_path_suffix(sample_names)
    name_column = _find_name_column(rows, samples)
    bare_label_count = sum(len(row.cells) == 1 and _is_numeric(row) for row in rows)
    if name_column is None or bare_label_count > len(rows) / 2:
        return _read_in_order(path, rows, len(sample_names))
    matches = [row for row in rows if _split_path(row.get_cell(name_column)) in samples]
    label_column = _find_label_column(rows, matches, name_column)
    labels = np.full(len(sample_names), UNLABELLED)
    for row in matches:
        name, label = row.cells[name_column], row.parse_label(label_column)
        index, *other_indices = samples[_split_path(name)]
        if other_indices:
            raise row.build_error(f"several images are called {name}")
        if labels[index] not in (UNLABELLED, label):
            raise row.build_error(f"{name} has two different labels")
        labels[index] = label
    if (labels == UNLABELLED).any():
        _check_unmatched_rows(rows, samples, labels, name_column)
    return labels


def _read_in_order(path: Path, rows: list[_Row], sample_count: int) -> Array:
    """Read rows that name no sample: `label`, or `row_id, label` with consecutive ids."""
    start = next((index for index, row in enumerate(rows) if _is_numeric(row)), len(rows))
    if start == len(rows):
        return np.full(sample_count, UNLABELLED)
    header, rows = rows[start - 1] if start else None, rows[start:]
    column, column_count = 0, 1
    if len(rows[0].cells) == 2 and len(rows) == sample_count > 1:
        is_label_first = header is not None and _LABEL_HEADING.match(header.cells[0])
        if _is_row_counter(rows, 1 if is_label_first else 0):
            column, column_count = 0 if is_label_first else 1, 2
    for row in rows:
        if len(row.cells) != column_count:
            raise row.build_error(
                "the row names no sample. Expected one class number per line, without a thousands "
                f"separator, or row numbers that count all {sample_count} samples from 0 or 1"
            )
    if header and column_count == 1 and _INDEX_HEADING.fullmatch(header.cells[0]):
        raise header.build_error("the only column with numbers is an index, not a class")
    labels = [row.parse_label(column) for row in rows]
    if len(labels) != sample_count:
        skipped = f" Line {header.line_number}, {header.text!r}, is not one." if header else ""
        raise InputError(
            f"{path} must hold one integer for each of {sample_count} samples, but has "
            f"{len(labels)}.{skipped}"
        )
    return np.array(labels)


def _find_name_column(rows: list[_Row], samples: _SampleIndex) -> int | None:
    """Return the column whose cells match the most samples, or None if no cell matches."""
    votes: Counter[int] = Counter()
    for row in rows:
        for column, cell in enumerate(row.cells):
            is_number = _parse_integer(cell) is not None
            # The last number of a numeric row is its class, even if a sample has that stem.
            is_label = is_number and column == len(row.cells) - 1 and _is_numeric(row)
            if not is_label and _split_path(cell) in samples:
                # A file name identifies a sample better than a number that equals its stem.
                votes[column] += 1 if is_number else 3
    return min(votes, key=lambda column: (-votes[column], column), default=None)


def _find_label_column(rows: list[_Row], matches: list[_Row], name_column: int) -> int:
    """Return the column of class numbers, by its heading or by elimination."""
    column_count = max(len(row.cells) for row in matches)
    columns = [column for column in range(max(column_count, 2)) if column != name_column]
    numeric_columns = [
        column
        for column in columns
        if any(_parse_integer(row.get_cell(column)) is not None for row in matches)
    ]
    header_rows = [
        row
        for row in rows
        if row.line_number < matches[0].line_number
        and len(row.cells) >= column_count
        and all(_parse_integer(cell) is None for cell in row.cells)
    ]
    if header_rows:
        header = header_rows[-1]
        label_columns = [
            column for column in columns if _LABEL_HEADING.search(header.get_cell(column))
        ]
        if label_columns:
            candidates = [
                column for column in label_columns if column in numeric_columns
            ] or label_columns[:1]
        else:
            candidates = [
                column
                for column in numeric_columns
                if column_count == 2 or not _INDEX_HEADING.fullmatch(header.get_cell(column))
            ]
    elif column_count > 2 and 0 in numeric_columns:
        # The first of three columns may be a row index, in any order after a shuffle.
        is_counter = _is_row_counter([row for row in rows if len(row.cells) == column_count], 0)
        candidates = numeric_columns[1:] if is_counter else []
    else:
        candidates = numeric_columns or columns
    if len(candidates) != 1:
        raise matches[0].build_error(
            "expected one column of class numbers, or a heading 'label' above it"
        )
    return candidates[0]


def _check_unmatched_rows(
    rows: list[_Row], samples: _SampleIndex, labels: Array, name_column: int
) -> None:
    """Refuse a skipped row that is probably meant for a sample that has no label."""
    for row in rows:
        name = row.get_cell(name_column)
        if _split_path(name) in samples:
            continue
        if _is_numeric(row):
            raise row.build_error(
                "the row names no sample, and some samples have no row, so the numbers may be row "
                "ids or have a thousands separator. Use file names, or one class number per line"
            )
        for separator in re.finditer(r'[\s,;"]', row.text):
            indices = samples.get(_split_path(row.text[: separator.start()].strip('" ')), [])
            is_file_name = _parse_integer(row.text[: separator.start()]) is None
            if is_file_name and (labels[indices] == UNLABELLED).any():
                raise row.build_error("expected a sample's name and one class number")


def _split_cells(line: str) -> list[str]:
    """Split at the first of tab, semicolon, comma and the last space that yields an integer."""
    line = line.strip(" ").replace("\xa0", " ")
    splits = [
        next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for delimiter in "\t;,"
    ]
    splits = [cells for cells in splits if len(cells) > 1]
    splits.append([cell.strip('"') for cell in line.rsplit(maxsplit=1)])
    cells = next(
        (cells for cells in splits if any(_parse_integer(cell) is not None for cell in cells)),
        splits[0],
    )
    cells = [cell.strip() for cell in cells]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells


def _parse_integer(cell: str) -> int | None:
    try:
        # float() would read the file stem 1_2 as 12.
        value = float(cell.replace("_", " "))
    except ValueError:
        return None
    return int(value) if value.is_integer() and abs(value) < 2**31 else None


def _is_numeric(row: _Row) -> bool:
    return all(_parse_integer(cell) is not None for cell in row.cells)


def _is_row_counter(rows: list[_Row], column: int) -> bool:
    """Return whether `column` numbers `rows` consecutively from 0 or 1."""
    values = [_parse_integer(row.get_cell(column)) for row in rows]
    return any(values == list(range(start, start + len(rows))) for start in (0, 1))


def _split_path(name: str) -> tuple[str, ...]:
    return PurePosixPath(normalize_name(name).replace("\\", "/")).parts


def _index_by_path_suffix(sample_names: Sequence[str]) -> _SampleIndex:
    """Map each trailing part of a path, with or without its extension, to the samples' indices."""
    samples = defaultdict(list)
    for index, name in enumerate(sample_names):
        if is_in_memory(name):
            continue
        parts = _split_path(os.path.abspath(name))  # noqa: PTH100 (symbolic links stay unresolved)
        for path in {parts, (*parts[:-1], PurePosixPath(parts[-1]).stem)}:
            for start in range(len(path)):
                samples[path[start:]].append(index)
    return dict(samples)
