"""Finding and decoding image files."""

import os
import struct
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image

from isp2npu.data.arrays import load_numpy
from isp2npu.data.decoding import TiffPage, decode_image, decode_tiff, is_tiff, list_tiff_pages
from isp2npu.support.errors import InputError, get_first_line
from isp2npu.support.files import read_text
from isp2npu.support.typing import Array

SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".pnm",
    ".ppm", ".tif", ".tiff", ".webp",
})  # fmt: skip
LIST_SUFFIXES = frozenset({".txt", ".lst", ".list"})
MAX_PIXELS = 150_000_000

_UNSUPPORTED_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".dng", ".exr", ".hdr", ".heic", ".heif", ".hif", ".jxl", ".nef",
    ".orf", ".pef", ".raf", ".raw", ".rw2", ".srw",
})  # fmt: skip
_CONVERSION_HINT = "Convert to RGB PNG, TIFF or JPEG"


def find_images(path: Path, suffixes: frozenset[str] = SUFFIXES) -> list[Path]:
    """Return the files with `suffixes` under a directory, a list file's entries, or else `[path]`.

    Directories are searched recursively and sorted, without hidden files.

    Raises:
        InputError: There are no images, a listed file is missing, or a format is unsupported.
    """
    if path.is_dir():
        files = sorted(_walk_files(path))
        images = [file for file in files if file.suffix.lower() in suffixes]
        _check_skipped_files(path, files, images)
    elif path.suffix.lower() in LIST_SUFFIXES:
        images = _read_list_file(path)
    else:
        images = [path]
    if not images:
        raise InputError(f"There are no images in {path}.")
    return images


def _walk_files(root: Path) -> Iterator[Path]:
    for parent, subdirectories, names in os.walk(root, followlinks=True):
        directory = Path(parent)
        # A symbolic link to an ancestor would list the same files endlessly.
        subdirectories[:] = [
            name
            for name in subdirectories
            if not name.startswith(".")
            and not directory.resolve().is_relative_to((directory / name).resolve())
        ]
        yield from (directory / name for name in names if not name.startswith("."))


def _check_skipped_files(directory: Path, files: Sequence[Path], images: Sequence[Path]) -> None:
    """Refuse unsupported images, unless each has a supported copy, as in RAW+JPEG pairs."""
    stems = {image.stem.casefold() for image in images}
    skipped = [
        file
        for file in files
        if file.suffix.lower() in _UNSUPPORTED_SUFFIXES and file.stem.casefold() not in stems
    ]
    if skipped:
        counts = Counter(file.suffix.lower() for file in skipped)
        summary = ", ".join(f"{count} {suffix}" for suffix, count in counts.items())
        raise InputError(
            f"{directory} has images in an unsupported format ({summary}), such as {skipped[0]}. "
            f"{_CONVERSION_HINT}, or pass a .txt file that lists the other images."
        )


def _read_list_file(path: Path) -> list[Path]:
    files = []
    for line_number, line in enumerate(read_text(path).splitlines(), 1):
        entry = line.strip().strip('"')
        if entry and not entry.startswith("#"):
            files.append(path.parent / entry.replace("\\", "/"))
            if not files[-1].is_file():
                raise InputError(
                    f"{path}, line {line_number}: there is no file {entry!r}. Each line is one "
                    "path, relative to the list file, or a comment that starts with #."
                )
    return files


def list_pages(path: Path) -> Sequence[TiffPage | None]:
    """Return the `page` argument of `read_image` for each image in the file `path`."""
    if path.suffix.lower() not in (".tif", ".tiff"):
        return [None]
    with _report_decoding_errors(path):
        return list_tiff_pages(path) if is_tiff(path) else [None]


def read_image(path: Path, page: TiffPage | None = None) -> Array:
    """Return the stored values of an image as upright [height, width, 1 or 3].

    Args:
        path: An image file, or a .npy file of one frame.
        page: One of `list_pages(path)`. A multi-page TIFF file is refused without it.
    """
    suffix = path.suffix.lower()
    if suffix == ".npy":
        values = np.squeeze(load_numpy(path))
        if values.ndim != 2 and values.shape[2:] != (3,):
            raise InputError(f"{path} has the shape {list(values.shape)}, not that of one frame.")
        return np.atleast_3d(np.array(values))
    with _report_decoding_errors(path):
        if suffix in _UNSUPPORTED_SUFFIXES:
            raise ValueError(f"the format {suffix} is not supported. {_CONVERSION_HINT}.")
        if is_tiff(path):
            pages = [page] if page else list_tiff_pages(path)
            if len(pages) > 1:
                raise ValueError(f"it has {len(pages)} pages. Save one frame per file.")
            _check_pixel_count(pages[0].pixel_count)
            return decode_tiff(path, pages[0])
        with Image.open(path) as image:
            _check_pixel_count(image.width * image.height)
            return decode_image(path, image)


def _check_pixel_count(pixel_count: int) -> None:
    if pixel_count > MAX_PIXELS:
        raise ValueError(f"it has more than {MAX_PIXELS:,} pixels")


@contextmanager
def _report_decoding_errors(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (
        OSError, ValueError, SyntaxError, RuntimeError, LookupError, TypeError, ArithmeticError,
        struct.error, Image.DecompressionBombError,
    ) as error:  # fmt: skip
        reason = getattr(error, "strerror", None) or get_first_line(error)
        raise InputError(f"Cannot read the image {path}: {reason}") from error
