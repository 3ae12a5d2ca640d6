"""Writes quantized layers as standard ONNX nodes in QDQ form."""

from collections.abc import Sequence
from math import inf, isfinite

import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu.graph.window import from_filters
from isp2npu.support.typing import Array
from isp2npu_targets.ir import UNCLAMPED, QuantizedGraph, QuantizedLayer, QuantParamsMap
from isp2npu_targets.qdq.signedness import flip_index_sign, to_unsigned


def write_qdq(
    graph: gs.Graph,
    quantized_graph: QuantizedGraph,
    *,
    integer_io: bool = False,
    unsigned: bool = False,
) -> QuantParamsMap:
    """Replace the nodes of `graph` by `quantized_graph` in QDQ form.

    Args:
        graph: The float graph, which is modified in place.
        quantized_graph: The layers and host nodes, and the quantization parameters of each tensor
            on the accelerator. It needs no `Conversion` steps: the writer derives them. An
            operator with an index output is written like a host node: it reads the dequantized
            tensor, and no QuantizeLinear follows it.
        integer_io: Whether inputs and outputs that no host node uses become integer tensors.
        unsigned: Whether 8-bit activations are stored as uint8, which runtimes support best.
            Integer inputs and outputs, and a recurrence's input and output, stay int8; the operands
            of a MatMul are always uint8. A DequantizeLinear followed by a QuantizeLinear converts
            between the two types.

    Returns:
        The quantization parameters of each input and output that became an integer tensor.
    """
    steps = quantized_graph.steps
    writer = _QdqWriter(graph, quantized_graph.quant_params, unsigned)
    host_node_ids = {id(step) for step in steps if isinstance(step, gs.Node)}
    for node in graph.nodes:
        if id(node) not in host_node_ids:
            node.inputs.clear()
            node.outputs.clear()
    graph.nodes = []
    for step in steps:
        if isinstance(step, QuantizedLayer):
            writer.add_layer(step)
        elif isinstance(step, gs.Node):
            writer.add_host_node(step)
    return writer.convert_to_integer_io() if integer_io else {}


