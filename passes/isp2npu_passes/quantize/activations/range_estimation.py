"""MSE range estimation: the scale and zero point of every activation tensor.

As in the MSE range setting of Nagel et al., "A White Paper on Neural Network Quantization" (2021),
a grid search balances rounding error against clipping error. It differs in three ways:

- The error is the one predicted at the model's outputs, so each channel is weighted by its
  sensitivity. `quantization_loss` gives the formula.
- The histogram is extrapolated beyond the calibration samples, so a range can exceed the observed
  one. See `calibration.tail_extrapolation`.
- The input of a lookup table is evaluated through the table's function, and its scale is aligned
  with that of the table's output. See `table_alignment`.
"""

from collections.abc import Mapping
from math import ceil, log2, prod
from typing import NamedTuple

import numpy as np

from isp2npu.config.profile import ActivationRules, Target
from isp2npu.graph import op_traits
from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.activations.quantization_loss import (
    QuantizationLoss,
    build_quantization_loss,
)
from isp2npu_passes.quantize.activations.table_alignment import align_table_params
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_targets.ir.layers import QuantParamsMap
from isp2npu_targets.operators.lowering import get_fill_value, get_max_magnitude

_MASK_MAGNITUDE = 1e4
"""A padding value of this magnitude only masks positions from a maximum, so it may saturate.

Higher keeps larger padding values exact, at the cost of a much coarser scale.
"""
_OUTPUT_OVERFLOW_BITS = 12
"""The bits by which a layer's worst-case result may exceed its output's range before saturation.

More allows finer scales for nearly inactive layers, and leaves less margin against overflow.
"""
_MULTIPLIER_MARGIN_BITS = 2
"""The margin under the largest fixed-point multiplier. More forces coarser output scales."""
_MAX_SLOPE_FRACTION_BITS = 14
_EXTRA_SLOPE_BITS = 2
"""A PRelu's slopes have at most this many more fractional bits than their bit width.

More of either represents small slopes more precisely, but enlarges the integer that stands for 1.
"""


class _AdjustableGroup(NamedTuple):
    """An 8-bit shared-scale group with one source, whose scale table alignment may change."""

    loss: QuantizationLoss
    tensors: list[str]


def compute_activation_params(
    float_graph: FloatGraph, target: Target, input_ranges: Mapping[str, tuple[float, float]]
) -> QuantParamsMap:
    """Return the quantization parameters of every activation and non-weight constant, by name.

    Args:
        float_graph: The calibrated layers, after any equalization.
        target: The profile, which constrains the scales and zero points.
        input_ranges: The minimum and maximum of those model inputs whose range is known.
    """
    groups = float_graph.find_shared_scale_groups()
    quant_params, adjustable = _estimate_group_params(float_graph, groups, target, input_ranges)
    if not target.activations.power_of_two:
        _align_tables(float_graph, quant_params, adjustable)
    _enforce_min_scales(float_graph, groups, quant_params, target)
    return quant_params


def _estimate_group_params(
    float_graph: FloatGraph,
    groups: list[list[str]],
    target: Target,
    input_ranges: Mapping[str, tuple[float, float]],
) -> tuple[QuantParamsMap, dict[str, _AdjustableGroup]]:
    """Return each tensor's parameters, and the adjustable groups by the name of their source."""
    producers = {layer.output: layer for layer in float_graph.layers}
    constant_consumers = {name: layer for layer in float_graph.layers for name in layer.constants}
    tables = float_graph.map_table_consumers()
    quant_params: QuantParamsMap = {}
    adjustable: dict[str, _AdjustableGroup] = {}
    for group in groups:
        if fixed := [
            float_graph.fixed_params[name] for name in group if name in float_graph.fixed_params
        ]:
            quant_params |= dict.fromkeys(group, max(fixed, key=lambda params: params.scale))
            continue
        sources = [name for name in group if name in float_graph.statistics]
        rules = target.activations.with_bits(_get_bit_width(float_graph, group, target))
        fixed_values = _list_fixed_values(
            float_graph, group, producers, constant_consumers, input_ranges
        )
        reserved_values = [float_graph.statistics[name].required_range.ravel() for name in sources]
        required = np.concatenate([[0.0], *fixed_values, *reserved_values])
        if group[0] in constant_consumers and constant_consumers[group[0]].op == "PRelu":
            quant_params[group[0]] = _compute_slope_params(np.abs(required).max(), rules)
            continue
        required_range = required.min(), required.max()
        loss = build_quantization_loss(
            float_graph, sources, producers, tables, required_range, rules
        )
        quant_params |= dict.fromkeys(group, loss.search_params())
        has_fixed_values = any(values.any() for values in fixed_values)
        if len(sources) == 1 and not has_fixed_values and rules.bits == 8:
            adjustable[sources[0]] = _AdjustableGroup(loss, group)
    return quant_params, adjustable


