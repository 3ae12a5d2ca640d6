"""End-to-end fine-tuning of the scales and biases of low-bit weights, by distillation.

Layer-wise quantization minimizes one layer's error at a time, so it cannot account for the effect
of a nonlinearity on that error. Here all layers are tuned together by gradient descent, against
the float model's feature maps and outputs. Activations stay in float during the tuning.

This is related to the bias tuning of Hubara et al. (2020), and also learns a gain for each output
channel. Unlike in quantization-aware training, the integer weights are frozen: changing them
through a straight-through estimator would undo the error compensation of GPTQ.
"""

from dataclasses import replace
from typing import override

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor, nn

from isp2npu.config.profile import Target
from isp2npu.executor import to_array, to_tensor
from isp2npu.graph import edit, op_traits, shapes
from isp2npu.graph.window import from_filters
from isp2npu.pipeline.context import Context
from isp2npu_models.training import losses
from isp2npu_models.training.distillation import TeacherStudent, run_distillation
from isp2npu_models.training.trainable_graph import TrainableGraph
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.weights.bias_correction import round_bias
from isp2npu_passes.tuning_data import TuningBatches
from isp2npu_targets.ir import UNCLAMPED, QuantizedGraph, QuantizedLayer, QuantizedWeights
from isp2npu_targets.operators.rescale import round_up_to_fixed_point

_GAIN_LEARNING_RATE = 0.001
"""Relative to the weight scale. With both learning rates, a higher one can correct larger errors
within the step limit, but adds more gradient noise to a solution that is already close."""
_BIAS_LEARNING_RATE = 0.03
"""In units of the layer's output scale."""
_FEATURE_MAP_COUNT = 10
"""Intermediate tensors in the loss. More supervise early layers more directly, but use more memory,
and the outputs then count for less."""
_MAX_STEP_COUNT = 200
"""Below the effort's limit, as each channel has only two parameters. More steps take more time."""


def fine_tune_scales(
    graph: gs.Graph, float_graph: FloatGraph, quantized_graph: QuantizedGraph, context: Context
) -> QuantizedGraph:
    """Return `quantized_graph` with the weight scales and biases that validate best.

    Args:
        graph: The ONNX graph that defines the model's inputs and outputs.
        float_graph: Supplies the float weights of the teacher.
        quantized_graph: The result of layer-wise quantization. It is not modified.
        context: Supplies the samples, the target and the recipe, and receives a note.
    """
    teacher_graph = _build_teacher_graph(graph, float_graph, quantized_graph)
    shapes.infer_shapes(teacher_graph, context.samples[0])
    student = _Student(teacher_graph, quantized_graph, context.recipe.device)
    batches = TuningBatches(teacher_graph, context)
    distillation = TeacherStudent(student, losses.list_float_outputs(teacher_graph))
    features = losses.select_feature_maps(teacher_graph, _FEATURE_MAP_COUNT)
    results = run_distillation(
        student,
        batches,
        lambda feed, _random: distillation.compute_loss(feed, features),
        name="fine-tuning",
        steps=min(batches.steps, _MAX_STEP_COUNT),
        rates=[
            (student.list_trainable_gains(context.target), _GAIN_LEARNING_RATE),
            (list(student.bias_offsets), _BIAS_LEARNING_RATE),
        ],
        seed=context.recipe.seed,
        validation_loss=lambda feed, _random: distillation.compute_loss(feed),
    )
    for result in results:
        context.notes.append(
            f"{result.steps} steps of fine-tuning scales and biases took the validation loss from "
            f"{result.before:.3g} to {result.after:.3g}."
        )
    tuned = student.compute_tuned_layers(context.target)
    steps = [
        tuned.get(step.name, step) if isinstance(step, QuantizedLayer) else step
        for step in quantized_graph.steps
    ]
    return replace(quantized_graph, steps=steps)


