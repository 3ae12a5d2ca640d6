"""Conversion of an array source to samples: the checks and normalization for each data type."""

from dataclasses import replace

import numpy as np

from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.arrays import create_array_samples
from isp2npu.data.image_input import get_channel_axis
from isp2npu.data.samples import Samples, build_sample_names
from isp2npu.data.sensor import Sensor
from isp2npu.data.sources import ArraySource
from isp2npu.graph.source import InputSpec
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Feed

_INSPECTED_VALUE_COUNT = 1 << 16
"""The number of values that the test for raw pixels reads, which bounds its time."""
_MAX_MASK_LEVELS = 16
"""Whole numbers with at most this many distinct values may be a mask rather than pixels."""


def load_array_samples(
    spec: InputSpec, source: ArraySource, preprocessing: Preprocessing, sensor: Sensor | None
) -> Samples:
    """Return the samples of `source` for the input `spec`, or raw frames if it has a `sensor`.

    Floats are ready for the float model. Integers are raw values if the input has a sensor or a
    normalization, and are otherwise cast to the input's type.
    """
    dtype = source.load().dtype
    is_float_input = spec.dtype.kind == "f"
    if sensor is not None:
        samples = _load_frames(spec.name, source, sensor, is_float=dtype.kind == "f")
    else:
        samples = create_array_samples(spec, source.load, source.label)
        if dtype.kind in "iu" and is_float_input and preprocessing.has_normalization:
            samples = _normalize_arrays(spec, source, preprocessing)
    if dtype.kind == "f" and is_float_input:
        _check_normalized(spec, source, preprocessing)
    names = build_sample_names(source.files[0], len(samples)) if source.files else samples.names
    return replace(samples, names=names, files=source.files)


def _load_frames(name: str, source: ArraySource, sensor: Sensor, is_float: bool) -> Samples:
    def convert_feed(feed: Feed) -> Feed:
        if is_float:
            return {name: sensor.from_model(feed[name])}
        sensor.check_range(feed[name], source.label)
        return feed

    spec = sensor.get_model_spec(name) if is_float else sensor.get_frame_spec(name)
    return create_array_samples(spec, source.load, source.label).map_feeds(convert_feed)


def _normalize_arrays(
    spec: InputSpec, source: ArraySource, preprocessing: Preprocessing
) -> Samples:
    """Return samples that apply `mean`, `std` and `bgr` to an array of raw pixel values."""
    axis = get_channel_axis(spec)
    if axis is None:
        raise InputError(
            f"--mean and --std cannot be applied to the integers in {source.label}, because the "
            f"input {spec} has no channel axis. Normalize the samples and save them as floats."
        )
    channel_count = spec.shape[axis] or 0
    mean, std = preprocessing.get_mean_and_std(spec, channel_count)
    channel_stride = -1 if preprocessing.bgr and channel_count == 3 else 1

    def normalize_feed(feed: Feed) -> Feed:
        pixels = np.moveaxis(feed[spec.name], axis, -1)[..., ::channel_stride]
        return {spec.name: np.moveaxis((pixels - mean) / std, -1, axis).astype(spec.dtype, "C")}

    # float16 cannot hold 16-bit raw values.
    raw_spec = InputSpec(spec.name, np.dtype(np.float32), spec.shape)
    return create_array_samples(raw_spec, source.load, source.label).map_feeds(normalize_feed)


def _check_normalized(spec: InputSpec, source: ArraySource, preprocessing: Preprocessing) -> None:
    """Refuse 8-bit pixel values stored as floats, which no division by `std` would produce."""
    if get_channel_axis(spec) is None or min(preprocessing.std or (1,)) <= 1:
        return
    values = np.asarray(source.load().flat[:_INSPECTED_VALUE_COUNT])
    is_8_bit = ((values >= 0) & (values <= 255) & (values == np.rint(values))).all()
    if is_8_bit and len(np.unique(values)) > _MAX_MASK_LEVELS:
        raise InputError(
            f"The floats in {source.label} are whole numbers from 0 to 255, so they look like raw "
            "pixels, but --mean and --std apply only to integer arrays. Save them as uint8, or "
            "normalize them."
        )
