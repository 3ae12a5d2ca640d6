"""Naming and writing of the result files of `run`."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from io import BytesIO
from itertools import takewhile
from pathlib import Path

import numpy as np

from isp2npu.support.errors import InputError
from isp2npu.support.files import move_to_backup, write_files
from isp2npu.support.typing import Array


def build_result_paths(
    directory: Path, sample_names: Sequence[str], output_names: Sequence[str]
) -> list[dict[str, Path]]:
    """Return, for each sample, the distinct path `SAMPLE.OUTPUT.npy` of each output."""
    counts: dict[str, int] = defaultdict(int)

    def build_path(stem: str, output_name: str) -> Path:
        name = re.sub(r"[^\w.-]+", "_", f"{stem}.{output_name}")
        counts[name.casefold()] += 1
        count = counts[name.casefold()]
        return directory / (f"{name}.npy" if count == 1 else f"{name}#{count}.npy")

    return [
        {name: build_path(stem, name) for name in output_names}
        for stem in _build_stems(sample_names)
    ]


def _build_stems(sample_names: Sequence[str]) -> list[str]:
    """Return each sample's stem. Equal stems are prefixed with the directories that differ."""
    paths = [path.parent.resolve() / path.name for path in map(Path, sample_names)]
    directories = defaultdict(list)
    for path in paths:
        directories[path.stem.casefold()].append(path.parent.parts)
    common_depths = {
        stem: sum(
            1 for _ in takewhile(lambda level: len(set(level)) == 1, zip(*parts, strict=False))
        )
        for stem, parts in directories.items()
    }
    return [
        "_".join([*path.parent.parts[common_depths[path.stem.casefold()] :], path.stem])
        for path in paths
    ]


class ResultWriter:
    """Writes .npy files, and keeps each existing file of different content under a backup name."""

    def __init__(self) -> None:
        """Start with no backups."""
        self._backups: list[tuple[Path, Path]] = []

    def write_arrays(self, arrays: Mapping[Path, Array]) -> None:
        """Write each array to its path, which must have passed `check_destinations`."""
        contents = {path: _serialize_array(values) for path, values in arrays.items()}
        for path, content in contents.items():
            try:
                if path.is_file() and path.read_bytes() != content:
                    self._backups.append((path, move_to_backup(path)))
            except OSError as error:
                raise InputError(f"Cannot replace {path}: {error.strerror}.") from error
        write_files(contents)

    def describe_backups(self) -> str | None:
        """Return one warning for all backups so far, or None if there are none."""
        if not self._backups:
            return None
        path, backup = self._backups[0]
        message = f"{path} had different content, and was renamed to {backup.name}."
        if other_count := len(self._backups) - 1:
            message += f" {other_count} more file(s) were backed up in the same way."
        return message


def _serialize_array(values: Array) -> bytes:
    buffer = BytesIO()
    np.save(buffer, np.asarray(values, order="C"), allow_pickle=False)
    return buffer.getvalue()
