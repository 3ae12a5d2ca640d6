"""Parses a QDQ graph into a `QuantizedGraph`, and reports every violation of the 8-bit rule.

The 8-bit rule: every accelerator tensor between operators is quantized, to 8 bits or to 16 where
the profile allows it, with one scale and one zero point. Between a DequantizeLinear and the next
QuantizeLinear there is one operator, with an optional Relu or Clip.

Activations that the file stores as uint8 are read as int8, the accelerator's type.
"""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu.graph.window import to_filters
from isp2npu.metadata import Code, Metadata
from isp2npu.support.typing import Array
from isp2npu_targets.ir import (
    ConstraintError,
    Conversion,
    QuantizedGraph,
    QuantizedLayer,
    QuantizedWeights,
    QuantParamsMap,
)
from isp2npu_targets.ir.layers import (
    find_fused_activation,
    get_clamp_range,
    get_data_inputs,
    get_operands,
)
from isp2npu_targets.qdq.signedness import flip_index_sign, to_signed

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"

_ACTIVATION_TYPES = (np.int8, np.uint8, np.int16)
_TABLE_SHAPES = ((1 << 8,), (1 << 16,))
_FLOAT_RECURRENCE_INPUT_COUNT = 4
"""The data, a, b0 and b1. The integer form has further fixed-point constants."""
_INVALID_WEIGHTS = "the weights and the int32 bias must be constants with a zero point of 0"


def read_qdq(graph: gs.Graph, metadata: Metadata) -> QuantizedGraph:
    """Return the layers, host nodes and conversions of the QDQ graph `graph`.

    A node that violates the 8-bit rule is left out, and described in the result's `violations`.
    """
    quantized_graph = QuantizedGraph(quant_params=dict(metadata.integer_io))
    host, quant_params = metadata.host, quantized_graph.quant_params
    fused_activations: set[str] = set()
    aliases = _find_aliases(graph)
    for node in graph.nodes:
        try:
            if node.name in host:
                quantized_graph.steps.append(node)
            elif node.op in (QUANTIZE, DEQUANTIZE):
                if conversion := _read_conversion(graph, node, host, quant_params, aliases):
                    quantized_graph.steps.append(conversion)
            elif node.name not in fused_activations and not _is_table_index(node):
                if activation := find_fused_activation(graph, node, host):
                    fused_activations.add(activation.name)
                _reject_index_inputs(node, host)
                layer = _read_layer(graph, node, activation, quant_params)
                layer.inputs = [aliases.get(name, name) for name in layer.inputs]
                layer.output = aliases.get(layer.output, layer.output)
                quantized_graph.steps.append(layer)
                quantized_graph.nodes[node.name] = node
        except ConstraintError as error:
            quantized_graph.violations.append(f"{node.op} '{node.name}': {error}")
    return quantized_graph


def _find_aliases(graph: gs.Graph) -> dict[str, str]:
    """Map the int8 and the uint8 form of a tensor to one name: the original's, or the output's.

    A DequantizeLinear followed by a QuantizeLinear converts between the two. If their parameters
    differ, `_read_conversion` reports the conflict for that one name.
    """
    aliases: dict[str, str] = {}
    for node in graph.nodes:
        producer = edit.get_producer(node.inputs[0]) if node.op == QUANTIZE else None
        if producer is not None and producer.op == DEQUANTIZE:
            source, output = producer.inputs[0], node.outputs[0]
            alias, tensor = (source, output) if edit.is_output(graph, output) else (output, source)
            aliases[alias.name] = aliases.get(tensor.name, tensor.name)
    return aliases


def _read_conversion(
    graph: gs.Graph,
    node: gs.Node,
    host: dict[str, str],
    quant_params: QuantParamsMap,
    aliases: dict[str, str],
) -> Conversion | None:
    """Record the parameters of a QuantizeLinear or DequantizeLinear node in `quant_params`.

    Returns:
        A conversion if the node's float side is on the host or is a graph input or output.
    """
    source, output, quantizes = node.inputs[0], node.outputs[0], node.op == QUANTIZE
    if isinstance(source, gs.Constant):
        return None
    params = _read_quant_params(node)
    source_name, output_name = (aliases.get(t.name, t.name) for t in (source, output))
    if quant_params.setdefault(output_name if quantizes else source_name, params) != params:
        raise ConstraintError("a tensor is read and written with different quantization parameters")
    if quantizes:
        is_boundary = not source.inputs or source.inputs[0].name in host
    else:
        is_boundary = edit.is_output(graph, output) or any(c.name in host for c in output.outputs)
    return Conversion(source_name, output_name, params, quantizes) if is_boundary else None


def _read_quant_params(node: gs.Node) -> Code:
    """Return the signed, per-tensor parameters of a QuantizeLinear or DequantizeLinear node."""
    scale, zero_point = edit.get_constant_input(node, 1), edit.get_constant_input(node, 2)
    if scale is None or zero_point is None or scale.size != 1 or not 0 < scale.item() < np.inf:
        raise ConstraintError("a tensor must have one constant, positive scale and one zero point")
    if zero_point.dtype not in _ACTIVATION_TYPES:
        raise ConstraintError(f"activations must be int8, uint8 or int16, not {zero_point.dtype}")
    zero_point = to_signed(zero_point)
    return Code(scale=scale.item(), zero_point=zero_point.item(), bits=8 * zero_point.itemsize)


