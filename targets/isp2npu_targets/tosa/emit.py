"""Serialization of one accelerator segment as a TOSA graph with bit-identical results."""

from dataclasses import dataclass
from typing import Self

from isp2npu.backend import Emulator, Segment
from isp2npu.config.profile import ArithmeticRules
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array, Feed
from isp2npu_targets.ir import QuantizedGraph, QuantizedLayer
from isp2npu_targets.operators.base import IntegerOperator
from isp2npu_targets.operators.lowering import collect_operands, list_variable_inputs, lower_layer
from isp2npu_targets.operators.tosa_graph.builder import TosaBuilder
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor


@dataclass(frozen=True)
class TracedModel:
    """A lowered model with the tensors of one run, which fix every shape and computed operand.

    Attributes:
        layers: The accelerator's layers, by name.
        operators: The integer operator of each layer, by layer name.
        values: Every layer's inputs and output, by tensor name.
    """

    layers: dict[str, QuantizedLayer]
    operators: dict[str, IntegerOperator]
    values: Feed

    @classmethod
    def trace(
        cls, emulator: Emulator[QuantizedGraph], arithmetic: ArithmeticRules, example: Feed
    ) -> Self:
        """Lower the emulator's graph for `arithmetic`, and run the emulator on `example`."""
        graph = emulator.quantized_graph
        layers = graph.map_layers()
        operators = {
            name: lower_layer(layer, graph.quant_params, arithmetic)
            for name, layer in layers.items()
        }
        tensor_names = [
            name for layer in graph.layers for name in (*list_variable_inputs(layer), layer.output)
        ]
        return cls(layers, operators, emulator.run(example, tensor_names))


def serialize_segment(model: TracedModel, segment: Segment) -> bytes:
    """Return the TOSA flatbuffer of `segment`.

    Raises:
        InputError: TOSA cannot express one of its layers.
    """
    builder = TosaBuilder()
    tensors: dict[str, PermutedTensor] = {}
    for index, port in enumerate(segment.inputs):
        tensor = builder.add_input(f"input{index}", port.of(model.values).shape)
        tensors[port.tensor] = (
            PermutedTensor(tensor, port.axes) if port.axes else PermutedTensor.wrap(tensor)
        )
    for name in segment.layers:
        layer = model.layers[name]
        if model.values[layer.output].size:  # TOSA has no empty tensors.
            tensors[layer.output] = _emit_layer(builder, model, layer, tensors)
    for index, port in enumerate(segment.outputs):
        output = tensors[port.tensor]
        order = port.axes or sorted(output.order)
        builder.add_output(f"output{index}", output.transpose_to(builder, order))
    return builder.serialize()


def _emit_layer(
    builder: TosaBuilder,
    model: TracedModel,
    layer: QuantizedLayer,
    tensors: dict[str, PermutedTensor],
) -> PermutedTensor:
    inputs: list[PermutedTensor | Array] = [
        layer.constants[name] if name in layer.constants else tensors[name]
        for name in layer.inputs
        if name in layer.constants or model.values[name].size
    ]
    operands, output_shape = collect_operands(layer, model.values), model.values[layer.output].shape
    context = TosaContext(builder, inputs, operands, output_shape)
    try:
        return model.operators[layer.name].emit_tosa(context)
    except InputError as error:
        raise InputError(f"{layer.op} '{layer.name}' has no TOSA form: {error}.") from error
