"""Horizontal fusion: merging the quantized channel groups of a convolution into one convolution.

As separate convolutions, the groups each read the whole input. But a lookup table depends only on
its integer input. So a group's output scale can be folded into its weight scales, and its zero
point into its bias. The tables then consume slices of one output. Their `table_function` keeps the
input parameters of the original group, which are the ones that the table was computed with.
"""

from dataclasses import replace
from itertools import groupby
from math import prod

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu_passes.quantize.float_graph import FloatGraph
from isp2npu_passes.quantize.weights.bias_correction import get_max_bias
from isp2npu_targets import cost_model
from isp2npu_targets.ir import (
    UNCLAMPED,
    Conversion,
    QuantizedGraph,
    QuantizedLayer,
    QuantizedWeights,
    QuantParamsMap,
)

_MAX_RESCALE_MULTIPLIER = 0.1
"""The largest accumulator scale, in output scales, at which the bias can replace a zero point. A
larger limit fuses more layers, and rounding the bias shifts their outputs by up to half of it."""
_MAX_BIAS_FRACTION = 0.5
"""The fraction of the bias range that a fused bias may use. A larger one fuses more layers, and
leaves less of the accumulator for the products."""


def fuse_channel_groups(
    quantized_graph: QuantizedGraph, float_graph: FloatGraph, target: Target
) -> QuantizedGraph:
    """Return `quantized_graph` with channel groups fused wherever the cost model favors that.

    Args:
        quantized_graph: The quantized layers. It is not modified.
        float_graph: Supplies the shapes, and the original tensor of each channel group.
        target: Fusion needs an arbitrary weight scale for each output channel.
    """
    if not target.weights.have_free_scales:
        return quantized_graph
    table_inputs = float_graph.map_table_consumers()

    def get_original_output(step: QuantizedLayer | Conversion | gs.Node) -> str:
        """Return a key that the fusible channel groups of one layer share, or "" for others."""
        if not isinstance(step, QuantizedLayer) or step.op != "Conv" or step.groups > 1:
            return ""
        is_fusible = step.clamp == UNCLAMPED and step.output in table_inputs
        return float_graph.statistics[step.output].original_name if is_fusible else ""

    quant_params = dict(quantized_graph.quant_params)
    steps: list[QuantizedLayer | Conversion | gs.Node] = []
    for original_output, group in groupby(quantized_graph.steps, get_original_output):
        group_steps = list(group)
        layers = [step for step in group_steps if isinstance(step, QuantizedLayer)]
        if (
            original_output
            and _is_profitable(layers, float_graph)
            and (weights := _concatenate_weights(layers, quant_params, target))
        ):
            fused = _build_fused_layers(layers, f"{original_output}/groups", weights)
            shared_params = quant_params[layers[0].output]
            quant_params |= {layer.output: shared_params for layer in fused}
            steps += fused
        else:
            steps += group_steps
    return replace(quantized_graph, steps=steps, quant_params=quant_params)


def _is_profitable(layers: list[QuantizedLayer], float_graph: FloatGraph) -> bool:
    input_size = prod(float_graph.shapes[layers[0].inputs[0]])
    output_size = sum(prod(float_graph.shapes[layer.output]) for layer in layers)
    return cost_model.is_horizontal_fusion_profitable(len(layers), input_size, output_size)


def _concatenate_weights(
    layers: list[QuantizedLayer], quant_params: QuantParamsMap, target: Target
) -> QuantizedWeights | None:
    """Return weights that give each layer's integer outputs with the first layer's parameters.

    The result is None if a zero point cannot be folded into a bias.
    """
    input_params, shared_params = quant_params[layers[0].inputs[0]], quant_params[layers[0].output]
    filters, scales, biases, bits = [], [], [], 0
    for layer in layers:
        weights, output_params = layer.weights, quant_params[layer.output]
        assert weights is not None
        multipliers = weights.scales.astype(np.float64) * input_params.scale / output_params.scale
        if multipliers.max() > _MAX_RESCALE_MULTIPLIER:
            return None
        zero_point_offset = output_params.zero_point - shared_params.zero_point
        filters.append(weights.filters)
        scales.append((multipliers * shared_params.scale / input_params.scale).astype(np.float32))
        biases.append(weights.bias + np.rint(zero_point_offset / multipliers))
        bits = weights.bits
    bias = np.concatenate(biases)
    if np.abs(bias).max() > _MAX_BIAS_FRACTION * get_max_bias(target):
        return None
    return QuantizedWeights(
        np.concatenate(filters), np.concatenate(scales), bits, bias.astype(np.int32)
    )


def _build_fused_layers(
    layers: list[QuantizedLayer], output: str, weights: QuantizedWeights
) -> list[QuantizedLayer]:
    """Return one convolution to `output`, and a channel Slice in place of each of `layers`."""
    name = layers[0].name.removesuffix("[0]")
    fused, start = [replace(layers[0], name=name, output=output, weights=weights)], 0
    for layer in layers:
        assert layer.weights is not None
        stop = start + len(layer.weights.filters)
        starts, ends, axes = np.array([start]), np.array([stop]), np.array([1])
        fused.append(
            QuantizedLayer(layer.name, "Slice", {}, [output], layer.output, [starts, ends, axes])
        )
        start = stop
    return fused