def _is_table(node: gs.Node) -> bool:
    """Return whether `node` is the Gather of a lookup table, which is stored as Cast and Gather."""
    table = edit.get_constant_input(node, 0)
    return (
        node.op == "Gather"
        and table is not None
        and table.dtype in _ACTIVATION_TYPES
        and table.shape in _TABLE_SHAPES
        and edit.get_op_type(edit.get_producer(node.inputs[1])) == "Cast"
    )


def _is_table_index(node: gs.Node) -> bool:
    return node.op == "Cast" and all(map(_is_table, node.outputs[0].outputs))


def _is_unsigned(tensor: gs.Tensor) -> bool:
    """Return whether `tensor` is uint8. A file need not record intermediate types."""
    producer = edit.get_producer(tensor)
    if producer is None:
        return bool(tensor.dtype == np.uint8)
    constant = edit.get_constant_input(producer, 2 if producer.op == QUANTIZE else 0)
    return constant is not None and constant.dtype == np.uint8


def _reject_index_inputs(node: gs.Node, host: dict[str, str]) -> None:
    """Raise `ConstraintError` if the layer `node` reads the index output of another layer."""
    for tensor in node.inputs:
        if any(p.op in op_traits.INDEX_OUTPUT_OPS and p.name not in host for p in tensor.inputs):
            raise ConstraintError(f"only the host can read the index tensor '{tensor.name}'")


def _read_layer(
    graph: gs.Graph, node: gs.Node, activation: gs.Node | None, quant_params: QuantParamsMap
) -> QuantizedLayer:
    """Return the layer of `node`. Tables and recurrences operate on integers, with no QDQ nodes."""
    if _is_table(node):
        return _read_table(node)
    if node.op == op_traits.RECURRENCE and len(node.inputs) > _FLOAT_RECURRENCE_INPUT_COUNT:
        inputs, output = [node.inputs[0].name], node.outputs[0].name
        return QuantizedLayer(node.name, node.op, {}, inputs, output, get_operands(node))
    if edit.get_op_type(node) not in op_traits.ACCELERATOR_OPS:
        raise ConstraintError("it is neither an accelerator operator nor assigned to the host")
    return _read_qdq_operator(graph, node, activation, quant_params)


def _read_table(gather: gs.Node) -> QuantizedLayer:
    source = gather.inputs[1].inputs[0].inputs[0]
    table = to_signed(gather.inputs[0].values)
    if _is_unsigned(source):
        table = flip_index_sign(table)
    output = gather.outputs[0].name
    return QuantizedLayer(gather.name, op_traits.TABLE, {}, [source.name], output, table=table)


def _read_qdq_operator(
    graph: gs.Graph, node: gs.Node, activation: gs.Node | None, quant_params: QuantParamsMap
) -> QuantizedLayer:
    """Read the pattern DequantizeLinear, `node`, optional `activation`, QuantizeLinear.

    An operator with an index output has no QuantizeLinear.
    """
    output = (activation or node).outputs[0]
    if node.op not in op_traits.INDEX_OUTPUT_OPS:
        quantize = edit.get_only_consumer(graph, output)
        if quantize is None or quantize.op != QUANTIZE:
            raise ConstraintError("its output is not quantized")
        output = quantize.outputs[0]
    op = "Clip" if node.op in op_traits.CLAMP_OPS else node.op
    layer = QuantizedLayer(node.name, op, dict(node.attrs), [], output.name, get_operands(node))
    if activation or op == "Clip":
        layer.clamp = get_clamp_range(activation or node)
    for dequantize in map(_get_dequantize_node, get_data_inputs(node)):
        source = dequantize.inputs[0]
        layer.inputs.append(source.name)
        if isinstance(source, gs.Constant):
            layer.constants[source.name] = to_signed(source.values)
            quant_params[source.name] = _read_quant_params(dequantize)
    if node.op in op_traits.WEIGHTED_OPS:
        layer.weights = _read_weights(node, _read_quant_params(node.inputs[0].inputs[0]))
    return layer


def _get_dequantize_node(tensor: gs.Tensor) -> gs.Node:
    producer = edit.get_producer(tensor)
    if producer is None or producer.op != DEQUANTIZE:
        raise ConstraintError(f"its input '{tensor.name}' is not quantized")
    return producer


def _read_symmetric_constant(tensor: gs.Tensor) -> tuple[Array, Array]:
    """Return the quantized values and the scales of the weights or the bias `tensor`."""
    dequantize = _get_dequantize_node(tensor)
    values, scales, zero_points = (edit.get_constant_input(dequantize, i) for i in range(3))
    if values is None or scales is None or zero_points is None or zero_points.astype(int).any():
        raise ConstraintError(_INVALID_WEIGHTS)
    return values, scales


def _read_weights(node: gs.Node, input_params: Code) -> QuantizedWeights:
    constants = [_read_symmetric_constant(tensor) for tensor in node.inputs[1:]]
    if len(constants) != 2:
        raise ConstraintError(_INVALID_WEIGHTS)
    (values, scales), (bias, bias_scales) = constants
    if bias.dtype != np.int32:
        raise ConstraintError(_INVALID_WEIGHTS)
    if values.dtype.name not in ("int4", "int8"):
        raise ConstraintError(f"weights must be int8 or int4, not {values.dtype}")
    filters = to_filters(node.op, values.astype(np.int8), node.attrs.get("group", 1))
    scales = np.resize(scales, len(filters) if scales.size > 1 else 1)
    if not np.allclose(bias_scales, np.float32(input_params.scale) * scales, rtol=1e-6, atol=0):
        raise ConstraintError("the bias scale must be the input scale times the weight scale")
    bit_width = int(np.abs(filters.astype(np.int16)).max()).bit_length() + 1
    return QuantizedWeights(filters, scales, bit_width, bias)
