"""Prints text, tables and progress. Names from a model are never interpreted as markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from isp2npu.support import progress

_REDIRECTED_WIDTH = 160
"""The line width when stdout is not a terminal."""


def print_lines(*lines: str) -> None:
    """Print each of `lines` on stdout, without wrapping."""
    for line in lines:
        _create_console().print(Text(_sanitize_text(line)), soft_wrap=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print a table and a blank line. Empty columns are omitted, as is a table without rows."""
    cells = [["" if value is None else _sanitize_text(value) for value in row] for row in rows]
    if not cells:
        return
    columns = [index for index in range(len(headings)) if any(row[index] for row in cells)]
    table = Table(box=None, pad_edge=False)
    for index in columns:
        table.add_column(headings[index], overflow="fold")
    for row in cells:
        table.add_row(*(Text(row[index]) for index in columns))
    _create_console().print(table, end="")
    print_lines("")


@contextmanager
def show_progress() -> Iterator[None]:
    """Show progress on stderr: a bar in a terminal, and otherwise one line for each stage."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn())
    bar = Progress(*columns, TimeElapsedColumn(), console=console, transient=True)
    task = bar.add_task("load", total=None)

    def update_progress(label: str, completed: int, total: int) -> None:
        bar.update(task, description=label, completed=completed, total=total)
        if completed == 0 and not console.is_terminal:
            console.print(f"{label} ...")

    with progress.listen(update_progress):
        if console.is_terminal:
            with bar:
                yield
        else:
            yield


def _create_console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if console.is_terminal:
        return console
    return Console(markup=False, emoji=False, width=_REDIRECTED_WIDTH)


def _sanitize_text(value: Any) -> str:
    """Replace control characters with `?`, and escape those that stdout's encoding lacks.

    A name in a model could otherwise inject terminal escape sequences.
    """
    text = "".join(char if char.isprintable() or char == "\n" else "?" for char in str(value))
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
