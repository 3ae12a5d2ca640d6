"""Cross-layer equalization: rescaling channels so that one quantization scale suits them all.

Channel c of a tensor is divided by an equalization scale s[c] > 0. Its producer's weights and bias
are divided by s[c], and its consumers' weights are multiplied by it, so the model computes the same
function. This is the transform of Nagel et al., "Data-Free Quantization Through Weight Equalization
and Bias Correction" (2019), which equalizes the weight ranges of each pair of adjacent layers in
closed form, without data. Here the scales instead minimize the predicted noise at the model's
outputs, from activations and weights together, and all are solved for at once, across residual
connections and concatenations. One exception to the unchanged function: the upper bound of a fused
Relu6 or Clip is not rescaled, so an amplified channel now clips above its estimated range.

That noise is a sum with one term for each quantization scale. For an activation tensor it is

    (max over c of range[c] / s[c] / (2^bits - 1))^2 * sum over c of sensitivity[c] * s[c]^2 / 12.

The first factor is the squared quantization scale, which the widest channel sets. The second shows
that noise in a channel matters more once the channel is divided by a larger s[c]. Replacing the
maximum with a p-norm makes the sum smooth for `equalization_solver`, and also leaves headroom in
the channels that matter little.
"""

from dataclasses import dataclass
from math import isfinite

import numpy as np

from isp2npu.config.profile import Target
from isp2npu.metadata import EQUALIZATION_STEPS_PER_OCTAVE
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.noise_model import (
    GPTQ_NOISE_FRACTION,
    UNIFORM_VARIANCE_DIVISOR,
)
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.transforms.channel_dependencies import (
    FIXED_CLASS,
    ChannelEquivalenceClasses,
    find_equalization_classes,
)
from isp2npu_passes.quantize.transforms.equalization_solver import (
    MAX_NORM_ORDER,
    NoiseTerm,
    ScaledNorm,
    solve_log_scales,
)
from isp2npu_targets.constraints.conformance import get_weight_bit_widths

_ZERO_POINT_FRACTIONS = np.geomspace(0.01, 0.5, 12)
"""Candidate fractions of the range on one side of zero. More are finer, and take longer."""
_COLUMN_NORM_ORDER = MAX_NORM_ORDER / 2
"""The norm over input channels for per-channel weights.

Each filter has its maximum in a different input channel. A higher order is nearer the max norm.
"""
_GRID_TOLERANCE = 1e-6
"""In grid units. It keeps float error from rounding an equalization scale up by a full unit."""


@dataclass(frozen=True)
class Equalization:
    """Equalization scales, and the activation noise that is predicted with them.

    Attributes:
        classes: The channels that share each scale.
        scales: The divisor of the values of each class.
        channel_noise: For each tensor, the noise at the outputs from rounding each channel. The
            factor 1 / (12 * 4^bits), which all channels share, is omitted.
    """

    classes: ChannelEquivalenceClasses
    scales: Array
    channel_noise: dict[str, Array]

    @property
    def noise(self) -> float:
        """The sum of `channel_noise` over all tensors and channels."""
        return float(sum(noise.sum() for noise in self.channel_noise.values()))


def compute_equalization_scales(
    float_graph: FloatGraph, target: Target, with_host: bool = True
) -> Equalization:
    """Return the equalization scales that minimize the predicted noise.

    Args:
        float_graph: The layers, after `estimate_channel_ranges`. It is not modified.
        target: The profile, which gives the bit widths and the granularity of weight scales.
        with_host: Whether the host may scale `float_graph.boundary_tensors`.
    """
    classes = find_equalization_classes(
        float_graph, float_graph.boundary_tensors if with_host else set()
    )
    terms = _build_activation_terms(float_graph, classes, target)
    bit_widths, per_channel = (
        get_weight_bit_widths(float_graph.layers, target),
        target.weights.per_channel,
    )
    # In a grouped layer, per-channel weight scales absorb the equalization scales.
    terms += [
        _build_weight_term(layer, float_graph, classes, bit_widths[layer.name], per_channel)
        for layer in float_graph.layers
        if layer.is_weighted and not (layer.groups > 1 and per_channel)
    ]
    log_scales = solve_log_scales(terms, classes.count)
    _constrain_clamped_scales(log_scales, float_graph, classes)
    # The metadata stores integer exponents. Rounding up keeps each channel under its clamp.
    exponents = np.ceil(log_scales / np.log(2) * EQUALIZATION_STEPS_PER_OCTAVE - _GRID_TOLERANCE)
    scales = np.exp2(exponents / EQUALIZATION_STEPS_PER_OCTAVE)
    return Equalization(classes, scales, _predict_channel_noise(float_graph, classes, scales))


