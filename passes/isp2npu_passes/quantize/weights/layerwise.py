"""Sequential layer-wise quantization, which builds the quantized graph from the float graph.

Layers are visited in execution order, and the calibration batches pass through the emulator's
integer operators. So each layer is fitted to exactly the input that it gets on the accelerator, and
can compensate for the errors of upstream layers.
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.support import progress, threads
from isp2npu.support.errors import ConstraintViolationsError
from isp2npu.support.typing import Feed
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.layer_conversion import convert_layer
from isp2npu_passes.quantize.weights.propagation import ActivationPropagator
from isp2npu_passes.quantize.weights.weight_quantizer import WeightQuantizer
from isp2npu_targets.constraints.conformance import get_weight_bit_widths
from isp2npu_targets.ir import (
    ConstraintError,
    QuantizedGraph,
    QuantizedLayer,
    QuantizedWeights,
    QuantParamsMap,
)
from isp2npu_targets.operators.lowering import Operator, lower_layer


def quantize_layerwise(
    graph: gs.Graph,
    float_graph: FloatGraph,
    quant_params: QuantParamsMap,
    batches: Sequence[Feed] | None,
    weight_quantizer: WeightQuantizer,
) -> QuantizedGraph:
    """Quantize the weights, tables and constants of every layer.

    Args:
        graph: The ONNX graph that holds the host nodes.
        float_graph: The float layers and their statistics. The layers are not modified. To bound
            the memory, each weighted layer's `sampled_values` are released once they are used.
        quant_params: The quantization parameters of all activations and constants.
        batches: The calibration batches that the statistics were collected from. With None, weights
            are rounded to nearest, without reconstruction, GPTQ or bias correction.
        weight_quantizer: Quantizes the weights of one layer.

    Returns:
        The quantized layers and the host nodes, in execution order.

    Raises:
        ConstraintViolationsError: A layer could overflow, or needs a rescale that the target lacks.
    """
    target, statistics = weight_quantizer.target, float_graph.statistics
    bit_widths = get_weight_bit_widths(float_graph.layers, target)
    propagator = ActivationPropagator(graph, float_graph.steps, quant_params, batches or [])

    def get_original_output(step: FloatLayer | gs.Node) -> str:
        """Return a key that the channel groups of one weighted layer share, or "" for others."""
        is_weighted = isinstance(step, FloatLayer) and step.is_weighted
        return statistics[step.output].original_name if is_weighted else ""

    def quantize_channel_groups(layers: list[FloatLayer]) -> dict[str, QuantizedWeights]:
        """Quantize, in parallel, the weights of layers that do not depend on each other."""
        rows = statistics[layers[0].output].sampled_rows
        patches = {} if batches is None else propagator.collect_patches(layers, rows)

        def quantize_weights(layer: FloatLayer) -> tuple[str, QuantizedWeights]:
            return layer.name, weight_quantizer.quantize_weights(
                layer,
                bit_widths[layer.name],
                quant_params,
                patches.get(layer.inputs[0]),
                statistics[layer.output],
            )

        weights = dict(threads.map_parallel(quantize_weights, layers))
        for layer in layers:
            statistics[layer.output].sampled_values = np.zeros(0)
        return weights

    quantized_graph = QuantizedGraph(quant_params=dict(quant_params))
    all_steps = progress.track(float_graph.steps, "weight quantization", len(float_graph.steps))
    for original_output, group in groupby(all_steps, get_original_output):
        steps = list(group)
        weights = quantize_channel_groups(steps) if original_output else {}
        for step in steps:
            if isinstance(step, gs.Node):
                propagator.queue_host_node(step)
                quantized_graph.steps.append(step)
            else:
                layer, operator = _lower_layer(step, quant_params, weights.get(step.name), target)
                propagator.queue_layer(layer, operator)
                quantized_graph.steps.append(layer)
    return quantized_graph


def _lower_layer(
    layer: FloatLayer,
    quant_params: QuantParamsMap,
    weights: QuantizedWeights | None,
    target: Target,
) -> tuple[QuantizedLayer, Operator]:
    """Return the quantized form of `layer`, and the integer operator that runs it."""
    try:
        quantized = convert_layer(layer, quant_params, weights)
        return quantized, lower_layer(quantized, quant_params, target.arithmetic)
    except ConstraintError as error:
        raise ConstraintViolationsError(
            target.name, [f"{layer.op} '{layer.name}': {error}"]
        ) from error
