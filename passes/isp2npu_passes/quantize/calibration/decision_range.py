"""Reservation of range for confident scores, which the calibration samples show rarely or never.

A detector that is calibrated on images with few objects would otherwise clip its logits, and the
features that produce them, below the values that a confident detection needs.
"""

import numpy as np

from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.channel_ranges import get_output_bounds
from isp2npu_passes.quantize.calibration.objective import Objective
from isp2npu_passes.quantize.float_graph import FloatGraph
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics

_CONFIDENT_LOGIT = 5.5
"""Always representable: a probability of 0.996. Higher makes the logits' scale coarser."""
_SATURATED_LOGIT = 12.0
"""Beyond this, a Sigmoid is within 1e-5 of its limit, so clipping its input costs nothing."""
_TYPICAL_LOGIT = 2.5
"""A head whose logits stay under this gets headroom in its hidden features.

Higher gives more heads more headroom, and so coarser scales.
"""
_MAX_HEADROOM = 16.0
"""The maximum ratio by which a hidden feature's range grows. Each doubling costs it one bit."""
_HEAD_DEPTH = 2
"""The number of weighted layers, upstream of the logits, whose inputs get headroom.

More protects deeper heads from clipping, and coarsens the scales of more tensors.
"""
_DECISION_THRESHOLD = 0.5
"""A score that never reaches this probability gets a warning. Higher warns more often."""


def reserve_decision_ranges(float_graph: FloatGraph, objective: Objective) -> None:
    """Set `required_range` and `saturation_threshold` for sparse logits and their heads."""
    logits, producers = objective.logits, {layer.output: layer for layer in float_graph.layers}
    for name in logits.sigmoid_only & float_graph.statistics.keys():
        float_graph.statistics[name].saturation_threshold = _SATURATED_LOGIT
    for name, scores in objective.scores.items():
        # The classes of a Softmax share one scale, so a rare class reaches the background's range.
        for source in float_graph.statistics.keys() & logits.softmax_sources.get(name, ()):
            statistics = float_graph.statistics[source]
            _reserve_values(statistics, statistics.sample_max.max(0))
        if name in logits.softmax_axes or name not in float_graph.statistics:
            continue
        statistics, directions = float_graph.statistics[name], scores.directions
        _reserve_values(statistics, (directions * _CONFIDENT_LOGIT).clip(*producers[name].clamp))
        _reserve_headroom(float_graph, name, _compute_headroom(statistics, directions))
        # A Sigmoid on the accelerator must be able to output the saturated probability.
        for output in (output for output, sources in logits.tables.items() if name in sources):
            for direction in set(directions[directions != 0]):
                saturated_logit = np.array([direction * _SATURATED_LOGIT])
                probability = producers[output].evaluate_table_finite(saturated_logit)
                _reserve_values(float_graph.statistics[output], probability)


def check_score_coverage(objective: Objective) -> list[str]:
    """Return a warning for each sparse score that no calibration sample activates."""
    peaks = {
        group[0]: max(objective.scores[name].peak_probability for name in group)
        for group in objective.group_scores()
    }
    return [
        f"The calibration data is inadequate: no sample activates the scores computed from "
        f"'{name}' (the highest is {peak:.2g}, under {_DECISION_THRESHOLD}). Their ranges are "
        "extrapolated, so confident scores may be too low. Add samples that contain what the "
        "model detects to --calib."
        for name, peak in peaks.items()
        if peak < _DECISION_THRESHOLD
    ]


def _reserve_values(statistics: TensorStatistics, values: Array) -> None:
    """Widen each channel's reserved interval to include its element of `values`."""
    low, high = statistics.required_range
    statistics.required_range = np.array([np.minimum(low, values), np.maximum(high, values)])


def _compute_headroom(statistics: TensorStatistics, directions: Array) -> float:
    """Return the minimum gain, about the mean, that takes a logit to `_TYPICAL_LOGIT`."""
    peaks = np.where(directions > 0, statistics.sample_max.max(0), -statistics.sample_min.min(0))
    means = directions * statistics.mean
    gains = (_TYPICAL_LOGIT - means) / np.maximum(peaks - means, 1e-6)
    return min(float(gains[directions != 0].min()), _MAX_HEADROOM)


def _reserve_headroom(float_graph: FloatGraph, name: str, gain: float) -> None:
    """Widen the ranges upstream of tensor `name` about their means, by the ratio `gain`.

    It stops after `_HEAD_DEPTH` weighted layers, or at a tensor that has another consumer.
    """
    producers = {layer.output: layer for layer in float_graph.layers}
    consumers, tables = float_graph.map_consumers(), float_graph.map_table_consumers()
    remaining_depth = _HEAD_DEPTH
    while gain > 1 and name in producers:
        remaining_depth -= producers[name].is_weighted
        name = producers[name].inputs[0]
        if remaining_depth < 0 or name not in producers or len(consumers[name]) > 1:
            return
        if (statistics := float_graph.statistics.get(name)) is None:
            continue
        extremes = [statistics.sample_max.max(0)]
        # A table's input gets only positive headroom: activation functions are flat below zero.
        if name not in tables:
            extremes.append(statistics.sample_min.min(0))
        mean = statistics.mean.clip(*producers[name].clamp)
        observed_range = float(statistics.sample_min.min()), float(statistics.sample_max.max())
        bounds = get_output_bounds(producers[name], *observed_range)
        for extreme in extremes:
            _reserve_values(statistics, (mean + gain * (extreme - mean)).clip(*bounds))