class _Student(TrainableGraph):
    """The teacher graph with dequantized weights, and a gain and an offset per output channel."""

    def __init__(self, teacher_graph: gs.Graph, quantized_graph: QuantizedGraph, device: str):
        super().__init__(teacher_graph, device=device, autocast=True)
        self._quant_params = quantized_graph.quant_params
        self._layers = [layer for layer in quantized_graph.layers if layer.weights is not None]
        self.gains, self.bias_offsets = nn.ParameterList(), nn.ParameterList()
        # For each layer, the dequantized weights and bias by the names of the teacher's constants.
        self._dequantized: list[dict[str, Tensor]] = []
        nodes = {node.name: node for node in teacher_graph.nodes}
        for layer in self._layers:
            weights = _get_weights(layer)
            filters = weights.filters * weights.scales[:, None, None, None]
            bias = weights.bias * weights.scales * self._quant_params[layer.inputs[0]].scale
            arrays = from_filters(layer.op, filters, layer.groups), bias
            constants = zip(nodes[layer.name].inputs[1:], arrays, strict=True)
            self._dequantized.append(
                {t.name: to_tensor(values.astype(np.float32), device) for t, values in constants}
            )
            self.gains.append(nn.Parameter(torch.zeros(len(bias), device=device)))
            self.bias_offsets.append(nn.Parameter(torch.zeros(len(bias), device=device)))

    def list_trainable_gains(self, target: Target) -> list[nn.Parameter]:
        """Return the gains of the layers that can have any scale for each output channel."""
        return [
            gain
            for gain, layer in zip(self.gains, self._layers, strict=True)
            if target.weights.have_free_scales and layer.op != "ConvTranspose"
        ]

    @override
    def compute_constants(self) -> dict[str, Tensor]:
        constants: dict[str, Tensor] = {}
        for layer, dequantized, gain, offset in zip(
            self._layers, self._dequantized, self.gains, self.bias_offsets, strict=True
        ):
            filters, bias = dequantized.values()
            if layer.op != "ConvTranspose":
                filters = (filters.movedim(0, -1) * (1 + gain)).movedim(-1, 0)
            bias = bias * (1 + gain) + offset * self._quant_params[layer.output].scale
            constants |= zip(dequantized, (filters, bias), strict=True)
        return constants

    def compute_tuned_layers(self, target: Target) -> dict[str, QuantizedLayer]:
        """Return, by name, copies of the weighted layers with the gains and offsets folded in."""
        tuned, params = {}, self._quant_params
        for layer, gain, offset in zip(self._layers, self.gains, self.bias_offsets, strict=True):
            weights = _get_weights(layer)
            scales = weights.scales
            scale_ratio = params[layer.inputs[0]].scale / params[layer.output].scale
            if gain.any():
                multipliers = (1 + to_array(gain).astype(float)) * scales * scale_ratio
                multipliers = round_up_to_fixed_point(multipliers, target.arithmetic)
                scales = (multipliers / scale_ratio).astype(np.float32)
            bias = round_bias(weights.bias + to_array(offset) / (scales * scale_ratio), target)
            tuned[layer.name] = replace(layer, weights=replace(weights, scales=scales, bias=bias))
        return tuned


def _get_weights(layer: QuantizedLayer) -> QuantizedWeights:
    assert layer.weights is not None
    return layer.weights


def _build_teacher_graph(
    graph: gs.Graph, float_graph: FloatGraph, quantized_graph: QuantizedGraph
) -> gs.Graph:
    """Return the transformed layers with their float weights, and copies of the host nodes.

    Constant data inputs are dequantized from `quantized_graph`. IIR coefficients stay float.
    """
    tensors = {tensor.name: tensor.copy() for tensor in graph.inputs}
    teacher = gs.Graph(
        inputs=list(tensors.values()), opset=graph.opset, import_domains=graph.import_domains
    )
    quantized_layers, quant_params = quantized_graph.map_layers(), quantized_graph.quant_params

    def get_tensor(name: str) -> gs.Variable:
        return tensors.setdefault(name, gs.Variable(name))

    def add_host_node(node: gs.Node) -> None:
        inputs = [
            t.copy() if isinstance(t, gs.Constant) else get_tensor(t.name) for t in node.inputs
        ]
        teacher.nodes.append(node.copy(inputs, [get_tensor(t.name) for t in node.outputs]))

    def add_layer(layer: FloatLayer) -> None:
        quantized = quantized_layers[layer.name]
        inputs = [
            quant_params[name].dequantize(quantized.constants[name])
            if name in quantized.constants
            else get_tensor(name)
            for name in layer.inputs
        ]
        inputs += [get_tensor(o) if isinstance(o, str) else o for o in layer.operands]
        if layer.is_weighted:
            filters = from_filters(layer.op, layer.filters, layer.groups)
            inputs += [np.ascontiguousarray(filters), layer.bias]
        attrs = layer.attrs | (
            {"curve": layer.elementwise_function} if layer.elementwise_function else {}
        )
        op = "Identity" if layer.op == "Clip" else layer.op
        pre_activation = edit.add(teacher, op, inputs, f"{layer.name}/raw", **attrs)
        teacher.nodes[-1].name = layer.name
        if layer.op == op_traits.TABLE:
            edit.add(teacher, "Mul", [pre_activation, float(layer.gain)], get_tensor(layer.output))
        else:
            bounds = map(float, layer.clamp if layer.clamp != UNCLAMPED else ())
            edit.add(teacher, "Clip", [pre_activation, *bounds], get_tensor(layer.output))

    for step in float_graph.steps:
        if isinstance(step, gs.Node):
            add_host_node(step)
        else:
            add_layer(step)
    teacher.outputs = [get_tensor(tensor.name) for tensor in graph.outputs if tensor.inputs]
    return teacher
