"""Errors of depth outputs, against the float model and against the ground truth."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf, sqrt
from pathlib import Path
from typing import override

import numpy as np

from isp2npu.data.depth_dataset import read_depth
from isp2npu.data.image_input import ImageInput, get_channel_axis
from isp2npu.data.reader import SampleReader
from isp2npu.data.sensor import Offer
from isp2npu.evaluation.metrics import DB_LIMIT
from isp2npu.evaluation.results import DepthScore
from isp2npu.evaluation.tasks.evaluator import Evaluator
from isp2npu.evaluation.verdict import BoundChecker
from isp2npu.graph.source import InputSpec
from isp2npu.support.typing import Array, Feed

MAX_RAW_VALUE = 65535
"""The maximum raw value of a 16-bit sensor. Like 0, it marks a missing measurement (a hole)."""
MAX_DEPTH_ERROR = 4.0
"""The default bound on the mean relative error against the float model, in percent."""

_SENSOR_RANGE_EDGES = (0, 1000, 2000, 4000, 8000, 16000, inf)
_MIN_SENSOR_PEAK = 256
"""An output whose maximum is below this is not in the units of a sensor of more than 8 bits."""
_MIN_RMSE = 1e-30
_OVERALL_RANGE = "all"
_HOLE_RANGE = "holes, apart"
_COMPARISONS = (("compiled", "float"), ("compiled", "truth"), ("float", "truth"))
"""The evaluated model and its reference."""


def is_map(shape: Sequence[int | None]) -> bool:
    """Return whether `shape` is that of a batch of single-channel images."""
    spatial_sizes = [size for size in shape[1:] if size != 1]
    return len(shape) in (3, 4) and len(spatial_sizes) == 2


class DepthErrors:
    """Accumulates MAE, RMSE, PSNR and relative error, overall and by depth range.

    Each metric is computed per frame and then averaged, as in the paper that docs/depth.md cites.
    """

    def __init__(self, peak: float | None = None) -> None:
        """Define the depth ranges.

        Args:
            peak: The maximum depth of an output that is not in a 16-bit sensor's units. It sets the
                ranges, and PSNR is then relative to the maximum depth over all frames.
        """
        self._peak, self._tracks_peak = peak or MAX_RAW_VALUE, peak is not None
        edges: Sequence[float] = _SENSOR_RANGE_EDGES
        if peak is not None:
            rounded_peak = float(f"{self._peak:.1g}")
            edges = (0, rounded_peak / 8, rounded_peak / 4, rounded_peak / 2, inf)
        self._ranges: dict[str, tuple[float, float]] = {_OVERALL_RANGE: (0, inf)}
        for low, high in pairwise(edges):
            self._ranges[f"{low:g} to {high:g}" if high < inf else f"from {low:g}"] = (low, high)
        self._frame_metrics: dict[str, list[list[float]]] = defaultdict(list)

    def add(
        self, expected: Array, actual: Array, valid: Array, range_name: str | None = None
    ) -> None:
        """Add one frame.

        Args:
            expected: The reference depths.
            actual: The evaluated depths.
            valid: A mask of the pixels to evaluate.
            range_name: Reports these pixels separately under this name, instead of overall and by
                depth range.
        """
        depths = expected[valid].astype(np.float64)
        errors = np.abs(np.nan_to_num(actual[valid]) - depths)
        if self._tracks_peak:
            self._peak = float(depths.max(initial=self._peak))
        ranges = {range_name: (0.0, inf)} if range_name else self._ranges
        for name, (low, high) in ranges.items():
            # An empty range gets its key too, which keeps the ranges in ascending order.
            frame_metrics, in_range = self._frame_metrics[name], (depths >= low) & (depths < high)
            if in_range.any():
                range_errors = errors[in_range]
                rmse = float(np.sqrt(np.square(range_errors).mean()))
                relative_error = 100 * (range_errors / depths[in_range]).mean()
                frame_metrics.append([range_errors.mean(), rmse, relative_error])

    def compute_scores(self, output: str = "", of: str = "", against: str = "") -> list[DepthScore]:
        """Return the overall score, then one per non-empty range, labelled with the arguments."""
        scores = []
        for name, frame_metrics in self._frame_metrics.items():
            if frame_metrics:
                mae, rmse, relative_error = np.mean(frame_metrics, 0).tolist()
                ratios = self._peak / np.maximum(np.array(frame_metrics)[:, 1], _MIN_RMSE)
                psnr = float(np.minimum(20 * np.log10(ratios), DB_LIMIT).mean())
                scores.append(
                    DepthScore(output, of, against, name, mae, rmse, psnr, relative_error)
                )
        return scores


@dataclass(frozen=True)
class DepthInput:
    """The channel of the float model's inputs that holds depth.

    Attributes:
        name: The input's name.
        axis: Its channel axis.
        channel: The index along `axis`.
        mean: The mean that normalization subtracts from the raw values.
        std: The divisor of normalization.
    """

    name: str
    axis: int
    channel: int
    mean: float
    std: float

    def get_raw_values(self, feed: Feed) -> Array:
        """Return the sensor's raw values, from the normalized inputs `feed`."""
        return np.rint(feed[self.name].take(self.channel, self.axis) * self.std + self.mean)


