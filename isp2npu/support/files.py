"""Atomic file output, protection of input files, and text input."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import count
from pathlib import Path
from uuid import uuid4

from isp2npu.support.errors import InputError
from isp2npu.support.signals import unwind_on_termination


def check_destinations(destinations: Iterable[Path], sources: Iterable[Path]) -> None:
    """Validate output paths, so that a command can fail before it computes anything.

    Raises:
        InputError: A destination is repeated, is not a writable regular file, or is one of the
            input files `sources`, under any name.
    """
    get_source_ids = cache(lambda: {_get_file_id(path) for path in sources if path.exists()})
    resolved_paths = set()
    for path in destinations:
        if path.resolve() in resolved_paths:
            raise InputError(f"Two results would both be written to {path}.")
        resolved_paths.add(path.resolve())
        _check_regular_file(path)
        if path.exists() and _get_file_id(path) in get_source_ids():
            raise InputError(f"Refusing to write over the input {path}. Choose another name.")
        directory = next(parent for parent in path.resolve().parents if parent.exists())
        if not directory.is_dir() or not os.access(directory, os.W_OK):
            raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _check_regular_file(path: Path) -> None:
    if path.is_dir():
        raise InputError(f"Cannot write {path}: it is a directory. Pass a file name.")
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is a pipe, socket or device. Pass a file name.")


@unwind_on_termination()
def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write all `contents` to temporary files, then rename each atomically to its path.

    Missing directories are created, and symbolic links are followed. No temporary file remains
    after an error or a termination signal.

    Raises:
        InputError: A file cannot be written.
    """
    temporary_paths: dict[Path, Path] = {}
    try:
        for path, content in contents.items():
            _check_regular_file(path)
            target = path.resolve()
            target.parent.mkdir(parents=True, exist_ok=True)
            temporary_paths[target] = target.with_name(f".{uuid4().hex}.part")
            temporary_paths[target].write_bytes(content)
        for path, temporary in temporary_paths.items():
            temporary.replace(path)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        for temporary in temporary_paths.values():
            temporary.unlink(missing_ok=True)


def move_to_backup(path: Path) -> Path:
    """Rename `path` to the first unused of `NAME.bak`, `NAME.bak1`, ..., and return that path.

    Raises:
        OSError: The file cannot be renamed.
    """
    candidates = (path.with_name(f"{path.name}.bak{number or ''}") for number in count())
    return path.rename(next(candidate for candidate in candidates if not candidate.exists()))


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file without its byte order mark, or raise an `InputError`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from error
