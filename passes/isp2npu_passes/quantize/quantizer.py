"""Post-training quantization of a partitioned float graph. `run_quantizer` has all its stages."""

from collections import defaultdict
from functools import partial

import onnx_graphsurgeon as gs

from isp2npu.config.effort import EFFORT_BUDGETS, QuantizerEffort
from isp2npu.executor import configure_torch
from isp2npu.pipeline.context import Context
from isp2npu.support.typing import Feed
from isp2npu_passes.quantize.activations.range_estimation import compute_activation_params
from isp2npu_passes.quantize.calibration.collection import collect_statistics, trace_tensor_shapes
from isp2npu_passes.quantize.calibration.input_normalization import check_input_normalization
from isp2npu_passes.quantize.calibration.noise_model import UNIFORM_VARIANCE_DIVISOR
from isp2npu_passes.quantize.calibration.sample_selection import select_calibration_samples
from isp2npu_passes.quantize.config import QuantizerConfig
from isp2npu_passes.quantize.float_graph import FloatGraph, list_index_nodes
from isp2npu_passes.quantize.mixed_precision import (
    BitWidths,
    PredictedNoise,
    apply_quantization_overrides,
    search_mixed_precision,
)
from isp2npu_passes.quantize.range_transforms import apply_range_transforms
from isp2npu_passes.quantize.transforms.channel_duplication import dither_duplicates
from isp2npu_passes.quantize.transforms.horizontal_fusion import fuse_channel_groups
from isp2npu_passes.quantize.weights.layerwise import quantize_layerwise
from isp2npu_passes.quantize.weights.weight_quantizer import WeightQuantizer
from isp2npu_targets.ir import QuantizedGraph, QuantParamsMap
from isp2npu_targets.qdq.writer import write_qdq


def quantize_model(graph: gs.Graph, context: Context, config: QuantizerConfig) -> None:
    """Choose the bit width of each activation, then quantize `graph` with `run_quantizer`."""
    quantize = partial(run_quantizer, config=config)
    bit_widths = apply_quantization_overrides(graph, context)
    if config.target_snr is not None:
        bit_widths = search_mixed_precision(graph, context, bit_widths, config.target_snr, quantize)
    quantize(graph, context, bit_widths)


def run_quantizer(
    graph: gs.Graph, context: Context, bit_widths: BitWidths, config: QuantizerConfig
) -> PredictedNoise:
    """Replace the accelerator's float nodes in `graph` with their quantized (QDQ) form.

    The stages share one objective: the noise power at the model's outputs. Calibration estimates
    each channel's sensitivity, which is the output noise per unit of noise in that channel. Stages
    2 to 4 minimize the sum of sensitivity times quantization noise, and need no labels.

    Args:
        graph: The float graph. Its nodes that are not in `context.host` are quantized.
        context: Supplies the calibration samples, the target and the recipe. It receives `origins`,
            `integer_io`, `table_functions`, host nodes, notes and warnings, and loses the
            `samples` that exceed the memory limit.
        bit_widths: The activations whose bit width differs from the profile's default.
        config: Selects the optional algorithms.

    Returns:
        The output noise that is predicted for each tensor, for the mixed-precision search.
    """
    target, device = context.target, context.recipe.device
    effort = EFFORT_BUDGETS[context.recipe.effort].quantizer
    float_graph = FloatGraph.from_graph(graph, context.host, context.codes)
    if not float_graph.layers:
        context.warnings.append(f"No part of this model can run on {target.name}'s accelerator.")
        return {}
    float_graph.bit_widths = bit_widths

    # These stages run batches and weight blocks in parallel, with one torch thread for each. That
    # gives the same sums on any number of cores, and unlike torch's intra-op threads it does not
    # slow down sharply on a busy machine.
    with configure_torch(device, intra_op_threads=1):
        # 1. Calibration: run the float model for the range and the sensitivity of each channel.
        batches = _calibrate_graph(graph, float_graph, context, effort)

        # 2. Range transforms, which keep the float results: cross-layer equalization, channel
        #    groups and channel duplication let one scale per tensor suit all of its channels.
        if config.equalization:
            apply_range_transforms(graph, float_graph, context, config, effort)

        # 3. Activations: MSE range estimation gives each tensor a scale and a zero point. The
        #    duplicates of a channel are then offset against each other by fractions of that scale.
        quant_params = compute_activation_params(float_graph, target, context.input_ranges)
        dither_duplicates(float_graph, quant_params)

        # 4. Weights, one layer at a time on the quantized outputs of the upstream layers:
        #    reconstruction, GPTQ, coordinate descent (under 8 bits) and bias correction.
        weight_quantizer = WeightQuantizer(
            target, effort.block_size, effort.scale_search_budget, device
        )
        quantized_graph = quantize_layerwise(
            graph,
            float_graph,
            quant_params,
            batches if config.optimize_weights else None,
            weight_quantizer,
        )

    # 5. Fine-tuning, for weights under 8 bits: distill the float model into all scales and biases.
    if effort.fine_tunes and config.optimize_weights and target.weights.bits < 8:
        # Imported here, so that other runs do not load the training code.
        from isp2npu_passes.quantize.weights.fine_tuning import fine_tune_scales

        with configure_torch(device):
            quantized_graph = fine_tune_scales(graph, float_graph, quantized_graph, context)

    # 6. Horizontal fusion: merge channel groups into one convolution where that is cheaper.
    quantized_graph = fuse_channel_groups(quantized_graph, float_graph, target)

    # 7. Export: write QuantizeLinear and DequantizeLinear nodes, and what `verify` needs.
    _export_graph(graph, quantized_graph, context)
    context.origins = float_graph.compute_origins()
    return _predict_noise(float_graph, quant_params)


