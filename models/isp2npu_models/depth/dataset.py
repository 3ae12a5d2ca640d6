"""Training data for a depth completer: real pairs, or frames with simulated sensor artifacts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from isp2npu.data.depth_dataset import DepthDataset, find_frames, read_depth
from isp2npu.data.image_input import convert_channels, resize_image
from isp2npu.data.images import read_image
from isp2npu.data.splitting import shuffle_indices, split_dataset
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array
from isp2npu_models.depth.encodings import MAX_RAW_VALUE
from isp2npu_models.depth.sensor_artifacts import simulate_artifacts
from isp2npu_models.depth.synthetic_scenes import generate_scene

_CROP_SIDE = 96
_CACHED_FRAME_COUNT = 1024
_MAX_VALIDATION_COUNT = 16
_VALIDATION_CROP_COUNT = 96


@dataclass(frozen=True)
class _Frame:
    planes: dict[str, Array]
    """`depth`, and whichever of `truth`, `image` and `confidence` there are."""
    level: float
    """The frame's normalization level, which its crops share."""


class CompletionDataset:
    """Random crops of depth frames, each with its ground truth."""

    def __init__(self, directories: Sequence[Path], generated: int, scale: float):
        """Index `directories`, and add `generated` synthetic scenes.

        `scale` is the number of raw sensor values in one unit of the files.
        """
        self._scale = scale
        self._files = [files for directory in directories for files in _list_frame_files(directory)]
        self.paths = [path for files in self._files for path in files.values()]
        self.names = [files["depth"].name for files in self._files] + [""] * generated
        if len(self.names) < 2:
            raise InputError("Training needs at least two frames: one is for validation.")
        self.has_part = {
            part: all(part in files for files in self._files) for part in ("image", "confidence")
        }
        self.has_part["confidence"] &= not generated
        self._load = lru_cache(_CACHED_FRAME_COUNT)(self._read_frame)
        split = split_dataset(
            shuffle_indices(len(self.names), 0),
            validation_divisor=10,
            max_validation_count=_MAX_VALIDATION_COUNT,
        )
        self.validation_set, self.training_set = split.validation, split.training
        # A scene's weight is the square root of its frame count, so long sequences do not dominate.
        scene_names = [
            re.sub(r"[\d_-]*\.\w+$", "", self.names[index]) for index in self.training_set
        ]
        _, scene_indices, counts = np.unique(scene_names, return_inverse=True, return_counts=True)
        self._probabilities = counts[scene_indices] ** -0.5 / (counts**0.5).sum()

    def draw_batch(self, random: np.random.Generator, count: int) -> dict[str, Tensor]:
        """Return `count` random training crops, by part name."""
        return self._build_batch(
            random.choice(self.training_set, count, p=self._probabilities).tolist(), random
        )

    def get_validation_batches(self) -> dict[str, Tensor]:
        """Return one batch of validation crops, identical on every call."""
        return self._build_batch(
            np.resize(self.validation_set, _VALIDATION_CROP_COUNT).tolist(),
            np.random.default_rng(0),
        )

    def _build_batch(self, indices: list[int], random: np.random.Generator) -> dict[str, Tensor]:
        crops = [_crop_randomly(self._load(index), random) for index in indices]
        return {
            part: torch.from_numpy(np.stack([crop[part] for crop in crops], dtype=np.float32))[
                :, None
            ]
            for part in crops[0]
            if self.has_part.get(part, True)
        }

    def _read_frame(self, index: int) -> _Frame:
        if index >= len(self._files):
            planes = dict(
                zip(("depth", "image"), generate_scene(np.random.default_rng(index)), strict=True)
            )
        else:
            files = self._files[index]
            planes = {"depth": read_depth(files["depth"], self._scale)}
            for part in files.keys() - {"depth"}:
                is_depth = part == "truth"
                pixels = (
                    read_depth(files[part], self._scale) if is_depth else read_image(files[part])
                )
                planes[part] = resize_image(convert_channels(pixels, 1), *planes["depth"].shape[:2])
            planes = {part: pixels[..., 0] for part, pixels in planes.items()}
        for part in planes.keys() & {"depth", "truth"}:
            planes[part] = np.where(planes[part] == MAX_RAW_VALUE, 0, planes[part])
        valid = planes["depth"][planes["depth"] > 0]
        level = max(np.percentile(valid, 98), valid.max() / 15) if valid.size else 1
        return _Frame(planes, float(level))


def _list_frame_files(directory: Path) -> list[dict[str, Path]]:
    if not directory.exists():
        raise InputError(f"Cannot read {directory}: there is no such file or directory.")
    dataset = DepthDataset.from_directory(directory) or DepthDataset(
        {"depth": directory}, find_frames(directory)
    )
    columns = {part: dataset.list_files(part) for part in dataset.directories}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def _crop_randomly(frame: _Frame, random: np.random.Generator) -> dict[str, Array]:
    """Return a random crop at a stride of 1 or 2. Depth is never interpolated."""
    sides, stride = np.array(frame.planes["depth"].shape), int(random.integers(1, 3))
    top, left = random.integers(np.maximum(sides - _CROP_SIDE * stride, 0) + 1)
    direction, crop = random.choice((1, -1)), {}
    for part, plane in frame.planes.items():
        window = plane[top::stride, left::stride][:_CROP_SIDE, :_CROP_SIDE][:, ::direction]
        crop[part] = np.pad(window, [(0, _CROP_SIDE - side) for side in window.shape])
    if "truth" not in crop:
        crop["truth"], crop["depth"] = (
            crop["depth"],
            simulate_artifacts(crop["depth"], random, frame.level),
        )
        if "confidence" in crop:
            crop["confidence"] = crop["confidence"] * (crop["depth"] > 0)
    return crop | {"level": np.full((1, 1), round(frame.level * random.uniform(0.9, 1.3)))}
