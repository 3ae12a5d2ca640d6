"""The predicted loss at the model's outputs, as a function of one scale and zero point.

For a scale s and a representable interval [low, high], the loss is

    s^2 / 12 * sum(rounding_sensitivity) + sum over bins of mass * (f(x) - f(clip(x, low, high)))^2.

The second sum runs over a histogram of the values x, in which each value is weighted by its
channel's clipping sensitivity, and which includes the extrapolated tails. f is the function of the
table that consumes the tensor, if there is one, so clipping is free wherever that function is flat.
Otherwise f is the identity, up to the tensor's `saturation_threshold`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import inf

import numpy as np

from isp2npu.config.profile import ActivationRules
from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.noise_model import UNIFORM_VARIANCE_DIVISOR
from isp2npu_passes.quantize.calibration.tail_extrapolation import (
    extrapolate_channel_tails,
    extrapolate_tensor_tail,
)
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics
from isp2npu_targets.ir.layers import UNCLAMPED

_BIN_COUNT = 2048
"""The resolution of the histogram. More bins locate a narrow range better, and take longer."""
_HISTOGRAM_VALUES = 32_768
"""About this many sampled values enter the histogram. More is slower, and less noisy."""
_RANGE_FRACTIONS = np.geomspace(1 / 256, 1, 96) ** np.linspace(1, 0.5, 96)
"""The candidate fractions of the histogram's extent on each side, spaced more finely towards 1.

