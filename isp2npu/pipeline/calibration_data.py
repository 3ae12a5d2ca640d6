"""Loads the samples of a compilation, and splits them into calibration and validation sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from isp2npu.config.effort import EFFORT_BUDGETS
from isp2npu.config.recipe import Recipe
from isp2npu.data.image_input import ImageInput
from isp2npu.data.reader import ASSUMED_NORMALIZATIONS, SampleReader
from isp2npu.data.samples import Samples
from isp2npu.data.sensor import Offer, Sensor
from isp2npu.data.sources import Data
from isp2npu.data.splitting import shuffle_indices, split_dataset
from isp2npu.graph.source import InputSpec
from isp2npu.pipeline.base import Pass
from isp2npu.support import progress, threads
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed

_MAX_PHOTO_SAMPLES = 160
"""The upper limit on the samples that are generated from the built-in photographs."""
_MIN_SAMPLE_LIMIT = 8
"""The memory budget never limits the sample count to less than this."""
_VALIDATION_DIVISOR = 12
"""One in this many samples goes to the validation set."""
_MAX_VALIDATION_SAMPLES = 12
"""More validation samples make the final check more reliable, and leave fewer for calibration."""
_MAX_IMAGE_SIDE = 512
"""Images for an input of dynamic size are cropped to this, which bounds time and memory."""


@dataclass(frozen=True)
class CalibrationData:
    """The samples of one compilation, and what is known about their source."""

    calibration_set: list[Feed]
    """The samples for the passes, preprocessed for the float model and sorted by shape."""
    frames: list[Feed]
    """For each calibration sample, the raw frames of the inputs that passes claimed as sensors."""
    reader: SampleReader
    offers: list[Offer]
    """The description of each input that was passed to `Pass.sensors`."""
    validation_set: Samples
    """Disjoint from the calibration set, unless there is only one sample."""
    supplementary_samples: Samples
    """The calibration samples, for a check whose validation samples are too few or too sparse."""
    available_count: int
    """The number of samples in the source, before any were drawn."""
    scaling_is_assumed: bool
    """Whether the samples are images and the normalization of a float input is unspecified."""
    input_ranges: dict[str, tuple[float, float]]
    """For each float image input, the range that 8-bit images can cover after normalization."""


def load_calibration_data(
    specs: list[InputSpec], recipe: Recipe, data: Data | None, passes: Sequence[Pass] = ()
) -> CalibrationData:
    """Draw samples from `data` at random, split them, and read the calibration set into memory.

    Args:
        specs: The inputs of the float model.
        recipe: The preprocessing, the seed, and the sample count or the effort that implies it.
        data: The source of the samples, or None for the built-in photographs.
        passes: The scheduled passes, which may claim inputs as sensors.

    Raises:
        InputError: If the samples cannot be read or are constant, or two passes claim one input.
    """
    max_samples = recipe.samples or EFFORT_BUDGETS[recipe.effort].max_samples
    reader = SampleReader(
        specs, recipe, assume_normalization=True, max_side=_MAX_IMAGE_SIDE, max_samples=max_samples
    )
    sources = None if data is None else reader.find_sources(data)
    offers = reader.describe_inputs(sources)
    reader = replace(reader, sensors=_collect_sensors(passes, offers))
    samples = (
        reader.load_samples(sources)
        if sources
        else reader.generate_photo_samples(min(max_samples, _MAX_PHOTO_SAMPLES), recipe.seed)
    )
    indices = _draw_indices(samples, max_samples, recipe)
    split = split_dataset(
        indices,
        validation_divisor=_VALIDATION_DIVISOR,
        max_validation_count=_MAX_VALIDATION_SAMPLES,
    )
    raw_feeds = _read_sorted_feeds(samples.select(split.training))
    feeds = list(threads.map_parallel(reader.to_model_feed, raw_feeds))
    if all(_is_constant([feed[spec.name] for feed in feeds]) for spec in specs):
        raise InputError("The calibration samples are constant, so no range can be estimated.")
    image_specs = [
        spec
        for spec in specs
        if samples.are_images and spec.dtype.kind == "f" and spec.name not in reader.sensors
    ]
    return CalibrationData(
        calibration_set=feeds,
        frames=[{name: feed[name] for name in reader.sensors} for feed in raw_feeds],
        reader=reader,
        offers=offers,
        validation_set=samples.select(split.validation),
        supplementary_samples=samples.select(indices[len(split.validation) :]),
        available_count=len(samples),
        scaling_is_assumed=any(
            not recipe.get_input_settings(spec.name).has_normalization for spec in image_specs
        ),
        input_ranges={
            spec.name: value_range
            for spec in image_specs
            if (value_range := _compute_image_range(spec, recipe))
        },
    )


def _collect_sensors(passes: Sequence[Pass], offers: Sequence[Offer]) -> dict[str, Sensor]:
    sensors: dict[str, Sensor] = {}
    for instance in passes:
        for name, sensor in instance.sensors(offers).items():
            if sensors.setdefault(name, sensor) is not sensor:
                raise InputError(
                    f"Two passes both claim the input '{name}' as a sensor. Use only one of them."
                )
    return sensors


def _draw_indices(samples: Samples, max_samples: int, recipe: Recipe) -> list[int]:
    """Draw up to `max_samples` indices. Unless the user set that count, memory limits it too."""
    if recipe.samples is None:
        bytes_per_sample = sum(value.nbytes for value in samples.load(0).values())
        memory_limit = int(EFFORT_BUDGETS[recipe.effort].max_sample_bytes // bytes_per_sample)
        max_samples = min(max_samples, max(memory_limit, _MIN_SAMPLE_LIMIT))
    return shuffle_indices(len(samples), recipe.seed)[:max_samples]


def _read_sorted_feeds(samples: Samples) -> list[Feed]:
    """Read `samples` in descending order of shape, so that equal shapes can be batched."""
    feeds = list(progress.track(samples, "read samples", len(samples)))
    return sorted(feeds, key=lambda feed: [value.shape for value in feed.values()], reverse=True)


def _is_constant(values: list[Array]) -> bool:
    """Return whether all samples hold one value, or each is an image of a single colour."""
    first = values[0]
    if first.ndim == 4:
        spatial_axes = (2, 3) if first.shape[1] <= first.shape[3] else (1, 2)
        if min(first.shape[axis] for axis in spatial_axes) > 1:
            return all(
                np.array_equal(value.min(spatial_axes), value.max(spatial_axes)) for value in values
            )
    return all((value == first.flat[0]).all() for value in values)


def _compute_image_range(spec: InputSpec, recipe: Recipe) -> tuple[float, float] | None:
    """Return the normalized values of black and white, or None if `spec` is not an image input.

    With this range no 8-bit image is clipped, even if the calibration images have low contrast.
    """
    try:
        ImageInput.from_spec(spec)
    except InputError:
        return None
    settings = recipe.get_input_settings(spec.name)
    normalizations = (
        [(settings.mean or 0, settings.std or 1)]
        if settings.has_normalization
        else ASSUMED_NORMALIZATIONS
    )
    extremes = np.concatenate(
        [((np.array([[0], [255]]) - mean) / std).ravel() for mean, std in normalizations]
    )
    return float(extremes.min()), float(extremes.max())
