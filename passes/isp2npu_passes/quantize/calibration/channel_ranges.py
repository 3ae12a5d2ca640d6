"""Per-channel range estimation: the range that each channel would get with a separate scale.

The target has only per-tensor activation scales, so these ranges are not used to quantize. They are
the input of equalization and channel grouping. Each side of a range minimizes

    rounding_sensitivity * (range / 2^bits)^2 / 12 + clipping_sensitivity * E[excess^2],

where the excess is the distance by which a value lies outside the range. This is MSE range
estimation as in `activations.range_estimation`, on a coarser grid.
"""

import numpy as np

from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.noise_model import UNIFORM_VARIANCE_DIVISOR
from isp2npu_passes.quantize.calibration.tail_extrapolation import (
    extrapolate_channel_tails,
    get_sample_peaks,
)
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics

_BOUND_RATIOS = 0.8 ** np.arange(-6, 9, dtype=np.float32)
"""The candidate bounds, from 3.8 to 0.17 times the observed maximum. More are finer, and slower."""
_MIN_REFERENCE_BIN = 1
"""Candidates scale with this tail bin's excess where it exceeds the observed maximum.

A later bin gives a wider range to channels that were nearly inactive.
"""
_MIN_RANGE_FRACTION = 2.0**-12
"""The minimum positive range, relative to the widest channel's.

Lower lets equalization amplify an inactive channel more, which clips it if it becomes active.
"""
_CLIPPING_ROWS = 128
"""About this many sampled positions give the clipping error. More is slower, and less noisy."""

_FLAT_TOLERANCE = 1e-3
"""A table's function is flat where it is within this fraction of its range from its end value.

Higher clips the table's input sooner: a finer scale, but more error in the function's tails.
"""
_MAX_FLAT_REFERENCE = 10
"""Caps that range, so that large outputs do not make the small negative part of a SiLU flat."""
_FLAT_GRID_SIZE = 1025
"""The points at which the function is evaluated. More find the flat parts more precisely."""
_ASYMPTOTE_POINTS = (-1e4, -1e3, 1e3, 1e4)
"""Inputs that are far enough from 0 to show whether a table's function is bounded."""
_UNBOUNDED_RATIO = 2
_UNBOUNDED_MARGIN = 1
"""A function is unbounded if there it passes ratio * observed extreme, by more than the margin.

Lower values extrapolate more tables' outputs beyond their observed range.
"""


def estimate_channel_ranges(float_graph: FloatGraph, bit_width: int) -> None:
    """Set `negative_range` and `positive_range` in the statistics of every tensor.

    Args:
        float_graph: The calibrated layers.
        bit_width: The bit width of the activations.
    """
    producers = {layer.output: layer for layer in float_graph.layers}
    tables = float_graph.map_table_consumers()
    for name, statistics in float_graph.statistics.items():
        observed_min = float(statistics.sample_min.min())
        observed_max = float(statistics.sample_max.max())
        bounds = (-np.inf, np.inf)
        if name in tables:
            start, end = _find_nonflat_interval(tables[name], observed_min, observed_max)
            bounds = start, end if end < observed_max else np.inf
        elif name in producers:
            bounds = get_output_bounds(producers[name], observed_min, observed_max)
        minima = np.clip(statistics.sample_min.min(0), *bounds)
        maxima = np.clip(statistics.sample_max.max(0), *bounds)

        # Clipping a table's input matters as much as the change in the table's output.
        affected = float_graph.statistics[tables[name].output] if name in tables else statistics
        weights = (
            statistics.rounding_sensitivity / (UNIFORM_VARIANCE_DIVISOR * 4.0**bit_width),
            affected.clipping_sensitivity,
        )
        positive = _search_clipping_bound(statistics, 1, maxima, -minima, *weights)
        negative = -minima
        if name not in tables and observed_min < 0:
            negative = _search_clipping_bound(statistics, -1, -minima, maxima, *weights)

        negative = np.maximum((-np.clip(-negative, *bounds)).clip(0), -statistics.required_range[0])
        positive = np.maximum(np.clip(positive, *bounds), statistics.required_range[1])
        min_range = _MIN_RANGE_FRACTION * max(negative.max(), positive.max(), 1e-12)
        statistics.negative_range = negative.astype(np.float64)
        statistics.positive_range = np.maximum(positive, min_range)


