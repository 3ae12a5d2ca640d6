"""Training batches of camera frames, cropped from the user's images."""

from dataclasses import dataclass, replace
from functools import lru_cache
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from isp2npu.data.noise import add_noise
from isp2npu.data.reader import SampleReader
from isp2npu.data.samples import zip_datasets
from isp2npu.data.sensor import Sensor
from isp2npu.data.sources import Sources
from isp2npu.data.splitting import shuffle_indices, split_dataset
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Feed
from isp2npu_models.visionisp.scalers import Size

_MAX_CACHE_BYTES = 1_000_000_000
"""The size of the cache of decoded images. Larger saves decoding time."""
_MAX_VALIDATION_COUNT = 32
_MAX_ZOOM = 1.5
"""The largest random zoom, relative to the scale at which an image just fills the frame."""
_CLEAN_KEY = "clean frames"


@dataclass(frozen=True)
class Batch:
    """Noisy and clean frames, both NCHW RGB in the sensor's raw values."""

    frames: Tensor
    clean: Tensor
    """The reference frames, which equal `frames` without noise."""
    indices: list[int]
    other_inputs: Feed
    """The model's inputs besides the camera's."""


class CameraDataset:
    """The training and validation frames of a front end.

    Frames are random crops, zooms and flips. Images are never enlarged, since that would leave no
    fine detail to preserve: small ones are tiled instead.
    """

    def __init__(
        self,
        reader: SampleReader,
        sources: Sources,
        clean: Sources | None,
        keep_full_images: bool,
        noise: float,
        seed: int,
    ):
        """Index the images, and split off the validation set.

        Args:
            reader: Reads frames for the one camera sensor.
            sources: The images.
            clean: Clean versions of noisy `sources`, matched by name.
            keep_full_images: Whether to skip augmentation, as labels require.
            noise: The variance of the noise to add when there is no `clean`.
            seed: Seeds the split.
        """
        ((self._name, sensor),) = reader.sensors.items()
        self._sensor, self._noise = sensor, noise
        self._keep_full_images = keep_full_images or len(reader.specs) > 1
        if not self._keep_full_images and not reader.describe_inputs(sources)[0].are_arrays:
            reader = replace(reader, sensors={self._name: _make_size_dynamic(sensor)})
        self.samples = reader.load_samples(sources)
        if clean is not None:
            pairs = reader.load_samples(clean).map_feeds(
                lambda feed: {_CLEAN_KEY: feed[self._name]}
            )
            self.samples = zip_datasets([self.samples, pairs], by_name=True)
        if len(self.samples) < 2:
            raise InputError("Training needs at least two images: one is for validation.")
        split = split_dataset(
            shuffle_indices(len(self.samples), seed),
            validation_divisor=8,
            max_validation_count=_MAX_VALIDATION_COUNT,
        )
        self.validation_set, self.training_set = split.validation, split.training
        sample_bytes = sum(value.nbytes for value in self.samples.load(0).values())
        self._load = lru_cache(max(_MAX_CACHE_BYTES // sample_bytes, 1))(self.samples.load)
        self.size = sensor.get_spatial_size(sensor.frame_shape)

    def draw_batch(
        self, random: np.random.Generator, count: int, crop: Size | None = None
    ) -> Batch:
        """Return `count` random training frames, of the size `crop` if that is given."""
        return self.build_batch(
            random.choice(self.training_set, count).tolist(), self.training_set, random, crop
        )

    def get_validation_batches(self, count: int) -> list[Batch]:
        """Return the validation set in batches of `count`, identical on every call."""
        random, indices = np.random.default_rng(0), self.validation_set
        starts = range(0, len(indices), count)
        return [self.build_batch(indices[n : n + count], indices, random) for n in starts]

    def build_batch(
        self, indices: list[int], pool: list[int], random: np.random.Generator,
        crop: Size | None = None,
    ) -> Batch:  # fmt: skip
        """Return the frames of the samples `indices`, tiling small images with some of `pool`."""
        stacked = torch.cat([self._generate_frame(index, pool, random, crop) for index in indices])
        frames, clean = stacked[:, :3], stacked[:, -3:]
        if self._noise and stacked.shape[1] == 3:
            frames = torch.from_numpy(
                add_noise(clean.numpy(), self._noise, self._sensor.max_value, random)
            )
        feeds = [self._load(index) for index in indices]
        names = feeds[0].keys() - {self._name, _CLEAN_KEY}
        return Batch(
            frames, clean, indices, {n: np.concatenate([f[n] for f in feeds]) for n in names}
        )

    def _load_image(self, index: int) -> np.ndarray:
        """Return one NCHW image, followed by the channels of its clean version if there is one."""
        feed, axis = self._load(index), self._sensor.channel_axis
        parts = [
            np.moveaxis(feed[name], axis, 1) for name in (self._name, _CLEAN_KEY) if name in feed
        ]
        if parts[0].shape != parts[-1].shape:
            raise InputError(f"{self.samples.names[index]} and its clean version differ in size.")
        return np.concatenate(parts, 1) if len(parts) > 1 else parts[0]

    def _generate_frame(
        self, index: int, pool: list[int], random: np.random.Generator, crop: Size | None
    ) -> Tensor:
        image, size = self._load_image(index), np.array(crop or self.size)
        if self._keep_full_images and crop is None:
            return torch.from_numpy(image.astype(np.float32))
        sides = np.array(image.shape[2:])
        if (sides < size).any():
            axis = int((size / sides).argmax())
            tile_count = ceil(size[axis] / sides[axis])
            lengths = np.diff(np.arange(tile_count + 1) * size[axis] // tile_count)
            shapes = [(n, size[1]) if axis == 0 else (size[0], n) for n in lengths.tolist()]
            indices = [index, *random.choice(pool, tile_count - 1).tolist()]
            tiles = [
                self._generate_frame(n, pool, random, s)
                for n, s in zip(indices, shapes, strict=True)
            ]
            return torch.cat(tiles, 2 + axis)
        # Resampling would change the noise in a noisy image.
        fill_ratio = 1 if image.shape[1] > 3 else max((sides / self.size).min(), 1)
        window = np.minimum(
            size * fill_ratio / random.uniform(1, min(fill_ratio, _MAX_ZOOM)), sides
        )
        rows, columns = np.rint(window).astype(int)
        top, left = random.integers(sides - (rows, columns) + 1)
        cropped = image[:, :, top : top + rows, left : left + columns][
            ..., :: random.choice((1, -1))
        ]
        x = torch.from_numpy(cropped.astype(np.float32))
        if (rows, columns) != tuple(size):
            x = functional.interpolate(x, size.tolist(), mode="bicubic", antialias=True)
        return x.round().clamp(0, self._sensor.max_value)


def _make_size_dynamic(sensor: Sensor) -> Sensor:
    shape = [3 if axis == sensor.channel_axis else None for axis in range(4)]
    return sensor.model_copy(update={"frame_shape": (sensor.frame_shape[0], *shape[1:])})