class _QdqWriter:
    """Appends QDQ nodes to a graph, and creates each form of a tensor once, on first use."""

    def __init__(self, graph: gs.Graph, quant_params: QuantParamsMap, unsigned: bool):
        self._graph, self._quant_params, self._unsigned = graph, quant_params, unsigned
        self._float_tensors = {
            t.name: t for t in (*graph.inputs, *(t for n in graph.nodes for t in n.outputs))
        }
        # Each tensor as its producer writes it. The other keys are (name, whether it is uint8).
        self._produced_tensors: dict[str, gs.Variable] = {}
        self._integer_tensors: dict[tuple[str, bool], gs.Variable] = {}
        self._dequantized_tensors: dict[tuple[str, bool], gs.Variable] = {}
        self._param_constants: dict[tuple[str, bool], list[gs.Constant]] = {}
        self._names = edit.UniqueNames([*self._float_tensors, *(node.name for node in graph.nodes)])

    def add_host_node(self, node: gs.Node) -> None:
        """Append `node`. A Shape reads the integer tensor, which saves a dequantization."""
        if node.op == "Shape" and node.inputs[0].name in self._produced_tensors:
            node.inputs[0] = self._produced_tensors[node.inputs[0].name]
        self._graph.nodes.append(node)

    def add_layer(self, layer: QuantizedLayer) -> None:
        """Append the nodes of `layer`, and a DequantizeLinear that produces its float output."""
        name = layer.output
        if layer.table is not None:
            self._add_table(layer, layer.table)
        elif layer.op == op_traits.RECURRENCE:
            inputs = [self._get_integer_tensor(layer.inputs[0], False), *layer.operands]
            self._add_integer_node(name, False, layer.op, inputs)
            self._graph.nodes[-1].name = layer.name
        else:
            self._add_quantize(name, self._unsigned, self._add_operator(layer))
        self._get_dequantized_tensor(name, self._unsigned, self._float_tensors.get(name))

    def convert_to_integer_io(self) -> QuantParamsMap:
        """Make each input and output that no host node uses a signed integer tensor."""
        graph, replacements = self._graph, {}
        edit.cleanup_graph(graph)
        for index, tensor in enumerate(graph.inputs):
            consumer_ops = [consumer.op for consumer in tensor.outputs]
            if consumer_ops == ["QuantizeLinear"] and not edit.is_output(graph, tensor):
                graph.inputs[index] = self._make_signed_input(tensor)
                replacements[tensor.name] = (graph.inputs[index], tensor)
        for index, tensor in enumerate(graph.outputs):
            if edit.get_op_type(edit.get_producer(tensor)) == "DequantizeLinear":
                graph.outputs[index] = self._get_integer_tensor(tensor.name, False)
                replacements[tensor.name] = (graph.outputs[index], tensor)
        for name, (integer, float_tensor) in replacements.items():
            # The emulator knows only this one of the tensor's two integer forms.
            original = self._produced_tensors[name]
            edit.move_readers(original, integer, [n for n in original.outputs if n.op == "Shape"])
            float_tensor.name, integer.name = self._names.make_unique_name(f"{name}/dq"), name
            integer.dtype, integer.shape = self._quant_params[name].dtype, float_tensor.shape
        return {name: self._quant_params[name] for name in replacements}

    def _add_table(self, layer: QuantizedLayer, table: Array) -> None:
        """Append a lookup table as a Cast of the integer input to an index, and a Gather."""
        if self._unsigned:
            table = to_unsigned(table)
        if self._is_stored_unsigned(layer.inputs[0]):
            table = flip_index_sign(table)
        quantized = self._get_integer_tensor(layer.inputs[0], self._unsigned)
        index = self._add_node(
            "Cast", [quantized], f"{layer.output}/index", to=onnx.TensorProto.INT32
        )
        self._add_integer_node(layer.output, self._unsigned, "Gather", [table, index])
        self._graph.nodes[-1].name = layer.name

    def _make_signed_input(self, tensor: gs.Variable) -> gs.Variable:
        """Return a signed integer tensor that can replace the float graph input `tensor`."""
        name = tensor.name
        if not self._is_stored_unsigned(name):
            self._produced_tensors[name].inputs[0].outputs.clear()
            return self._produced_tensors[name]
        signed = gs.Variable(name)
        inputs = [signed, *self._get_param_constants(name, False)]
        edit.add(self._graph, "DequantizeLinear", inputs, tensor)
        self._graph.nodes[-1].name = self._names.make_unique_name(f"{name}/dequantize")
        return signed

    def _add_operator(self, layer: QuantizedLayer) -> gs.Variable:
        """Append the float operator of `layer` and its fused activation; return their output."""
        # Without VNNI, onnxruntime's uint8 x int8 products saturate, and it may convert just one
        # int8 operand to uint8. Its uint8 x uint8 products are exact.
        unsigned = self._unsigned or layer.op == "MatMul"
        inputs = [self._get_float_input(layer, name, unsigned) for name in layer.inputs]
        value = inputs[0]
        if layer.op != "Clip":
            inputs += self._add_weights(layer)
            inputs += [
                self._float_tensors[operand] if isinstance(operand, str) else operand
                for operand in layer.operands
            ]
            value = self._add_node(layer.op, inputs, f"{layer.output}/sum", **layer.attrs)
            self._graph.nodes[-1].name = layer.name
        if layer.clamp == (0, inf):
            value = self._add_node("Relu", [value], f"{layer.output}/clamped")
        elif layer.clamp != UNCLAMPED or layer.op == "Clip":
            bounds = [np.float32(bound) if isfinite(bound) else None for bound in layer.clamp]
            value = self._add_node("Clip", [value, *bounds], f"{layer.output}/clamped")
        if layer.op == "Clip":
            self._graph.nodes[-1].name = layer.name
        return value

    def _add_weights(self, layer: QuantizedLayer) -> list[gs.Variable]:
        """Return the dequantized weights and bias of `layer`, or nothing if it has no weights."""
        if layer.weights is None:
            return []
        weights, scales = layer.weights, layer.weights.scales
        values = from_filters(layer.op, weights.filters, layer.groups)
        values = np.ascontiguousarray(values, ml_dtypes.int4 if weights.bits <= 4 else np.int8)
        axis = int(layer.op == "ConvTranspose")
        bias_scales = np.float32(self._quant_params[layer.inputs[0]].scale) * scales
        return [
            self._add_dequantized_constant(
                f"{layer.name}/weights", values, scales[: values.shape[axis]], axis
            ),
            self._add_dequantized_constant(f"{layer.name}/bias", weights.bias, bias_scales, 0),
        ]

    def _add_dequantized_constant(
        self, name: str, values: Array, scales: Array, axis: int
    ) -> gs.Variable:
        if scales.size == 1:
            return self._add_node(
                "DequantizeLinear", [values, scales[0], np.zeros((), values.dtype)], name
            )
        zero_points = np.zeros(scales.shape, values.dtype)
        return self._add_node("DequantizeLinear", [values, scales, zero_points], name, axis=axis)

    def _get_float_input(self, layer: QuantizedLayer, name: str, unsigned: bool) -> gs.Variable:
        if name not in layer.constants:
            return self._get_dequantized_tensor(name, unsigned)
        values = to_unsigned(layer.constants[name]) if unsigned else layer.constants[name]
        inputs = [values, *self._get_param_constants(name, unsigned)]
        return self._add_node("DequantizeLinear", inputs, f"{name}/dq")

    def _get_integer_tensor(self, name: str, unsigned: bool) -> gs.Variable:
        """Return the int8 or uint8 form of the tensor `name`, converting it if necessary."""
        if name not in self._produced_tensors:
            self._add_quantize(name, self._unsigned, self._float_tensors[name])
        key = self._get_key(name, unsigned)
        if key not in self._integer_tensors:
            self._add_quantize(name, unsigned, self._get_dequantized_tensor(name, not unsigned))
        return self._integer_tensors[key]

    def _add_quantize(self, name: str, unsigned: bool, source: gs.Variable) -> None:
        inputs = [source, *self._get_param_constants(name, unsigned)]
        self._add_integer_node(name, unsigned, "QuantizeLinear", inputs)

    def _add_integer_node(
        self, name: str, unsigned: bool, op: str, inputs: Sequence[object]
    ) -> None:
        output = self._integer_tensors[self._get_key(name, unsigned)] = self._add_node(
            op, inputs, f"{name}/q"
        )
        self._produced_tensors.setdefault(name, output)

    def _get_dequantized_tensor(
        self, name: str, unsigned: bool, output: gs.Variable | None = None
    ) -> gs.Variable:
        key = self._get_key(name, unsigned)
        if key not in self._dequantized_tensors:
            inputs = [
                self._get_integer_tensor(name, unsigned),
                *self._get_param_constants(name, unsigned),
            ]
            output = output or gs.Variable(self._names.make_unique_name(f"{name}/dq"))
            self._dequantized_tensors[key] = edit.add(
                self._graph, "DequantizeLinear", inputs, output
            )
            self._graph.nodes[-1].name = self._names.make_unique_name(f"{name}/dequantize")
        return self._dequantized_tensors[key]

    def _get_param_constants(self, name: str, unsigned: bool) -> list[gs.Constant]:
        """Return the scale and the zero point of the tensor `name` as constants."""
        key = self._get_key(name, unsigned)
        if key not in self._param_constants:
            params = self._quant_params[name]
            scale = np.array(params.scale, np.float32)
            zero_point = np.array(params.zero_point, params.dtype)
            self._param_constants[key] = [
                gs.Constant(self._names.make_unique_name(f"{name}/scale"), scale),
                gs.Constant(
                    self._names.make_unique_name(f"{name}/zero_point"),
                    to_unsigned(zero_point) if unsigned else zero_point,
                ),
            ]
        return self._param_constants[key]

    def _is_stored_unsigned(self, name: str) -> bool:
        return self._get_key(name, self._unsigned)[1]

    def _get_key(self, name: str, unsigned: bool) -> tuple[str, bool]:
        """Return the cache key of one form of a tensor. Only 8-bit tensors have a uint8 form."""
        return name, unsigned and self._quant_params[name].bits == 8

    def _add_node(
        self, op: str, inputs: Sequence[object], output: str, **attrs: object
    ) -> gs.Variable:
        return edit.add(self._graph, op, inputs, self._names.make_unique_name(output), **attrs)