An asymmetric search tries every pair, so its time is quadratic in their number.
"""
_MIN_RANGE = 1e-12
"""Keeps the scale of a constant tensor positive."""
_COVERAGE_TOLERANCE = 1e-4
"""In units of the scale. It keeps float error from rejecting a range that just covers a value."""
_POWER_OF_TWO_TOLERANCE = 0.01
"""In octaves. A scale this far above a power of two rounds down: slight clipping, one more bit."""


@dataclass(frozen=True)
class QuantizationLoss:
    """The relative noise power at the outputs from quantizing tensors that share one scale.

    Attributes:
        bin_centers: The evenly spaced values of the histogram's bins.
        mass: The sensitivity-weighted frequency of each bin.
        low_clipping_loss: The loss from clipping all smaller values to each bin.
        high_clipping_loss: The loss from clipping all larger values to each bin.
        rounding_loss: The loss from rounding with a scale of 1.
        required_range: The minimum and maximum of the values that must not be clipped.
        rules: The bit width, and the target's constraints on the scale and zero point.
    """

    bin_centers: Array
    mass: Array
    low_clipping_loss: Array
    high_clipping_loss: Array
    rounding_loss: float
    required_range: tuple[float, float]
    rules: ActivationRules

    def evaluate_candidates(self, scales: Array, zero_points: Array) -> Array:
        """Return the loss of each candidate, which is infinite if it clips `required_range`."""
        half_range = 1 << self.rules.bits - 1
        # Values within half a scale of the representable interval are only rounded.
        low = (-half_range - 0.5 - zero_points) * scales
        high = (half_range - 0.5 - zero_points) * scales
        clipping_loss = np.interp(low, self.bin_centers, self.low_clipping_loss)
        clipping_loss += np.interp(high, self.bin_centers, self.high_clipping_loss)
        required_min, required_max = self.required_range
        tolerance = _COVERAGE_TOLERANCE * scales
        is_covered = (low <= required_min + tolerance) & (high >= required_max - tolerance)
        return np.where(is_covered, (self.rounding_loss + 1e-30) * scales**2 + clipping_loss, inf)

    def make_params(self, scale: float, zero_point: float) -> Code:
        """Return the quantization parameters of a candidate, with `scale` rounded to float32."""
        return Code(
            scale=float(np.float32(scale)), zero_point=int(zero_point), bits=self.rules.bits
        )

    def search_params(self) -> Code:
        """Return the quantization parameters with the lowest loss, by grid search."""
        rules, half_range = self.rules, 1 << self.rules.bits - 1
        required_min, required_max = self.required_range
        lows = np.unique(np.minimum(self.bin_centers[0] * _RANGE_FRACTIONS, required_min))
        highs = np.unique(np.maximum(self.bin_centers[-1] * _RANGE_FRACTIONS, required_max))
        if rules.symmetric:
            scales = np.append(-lows / half_range, highs / (half_range - 1))
            scales = np.maximum(scales, _MIN_RANGE / half_range)
            lows = -half_range * scales
        else:
            lows, highs = (grid.reshape(-1) for grid in np.meshgrid(lows, highs))
            scales = np.maximum(highs - lows, _MIN_RANGE) / (2 * half_range - 1)
        if rules.power_of_two:
            scales = np.exp2(np.ceil(np.log2(scales) - _POWER_OF_TWO_TOLERANCE))
            scales, lows = np.append(scales, 2 * scales), np.tile(lows, 2)
        zero_points = (np.rint(-lows / scales) - half_range) * (not rules.symmetric)
        best = self.evaluate_candidates(scales, zero_points).argmin()
        return self.make_params(scales[best], zero_points[best])

    def search_zero_points(self, scales: Array) -> tuple[Array, Array]:
        """Return the best 8-bit zero point for each of `scales`, and the loss with it."""
        zero_points = np.zeros(1) if self.rules.symmetric else np.arange(-128.0, 128)
        losses = self.evaluate_candidates(scales[:, None], zero_points)
        return zero_points[losses.argmin(1)], losses.min(1)


def build_quantization_loss(
    float_graph: FloatGraph,
    sources: list[str],
    producers: Mapping[str, FloatLayer],
    tables: Mapping[str, FloatLayer],
    required_range: tuple[float, float],
    rules: ActivationRules,
) -> QuantizationLoss:
    """Return the loss function of one shared-scale group.

    Args:
        float_graph: The calibrated layers.
        sources: The group's tensors that have statistics. The others are rearrangements of these.
        producers: The layer that computes each tensor.
        tables: For each tensor whose only consumer is a table, that table.
        required_range: The minimum and maximum of the values that must not be clipped.
        rules: The bit width, and the target's constraints on the scale and zero point.
    """
    clamps = {name: producers[name].clamp if name in producers else UNCLAMPED for name in sources}
    # A model input is never clipped, and needs no headroom beyond its known range.
    tails = {
        name: []
        if name in float_graph.inputs
        else _list_tails(float_graph.statistics[name], clamps[name])
        for name in sources
    }
    tail_values = [values for name in sources for values, _ in tails[name]]
    low = float(min([required_range[0], *(values.min() for values in tail_values)]))
    high = float(
        max([required_range[1], low + _MIN_RANGE, *(values.max() for values in tail_values)])
    )
    bin_centers = np.linspace(low, high, _BIN_COUNT + 1)

    total_mass, low_clipping_loss, high_clipping_loss = np.zeros((3, bin_centers.size))
    for name in sources:
        statistics, table = float_graph.statistics[name], tables.get(name)
        sensitivity = float_graph.statistics[table.output if table else name].clipping_sensitivity
        mass = _build_observed_histogram(statistics, clamps[name], sensitivity, bin_centers)
        for values, fractions in tails[name]:
            tail_sensitivity = sensitivity if values.shape[1] > 1 else sensitivity.mean()
            mass += _bin_values(values, fractions[:, None] * tail_sensitivity, bin_centers)
        if table:
            responses = table.evaluate_table_finite(bin_centers)
        else:
            responses = bin_centers.clip(
                -statistics.saturation_threshold, statistics.saturation_threshold
            )
        total_mass += mass
        low_clipping_loss += _compute_clipping_loss(mass, responses)
        high_clipping_loss += _compute_clipping_loss(mass[::-1], responses[::-1])[::-1]
    total_sensitivity = sum(
        float_graph.statistics[name].rounding_sensitivity.sum() for name in sources
    )
    return QuantizationLoss(
        bin_centers,
        total_mass,
        low_clipping_loss,
        high_clipping_loss,
        total_sensitivity / UNIFORM_VARIANCE_DIVISOR,
        required_range,
        rules,
    )


def _list_tails(
    statistics: TensorStatistics, clamp: tuple[float, float]
) -> list[tuple[Array, Array]]:
    """Return the extrapolated tails on both sides, each as values and their frequencies."""
    tails = [
        (sign, extrapolate_tail(statistics, sign))
        for sign in (-1, 1)
        for extrapolate_tail in (extrapolate_channel_tails, extrapolate_tensor_tail)
    ]
    return [((sign * tail.values).clip(*clamp), tail.fractions) for sign, tail in tails]


def _build_observed_histogram(
    statistics: TensorStatistics, clamp: tuple[float, float], sensitivity: Array, bin_centers: Array
) -> Array:
    """Return the histogram of the observed values, weighted by each channel's `sensitivity`.

    The sampled positions give the body of the distribution, and each sample's extremes its tails.
    """
    extreme_frequency = 1 / (len(statistics.sample_max) * statistics.position_count)
    parts = [(statistics.sample_max, extreme_frequency)]
    # With one position, a sample's maximum is its only value.
    if statistics.position_count > 1:
        stride = max(statistics.sampled_values.size // _HISTOGRAM_VALUES, 1)
        sampled = statistics.sampled_values[::stride].clip(*clamp)
        parts += [(statistics.sample_min, extreme_frequency), (sampled, 1 / len(sampled))]
    mass = np.zeros(bin_centers.size)
    for values, frequency in parts:
        mass += _bin_values(values, frequency * sensitivity, bin_centers)
    return mass


def _bin_values(values: Array, weights: Array, bin_centers: Array) -> Array:
    """Return the sum of `weights`, which broadcast against `values`, in each nearest bin."""
    bins_per_unit = np.float32(_BIN_COUNT / (bin_centers[-1] - bin_centers[0]))
    indices = (values - np.float32(bin_centers[0])) * bins_per_unit + 0.5
    indices = indices.clip(0, _BIN_COUNT).astype(np.intp).reshape(-1)
    flat_weights = np.broadcast_to(weights, values.shape).reshape(-1)
    return np.bincount(indices, flat_weights, bin_centers.size)


def _compute_clipping_loss(mass: Array, values: Array) -> Array:
    """Return, for each bin k, the sum over j <= k of mass[j] * (values[j] - values[k])^2.

    Expanding the square gives three cumulative sums, so the time is linear in the bin count.
    """
    values = values - values[0]
    zeroth_moment, first_moment, second_moment = (
        np.cumsum(mass * values**power) for power in range(3)
    )
    return np.maximum(second_moment - 2 * values * first_moment + values**2 * zeroth_moment, 0)