def apply_equalization(float_graph: FloatGraph, equalization: Equalization) -> None:
    """Fold the scales into the weights, biases, constants, tables and statistics of the graph."""
    scales, classes = equalization.scales, equalization.classes
    for layer in float_graph.layers:
        for name in layer.constants.keys() & classes.by_constant.keys():
            layer.constants[name] = layer.constants[name] / scales[classes.by_constant[name]]
        if layer.is_weighted:
            output_scales = scales[classes.by_tensor[layer.output]]
            input_scales = scales[classes.by_layer_input[layer.name]].reshape(layer.groups, 1, -1)
            ratios = (input_scales / output_scales.reshape(layer.groups, -1, 1)).astype(np.float32)
            layer.filters = layer.filters * ratios.reshape(len(output_scales), -1, 1, 1)
            layer.bias = layer.bias / output_scales
            layer.input_std = layer.input_std / input_scales.ravel()
        elif layer.elementwise_function is not None and not layer.is_homogeneous:
            layer.gain /= scales[classes.by_tensor[layer.output][0]]
    for name, statistics in float_graph.statistics.items():
        statistics.apply_scales(scales[classes.by_tensor[name]])


def _build_activation_terms(
    float_graph: FloatGraph, classes: ChannelEquivalenceClasses, target: Target
) -> list[NoiseTerm]:
    """Return the noise term of each group of tensors that share a quantization scale."""
    interval_count = (1 << target.activations.bits) - 1
    terms = []
    for group in float_graph.find_shared_scale_groups():
        names = [name for name in group if name in float_graph.statistics]
        if not names:
            continue
        negative, positive, sensitivity = np.hstack(
            [float_graph.statistics[name].ranges_and_sensitivity for name in names]
        )
        channel_classes = np.concatenate([classes.by_tensor[name] for name in names])
        ranges = _compute_full_ranges(negative, positive, sensitivity, target.activations.symmetric)
        noise_gains = np.sqrt(sensitivity / UNIFORM_VARIANCE_DIVISOR)
        terms.append(
            [
                ScaledNorm(MAX_NORM_ORDER, ranges / interval_count, denominator=channel_classes),
                ScaledNorm(2, noise_gains, numerator=channel_classes),
            ]
        )
    return terms


def _compute_full_ranges(
    negative: Array, positive: Array, sensitivity: Array, is_symmetric: bool
) -> Array:
    """Return the full range that each channel needs when all share one zero point.

    If the fraction z of the range lies below zero, a channel needs the larger of `negative` / z and
    `positive` / (1 - z). The chosen z minimizes the sum of `sensitivity` * range^2.
    """
    if not is_symmetric and not negative.any():
        return positive
    fractions = np.array([[0.5]]) if is_symmetric else _ZERO_POINT_FRACTIONS[:, None]
    fractions = np.concatenate([fractions, 1 - fractions])
    ranges = np.maximum(negative / fractions, positive / (1 - fractions))
    return ranges[np.argmin((ranges**2 * sensitivity).sum(1))]


