"""Random crops, flips and CutMix, applied alike to every image of a sample."""

from collections.abc import Sequence

import numpy as np

from isp2npu.data.image_input import get_channel_axis
from isp2npu.graph.source import InputSpec
from isp2npu.support.typing import Array, Feed

_PATCH_FRACTIONS = (0.3, 0.9)
"""The range of a pasted patch's sides, relative to the image's."""
_CUTMIX_PROBABILITY = 0.7
"""Higher gives more varied samples, but fewer that resemble the calibration data."""


def crop_randomly(feed: Feed, side: int, random: np.random.Generator) -> Feed:
    """Crop the images in `feed` to one random window of at most `side` x `side` pixels."""
    size = _get_image_size(feed)
    if size is None:
        return feed
    starts = random.integers(np.maximum(np.array(size) - side, 0) + 1)
    window = [slice(start, start + side) for start in starts]
    return {
        name: x[_make_window_index(x, window)] if _get_spatial_axes(x) else x
        for name, x in feed.items()
    }


def _get_spatial_axes(values: Array) -> tuple[int, ...]:
    """Return the row and column axes of an image, or () for another tensor."""
    axis = get_channel_axis(InputSpec("", values.dtype, values.shape))
    return () if axis is None else (2, 3) if axis == 1 else (1, 2)


def _get_image_size(feed: Feed) -> tuple[int, ...] | None:
    """Return the height and width of the images in `feed`, or None unless they agree."""
    sizes = {
        tuple(x.shape[axis] for axis in _get_spatial_axes(x))
        for x in feed.values()
        if _get_spatial_axes(x)
    }
    return sizes.pop() if len(sizes) == 1 else None


def _make_window_index(values: Array, window: Sequence[slice]) -> tuple[slice, ...]:
    return (*[slice(None)] * _get_spatial_axes(values)[0], *window)


def apply_cutmix(first: Feed, second: Feed, random: np.random.Generator) -> Feed:
    """Paste a random patch of `second` into `first`, and mirror the result at random.

    This is CutMix (Yun et al., 2019) without labels: the teacher supplies the targets.
    """
    size = _get_image_size(first)
    if size is None or size != _get_image_size(second):
        return first
    lengths = (np.array(size) * random.uniform(*_PATCH_FRACTIONS, 2)).astype(int) * (
        random.random() < _CUTMIX_PROBABILITY
    )
    source, destination = (
        [slice(a, a + n) for a, n in zip(random.integers(size - lengths + 1), lengths, strict=True)]
        for _ in range(2)
    )
    mirror, mixed = [slice(None), slice(None, None, random.choice((1, -1)))], dict(first)
    for name, values in first.items():
        if _get_spatial_axes(values):
            pasted = values.copy()
            pasted[_make_window_index(values, destination)] = second[name][
                _make_window_index(values, source)
            ]
            mixed[name] = pasted[_make_window_index(values, mirror)]
    return mixed