def _calibrate_graph(
    graph: gs.Graph, float_graph: FloatGraph, context: Context, effort: QuantizerEffort
) -> list[Feed]:
    """Fill in the shapes and statistics of `float_graph`, and return the calibration batches."""
    if not context.sensors:
        check_input_normalization(graph, float_graph, context)
    shapes = trace_tensor_shapes(graph, float_graph, context.samples[0], context.recipe.device)
    float_graph.shapes = shapes
    # In place, so that the other samples are freed, and so that fine-tuning and the reported sample
    # count use the same selection.
    context.samples[:] = select_calibration_samples(context.samples, shapes, context.target)
    batches = collect_statistics(graph, float_graph, context, effort)
    _release_onnx_weights(graph, float_graph)
    return batches


def _release_onnx_weights(graph: gs.Graph, float_graph: FloatGraph) -> None:
    """Detach the weights from `graph`, which would keep them in memory after a transform."""
    weighted_names = {layer.name for layer in float_graph.layers if layer.is_weighted}
    for node in graph.nodes:
        if node.name in weighted_names:
            node.inputs = node.inputs[:1]


def _export_graph(graph: gs.Graph, quantized_graph: QuantizedGraph, context: Context) -> None:
    integer_io, unsigned = context.recipe.integer_io, not context.target.activations.symmetric
    context.integer_io = write_qdq(graph, quantized_graph, integer_io=integer_io, unsigned=unsigned)
    context.table_functions = quantized_graph.map_table_functions()
    interface = (tensor.name for tensor in (*graph.inputs, *graph.outputs))
    index_names = {node.outputs[0].name for node in list_index_nodes(graph, context.host)}
    unchanged = [name for name in interface if name not in {*context.integer_io, *index_names}]
    if integer_io and unchanged:
        context.warnings.append(
            f"--integer-io does not change the type of {', '.join(unchanged)}, which host nodes "
            "consume or produce."
        )


def _predict_noise(float_graph: FloatGraph, quant_params: QuantParamsMap) -> PredictedNoise:
    """Sum sensitivity times the variance of uniform rounding noise, by original tensor."""
    noise: PredictedNoise = defaultdict(float)
    for name, statistics in float_graph.statistics.items():
        sensitivity = statistics.rounding_sensitivity.sum()
        scale = quant_params[name].scale
        noise[statistics.original_name] += sensitivity * scale**2 / UNIFORM_VARIANCE_DIVISOR
    return noise