def _build_weight_term(
    layer: FloatLayer,
    float_graph: FloatGraph,
    classes: ChannelEquivalenceClasses,
    bit_width: int,
    per_channel: bool,
) -> NoiseTerm:
    """Return the noise term of the weights of `layer`.

    Equalization turns w[o, i] into w[o, i] * s[i] / s[o]. The term is the product of three factors:
    the squared weight scale, which the largest such weight sets; the power of the inputs, divided
    by s[i]^2, which multiplies each rounding error; and the outputs' sensitivity, times s[o]^2.
    """
    input_classes = classes.by_layer_input[layer.name]
    output_classes = classes.by_tensor[layer.output]
    # The weight scale that each kernel alone would need, as [output channel, input channel].
    kernel_scales = np.abs(layer.filters).max((2, 3)) / ((1 << bit_width - 1) - 1)
    sensitivity = float_graph.statistics[layer.output].rounding_sensitivity
    noise_gains = np.sqrt(sensitivity * GPTQ_NOISE_FRACTION / UNIFORM_VARIANCE_DIVISOR)
    input_norms = layer.input_std * np.sqrt(layer.filters[0, 0].size)

    if layer.groups > 1:
        # Each filter is represented by its group's first input channel: exact if it is depthwise.
        out_channels, group_in_channels = kernel_scales.shape
        first_inputs = np.arange(out_channels) * layer.groups // out_channels * group_in_channels
        first_classes = input_classes[first_inputs]
        return [
            ScaledNorm(MAX_NORM_ORDER, kernel_scales.max(1), first_classes, output_classes),
            ScaledNorm(2, noise_gains * input_norms[first_inputs], output_classes, first_classes),
        ]
    if per_channel:
        # s[o] cancels, because each filter has a separate weight scale.
        squared_gains = np.square(noise_gains, dtype=np.float32)[:, None]
        column_norms = np.sqrt((np.square(kernel_scales) * squared_gains).sum(0))
        return [
            ScaledNorm(_COLUMN_NORM_ORDER, column_norms, numerator=input_classes),
            ScaledNorm(2, input_norms, denominator=input_classes),
        ]
    # The maximum over [o, i] is bounded by the product of a row maximum and a column maximum.
    row_maxima = kernel_scales.max(1) + 1e-30
    column_maxima = (kernel_scales / row_maxima[:, None]).max(0)
    return [
        ScaledNorm(MAX_NORM_ORDER, column_maxima, numerator=input_classes),
        ScaledNorm(MAX_NORM_ORDER, row_maxima, denominator=output_classes),
        ScaledNorm(2, input_norms, denominator=input_classes),
        ScaledNorm(2, noise_gains, numerator=output_classes),
    ]


def _constrain_clamped_scales(
    log_scales: Array, float_graph: FloatGraph, classes: ChannelEquivalenceClasses
) -> None:
    """Limit `log_scales`, in place, for layers with a fused activation such as Relu6.

    The upper bound is not rescaled. A channel may be amplified until its range reaches the bound,
    but never attenuated, because values that the float model clamps would then pass. Nagel et al.
    replace Relu6 with Relu instead.
    """
    lower_limits = np.full_like(log_scales, -np.inf)
    upper_limits = np.full_like(log_scales, np.inf)
    for layer in float_graph.layers:
        clamp_min, clamp_max = layer.clamp
        if clamp_min == 0 and isfinite(clamp_max) and clamp_max > 0:
            channel_classes = classes.by_tensor[layer.output]
            min_log_scales = np.log(float_graph.statistics[layer.output].positive_range / clamp_max)
            # A common shift, until the widest channel reaches the bound, preserves the ratios.
            log_scales[channel_classes] += (min_log_scales - log_scales[channel_classes]).max()
            np.maximum.at(lower_limits, channel_classes, min_log_scales)
            upper_limits[channel_classes] = 0
    np.minimum(np.maximum(log_scales, lower_limits), upper_limits, out=log_scales)
    log_scales[FIXED_CLASS] = 0


def _predict_channel_noise(
    float_graph: FloatGraph, classes: ChannelEquivalenceClasses, scales: Array
) -> dict[str, Array]:
    """Return `Equalization.channel_noise`, with the exact maximum in place of the p-norm."""
    channel_noise = {}
    for name, statistics in float_graph.statistics.items():
        channel_scales = scales[classes.by_tensor[name]]
        negative = (statistics.negative_range / channel_scales).max()
        positive = (statistics.positive_range / channel_scales).max()
        channel_noise[name] = (
            (negative + positive) ** 2 * statistics.rounding_sensitivity * channel_scales**2
        )
    return channel_noise