def _get_bit_width(float_graph: FloatGraph, group: list[str], target: Target) -> int:
    """Return the largest bit width that is set for a tensor of `group`, or else the profile's."""
    statistics = float_graph.statistics
    float_names = [statistics[name].original_name if name in statistics else name for name in group]
    overrides = [
        float_graph.bit_widths[name] for name in float_names if name in float_graph.bit_widths
    ]
    return max(overrides, default=target.activations.bits)


def _list_fixed_values(
    float_graph: FloatGraph,
    group: list[str],
    producers: Mapping[str, FloatLayer],
    constant_consumers: Mapping[str, FloatLayer],
    input_ranges: Mapping[str, tuple[float, float]],
) -> list[Array]:
    """Return the constants, padding values and model input ranges that `group` must represent."""
    values = []
    for name in group:
        if name in constant_consumers:
            values.append(np.ravel(constant_consumers[name].constants[name]))
        if name in producers and abs(fill := get_fill_value(producers[name])) < _MASK_MAGNITUDE:
            values.append(np.array([fill]))
        if name in float_graph.inputs and name in float_graph.statistics:
            statistics = float_graph.statistics[name]
            observed_range = statistics.sample_min.min(), statistics.sample_max.max()
            values.append(np.array([*observed_range, *input_ranges.get(name, ())]))
    return values


def _compute_slope_params(max_slope: float, rules: ActivationRules) -> Code:
    """Return a power-of-two scale for a PRelu's slopes, so that the positive slope, 1, is exact."""
    qmax = (1 << rules.bits - 1) - 1
    min_exponent = -min(_MAX_SLOPE_FRACTION_BITS, rules.bits + _EXTRA_SLOPE_BITS)
    scale = 2.0 ** max(np.ceil(np.log2(max(max_slope, 1e-9) / qmax)), min_exponent)
    return Code(scale=scale, zero_point=0, bits=rules.bits)


def _align_tables(
    float_graph: FloatGraph, quant_params: QuantParamsMap, adjustable: dict[str, _AdjustableGroup]
) -> None:
    """Update `quant_params` around each 8-bit table whose input is adjustable."""
    for name, table in float_graph.map_table_consumers().items():
        if name not in adjustable or quant_params[table.output].bits != 8:
            continue
        input_group, output_group = adjustable[name], adjustable.get(table.output)
        input_params, output_params = align_table_params(
            table,
            quant_params[table.inputs[0]],
            quant_params[table.output],
            input_group.loss,
            output_group.loss if output_group else None,
            float_graph.statistics[table.output].rounding_sensitivity.sum(),
        )
        quant_params |= dict.fromkeys(input_group.tensors, input_params)
        if output_group:
            quant_params |= dict.fromkeys(output_group.tensors, output_params)


def _enforce_min_scales(
    float_graph: FloatGraph, groups: list[list[str]], quant_params: QuantParamsMap, target: Target
) -> None:
    """Raise each scale in `quant_params` that is under its layer's minimum to a power of two."""
    group_by_tensor = {name: group for group in groups for name in group}
    for layer in float_graph.layers:
        min_scale = _compute_min_scale(layer, quant_params, float_graph, target)
        params = quant_params[layer.output]
        if params.scale < min_scale:
            coarser = params.model_copy(update={"scale": 2.0 ** ceil(log2(min_scale))})
            quant_params |= dict.fromkeys(group_by_tensor[layer.output], coarser)


def _compute_min_scale(
    layer: FloatLayer, quant_params: QuantParamsMap, float_graph: FloatGraph, target: Target
) -> float:
    """Return the smallest output scale at which the requantization of `layer` cannot overflow.

    It matters for a layer whose output stayed near zero on the samples.
    """
    if layer.op not in op_traits.FUSED_ACTIVATION_OPS | {"Clip", "PRelu"}:
        return 0.0
    input_params = [quant_params[name] for name in layer.inputs]
    max_inputs = [params.scale * get_max_magnitude(params) for params in input_params]
    max_result = sum(max_inputs) if layer.op in ("Add", "Sub", "PRelu") else prod(max_inputs)
    if layer.is_weighted:
        max_result *= float(np.abs(layer.filters).sum((1, 2, 3)).max())
        max_result += float(np.abs(layer.bias).max())
    elif layer.op in ("MatMul", "ReduceSum") and layer.inputs[0] in float_graph.shapes:
        max_result *= max(float_graph.shapes[layer.inputs[0]], default=1)
    min_scale = max_result / 2 ** (quant_params[layer.output].bits + _OUTPUT_OVERFLOW_BITS)
    if layer.is_weighted or layer.op in ("Add", "Sub"):
        return min_scale
    # The input scales fix the accumulator's, and the multiplier is its ratio to the output scale.
    accumulator_scale = prod(params.scale for params in input_params)
    multiplier_bits = target.arithmetic.multiplier_bits - target.arithmetic.min_shift
    return max(min_scale, accumulator_scale / 2 ** (multiplier_bits - _MULTIPLIER_MARGIN_BITS))