def find_depth_input(reader: SampleReader, offers: Sequence[Offer]) -> DepthInput | None:
    """Return the only depth channel of the inputs, or None if there is none or several.

    Without a depth sensor in `reader`, an input's only channel of more than 8 bits is depth.
    """
    candidates = [
        DepthInput(name, sensor.channel_axis, channel, sensor.mean[channel], sensor.std[channel])
        for name, sensor in reader.sensors.items()
        for channel in sensor.depth_channels
    ]
    if not candidates:
        candidates = [
            _create_depth_input(offer)
            for offer in offers
            if offer.how.has_normalization and sum(offer.deep) == 1
        ]
    return candidates[0] if len(candidates) == 1 else None


def _create_depth_input(offer: Offer) -> DepthInput:
    channel, axis = offer.deep.index(True), get_channel_axis(offer.spec) or 1
    mean, std = offer.how.get_mean_and_std(offer.spec, len(offer.deep))
    return DepthInput(offer.spec.name, axis, channel, float(mean[channel]), float(std[channel]))


class DepthEvaluator(Evaluator):
    """Evaluates depth outputs, and bounds their relative error against the float model.

    Attributes:
        sensor_outputs: The outputs in a depth sensor's units. Others, such as disparity, are
            evaluated relative to their maximum.
    """

    def __init__(
        self,
        units: dict[str, tuple[float, float]],
        depth_input: DepthInput | None,
        reader: SampleReader,
        ground_truth_paths: Sequence[Path] | None,
        example_outputs: Feed,
    ):
        """Determine the units of each depth output from `example_outputs`.

        Args:
            units: For each depth output, the gain and offset that convert it to raw sensor values.
            depth_input: The input whose holes are reported separately, if there is one.
            reader: The reader of the samples, whose resizing also applies to the ground truth.
            ground_truth_paths: One depth file for each sample, or None.
            example_outputs: The float model's outputs for one sample.
        """
        self._units, self._depth_input = units, depth_input
        self._preprocessing, self._ground_truth_paths = reader.preprocessing, ground_truth_paths
        self._errors: dict[tuple[str, str, str], DepthErrors] = {}
        self._sample_count = 0
        self.sensor_outputs: list[str] = []
        has_sensor = depth_input or any(sensor.depth_channels for sensor in reader.sensors.values())
        for name, (gain, offset) in units.items():
            depths = example_outputs[name].astype(np.float64) * gain + offset
            peak = float(depths.max(initial=0, where=np.isfinite(depths))) or 1.0
            if in_sensor_units := has_sensor and peak >= _MIN_SENSOR_PEAK:
                self.sensor_outputs.append(name)
            for comparison in _COMPARISONS:
                self._errors[name, *comparison] = DepthErrors(None if in_sensor_units else peak)

    @override
    def add(self, feed: Feed, expected: Feed, actual: Feed) -> None:
        raw_values = self._depth_input.get_raw_values(feed) if self._depth_input else np.zeros(0)
        for name, (gain, offset) in self._units.items():
            shape = [len(expected[name]), *(size for size in expected[name].shape[1:] if size != 1)]
            float_depths, compiled_depths = (
                outputs[name].reshape(shape) * gain + offset for outputs in (expected, actual)
            )
            self._compare_with_float(name, float_depths, compiled_depths, raw_values)
            self._compare_with_ground_truth(name, float_depths, compiled_depths)
        self._sample_count += 1

    @override
    def finish(self, verdict: BoundChecker) -> None:
        verdict.result.depth = [
            score for key, errors in self._errors.items() for score in errors.compute_scores(*key)
        ]
        for score in verdict.result.depth:
            if (score.against, score.range) == ("float", _OVERALL_RANGE):
                # An output in other units reaches 0, where a relative error is meaningless.
                default = MAX_DEPTH_ERROR if score.output in self.sensor_outputs else None
                subject, metric = f"Output '{score.output}'", "relative depth error in %"
                allowance = MAX_DEPTH_ERROR / sqrt(self._sample_count)
                verdict.check_bound(
                    "max_depth_error", subject, metric, score.relative, default, allowance
                )

    def _compare_with_float(
        self, name: str, float_depths: Array, compiled_depths: Array, raw_values: Array
    ) -> None:
        """Add a batch of frames. Pixels that are holes in `raw_values` are reported separately."""
        valid = np.isfinite(float_depths) & (float_depths > 0)
        holes = np.zeros_like(valid)
        if raw_values.shape == float_depths.shape:
            holes = ((raw_values <= 0) | (raw_values >= MAX_RAW_VALUE)) & valid
        errors = self._errors[name, "compiled", "float"]
        for index, (expected, actual) in enumerate(zip(float_depths, compiled_depths, strict=True)):
            errors.add(expected, actual, valid[index] & ~holes[index])
            errors.add(expected, actual, holes[index], range_name=_HOLE_RANGE)

    def _compare_with_ground_truth(
        self, name: str, float_depths: Array, compiled_depths: Array
    ) -> None:
        if (paths := self._ground_truth_paths) is None:
            return
        batch_size = len(float_depths)
        for index in range(batch_size):
            path = paths[(self._sample_count * batch_size + index) % len(paths)]
            ground_truth = self._read_ground_truth(path, float_depths.shape[1:])
            valid = (ground_truth > 0) & (ground_truth < MAX_RAW_VALUE)
            for model_name, depths in (("compiled", compiled_depths), ("float", float_depths)):
                self._errors[name, model_name, "truth"].add(ground_truth, depths[index], valid)

    def _read_ground_truth(self, path: Path, size: tuple[int, ...]) -> Array:
        depth = read_depth(path, self._preprocessing.depth_scale)
        image_input = ImageInput.from_spec(InputSpec("truth", depth.dtype, (1, 1, *size)))
        return image_input.fit_image(depth, self._preprocessing.resize)[..., 0]
