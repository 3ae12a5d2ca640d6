"""Depth datasets: directories of depth frames, guide images, confidence maps and ground truth."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from isp2npu.config.preprocessing import Role
from isp2npu.data.images import SUFFIXES, find_images, read_image
from isp2npu.data.samples import normalize_name
from isp2npu.graph.source import InputSpec
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, StrPath

_DIRECTORY_NAMES = {
    "depth": ("depth",),
    "image": ("image", "images", "rgb", "color", "colour", "guide"),
    "confidence": ("confidence",),
    "truth": ("truth",),
}
"""The accepted subdirectory names of each modality. If several exist, the last is used."""
_INPUT_NAME_HINTS: dict[Role, tuple[str, ...]] = {
    "confidence": ("conf",),
    "valid": ("mask", "valid"),
    "depth": ("depth",),
    "grey": ("gray", "grey", "guide", "image", "img", "luma"),
}
"""Substrings of the name of a single-channel input that indicate its role, by priority."""
_FRAME_SUFFIXES = SUFFIXES | {".npy"}


@dataclass(frozen=True)
class DepthDataset:
    """A directory with one subdirectory per modality, whose files correspond by stem.

    Attributes:
        directories: The subdirectories that exist, of "depth", "image", "confidence" and "truth".
        frames: The depth files.
    """

    directories: dict[str, Path]
    frames: list[Path]

    @classmethod
    def from_directory(cls, root: Path) -> DepthDataset | None:
        """Return the dataset in `root`, or None if `root` has no subdirectory `depth`."""
        if not root.is_dir():
            return None
        subdirectories = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
        if "depth" not in subdirectories:
            return None
        directories = {
            modality: subdirectories[name]
            for modality, names in _DIRECTORY_NAMES.items()
            for name in names
            if name in subdirectories
        }
        return cls(directories, find_frames(subdirectories["depth"]))

    def list_files(self, modality: str) -> list[Path]:
        """Return the file of `modality`, a key of `directories`, for each depth frame."""
        if modality not in self.directories:
            raise InputError(f"{self.directories['depth'].parent} has no directory '{modality}'.")
        if modality == "depth":
            return self.frames
        return match_files_by_stem(self.frames, self.directories[modality])


def find_frames(path: Path) -> list[Path]:
    """Return the images and .npy files that `path` holds or lists."""
    return find_images(path, _FRAME_SUFFIXES)


def match_files_by_stem(
    files: Sequence[Path], directory: Path, suffixes: frozenset[str] | None = None
) -> list[Path]:
    """Return, for each of `files`, the file under `directory` that has the same stem.

    Among several, the one whose parent directory has the same name is chosen.

    Raises:
        InputError: A file has no match, or no unique one.
    """
    paths_by_stem: dict[str, list[Path]] = defaultdict(list)
    for path in find_images(directory, suffixes or _FRAME_SUFFIXES):
        paths_by_stem[normalize_name(path.stem)].append(path)
    matches = []
    for file in files:
        candidates = paths_by_stem[normalize_name(file.stem)]
        preferred = [path for path in candidates if path.parent.name == file.parent.name]
        candidates = preferred or candidates
        if len(candidates) != 1:
            problem = "several files" if candidates else "no file"
            raise InputError(f"{directory} has {problem} called '{file.stem}', to go with {file}.")
        matches += candidates
    return matches


def infer_channel_roles(spec: InputSpec, channel_count: int) -> tuple[Role, ...]:
    """Infer what an input takes from a depth dataset, from its channel count and its name.

    Raises:
        InputError: `channel_count` is not 1, 3 (RGB) or 4 (RGB-D).
    """
    if channel_count == 1:
        for role, hints in _INPUT_NAME_HINTS.items():
            if any(hint in spec.name.lower() for hint in hints):
                return (role,)
        return ("depth",)
    if channel_count not in (3, 4):
        raise InputError(
            f"Specify the channels of {spec}, such as --channels depth,grey. "
            "The choices are rgb, grey, depth, confidence and valid."
        )
    return ("rgb",) if channel_count == 3 else ("rgb", "depth")


def read_depth(path: Path, scale: float = 1.0) -> Array:
    """Return a depth file's values times `scale`, as uint16 of shape [height, width, 1]."""
    return convert_to_depth(read_image(path), path, scale)


def convert_to_depth(values: Array, path: StrPath, scale: float) -> Array:
    """Return the decoded `values` of the file `path`, times `scale`, as uint16 sensor values.

    Negative and non-finite values become 0, which marks a missing measurement.

    Raises:
        InputError: The file is a colour or 8-bit image, appears to be in metres, or overflows.
    """
    if values.shape[2] != 1 or values.dtype == np.uint8:
        raise InputError(
            f"{path} is a colour or 8-bit image, not depth. Pass the sensor's 16-bit values."
        )
    if values.dtype == np.uint16 and scale == 1:
        return values
    raw_values = np.nan_to_num(values * np.float64(scale), posinf=0, neginf=0).clip(0)
    max_value = raw_values.max()
    if values.dtype.kind == "f" and 0 < max_value < 256 and (raw_values % 1).any():
        raise InputError(f"{path} seems to hold metres. Add --depth-scale 1000 for millimetres.")
    if max_value >= 65535.5:
        raise InputError(f"{path} reaches {max_value:.0f}, past 16 bits. Lower --depth-scale.")
    return np.rint(raw_values).astype(np.uint16)