def get_output_bounds(
    layer: FloatLayer, observed_min: float, observed_max: float
) -> tuple[float, float]:
    """Return the interval beyond which the output of `layer` must not be extrapolated.

    That is its fused activation's range. For a table, it is the observed extreme on each side on
    which the function is bounded, and infinite otherwise.
    """
    if layer.elementwise_function is None:
        return layer.clamp
    limits = layer.evaluate_table_finite(np.array(_ASYMPTOTE_POINTS))
    is_unbounded_below = limits.min() < _UNBOUNDED_RATIO * observed_min - _UNBOUNDED_MARGIN
    is_unbounded_above = limits.max() > _UNBOUNDED_RATIO * observed_max + _UNBOUNDED_MARGIN
    return (
        -np.inf if is_unbounded_below else observed_min,
        np.inf if is_unbounded_above else observed_max,
    )


def _search_clipping_bound(
    statistics: TensorStatistics,
    sign: int,
    extent: Array,
    opposite_extent: Array,
    rounding_weights: Array,
    clipping_weights: Array,
) -> Array:
    """Return each channel's upper bound on `sign` times the value that minimizes the loss.

    Args:
        statistics: The tensor's statistics.
        sign: 1 for the positive side, or -1 for the negative side.
        extent: Each channel's observed maximum of `sign` times the value.
        opposite_extent: The same for the other side.
        rounding_weights: Each channel's loss for a squared range of 1.
        clipping_weights: Each channel's loss for a mean squared clipping error of 1.
    """
    tail = extrapolate_channel_tails(statistics, sign)
    tail_values, peaks = tail.values, get_sample_peaks(statistics, sign)
    stride = max(len(statistics.sampled_values) // _CLIPPING_ROWS, 1)
    values = sign * statistics.sampled_values[::stride]
    candidates = np.maximum(extent, tail.excesses[_MIN_REFERENCE_BIN]) * _BOUND_RATIOS[:, None]
    losses = []
    for ratio, bound in zip(_BOUND_RATIOS, candidates, strict=True):
        clipping_error = tail.fractions @ np.maximum(tail_values - bound, 0) ** 2
        if ratio < 1:
            # Each peak stands for one position of its sample, and the sampled values for the rest.
            peak_error = _compute_mean_squared_excess(peaks, bound) / statistics.position_count
            clipping_error += peak_error + _compute_mean_squared_excess(values, bound)
        squared_range = (bound + np.maximum(opposite_extent, 0)) ** 2
        losses.append(rounding_weights * squared_range + clipping_weights * clipping_error)
    return np.take_along_axis(candidates, np.argmin(losses, 0)[None], 0)[0]


def _compute_mean_squared_excess(values: Array, bound: Array) -> Array:
    """Return each channel's mean squared error of clipping [row, channel] `values` at `bound`."""
    excess = np.maximum(values - bound.astype(np.float32), 0)
    return np.einsum("ij,ij->j", excess, excess) / len(excess)


def _find_nonflat_interval(table: FloatLayer, low: float, high: float) -> tuple[float, float]:
    """Return the part of [`low`, `high`] outside of which the table's function is constant."""
    points = np.linspace(low, high, _FLAT_GRID_SIZE)
    values = table.evaluate_table_finite(points)
    tolerance = _FLAT_TOLERANCE * min(np.ptp(values), _MAX_FLAT_REFERENCE)
    differs_from_first = np.flatnonzero(np.abs(values - values[0]) > tolerance)
    differs_from_last = np.flatnonzero(np.abs(values - values[-1]) > tolerance)
    if not differs_from_first.size or not differs_from_last.size:
        return low, high
    start, end = sorted([points[differs_from_first[0] - 1], points[differs_from_last[-1] + 1]])
    return start, end
