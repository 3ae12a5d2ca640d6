"""Conversion between ONNX protos and the graphsurgeon graphs that passes edit.

It differs from graphsurgeon's import and export in two ways:

* The subgraphs of If, Loop and Scan stay protos. The tensors that they capture from the enclosing
  scope become extra inputs of the node, so no pass needs to traverse a subgraph.
* The compiler's internal operators are exported as standard ones: a Table as the nodes of its
  function, and a Recurrence as a Scan.
"""

from collections.abc import Iterable

import onnx
import onnx_graphsurgeon as gs
from onnx import helper, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from isp2npu.graph.op_traits import RECURRENCE, TABLE
from isp2npu.graph.protos import rename_tensors
from isp2npu.graph.recurrence import collapse_scans, make_scan_node
from isp2npu.graph.session import Fragment
from isp2npu.graph.source import iterate_graphs

CAPTURED = "captured"
"""The node attribute that lists the names by which its subgraphs refer to its last inputs."""

_MAX_OPERAND_SIZE = 64
"""Element count up to which shape inference may need the values of a constant."""


def to_graph(model: onnx.ModelProto) -> gs.Graph:
    """Import `model` into graphsurgeon. `model` is modified, and must not be used afterwards."""
    collapse_scans(model.graph)
    subgraph_attrs = {
        index: _detach_subgraphs(node, index)
        for index, node in enumerate(model.graph.node)
        if any(attribute.type == onnx.AttributeProto.GRAPH for attribute in node.attribute)
    }
    with gs.logger.G_LOGGER.suppress():
        graph = gs.import_onnx(model)
    for index, attrs in subgraph_attrs.items():
        graph.nodes[index].attrs.update(attrs)
    return graph


def to_model(graph: gs.Graph, include_weights: bool = True) -> onnx.ModelProto:
    """Export `graph` as a model of standard operators.

    Args:
        graph: A graph whose nodes are in topological order.
        include_weights: If False, large constants become inputs. That is enough for shape
            inference, and avoids copying the weights.
    """
    inputs = [make_value_info(tensor) for tensor in graph.inputs]
    outputs = [make_value_info(tensor) for tensor in graph.outputs]
    model = helper.make_model(
        helper.make_graph([], graph.name or "model", inputs, outputs),
        opset_imports=get_opsets(graph),
        ir_version=graph.ir_version or 10,
    )
    model.producer_name = "isp2npu"
    model.graph.node.extend(proto for node in graph.nodes for proto in to_node_protos(node))
    for constant in collect_constants(graph.nodes, graph.outputs):
        values = constant.values
        if include_weights or values.size <= _MAX_OPERAND_SIZE or values.dtype == "int64":
            model.graph.initializer.append(to_tensor_proto(constant))
        else:
            model.graph.input.append(make_value_info(constant))
    return model


def create_fragment(graph: gs.Graph, nodes: list[gs.Node], outputs: Iterable[str]) -> Fragment:
    """Return a callable that runs `nodes` of `graph` in onnxruntime and returns `outputs`."""
    return Fragment(
        [proto for node in nodes for proto in to_node_protos(node)],
        map(to_tensor_proto, collect_constants(nodes)),
        outputs,
        get_opsets(graph),
    )


def get_opsets(graph: gs.Graph) -> list[onnx.OperatorSetIdProto]:
    """Return the opset imports of `graph`, with ONNX's default domain first."""
    custom_opsets = [entry for entry in graph.import_domains or () if entry.domain]
    return [helper.make_opsetid("", graph.opset), *custom_opsets]


def collect_constants(
    nodes: Iterable[gs.Node], extra_tensors: Iterable[gs.Tensor] = ()
) -> list[gs.Constant]:
    """Return the constants among the inputs of `nodes` and `extra_tensors`, one for each name."""
    tensors = (*(tensor for node in nodes for tensor in node.inputs), *extra_tensors)
    constants = {tensor.name: tensor for tensor in tensors if isinstance(tensor, gs.Constant)}
    return list(constants.values())


def to_tensor_proto(constant: gs.Constant) -> onnx.TensorProto:
    """Export `constant`. Unlike graphsurgeon's exporter, this packs 4-bit values."""
    return numpy_helper.from_array(constant.values, constant.name)


def make_value_info(tensor: gs.Tensor) -> onnx.ValueInfoProto:
    """Return the declaration of `tensor`. Its type and shape may be unknown."""
    value_info = OnnxExporter.export_value_info_proto(tensor, do_type_check=False)
    for dim in value_info.type.tensor_type.shape.dim:
        if dim.HasField("dim_param") and not dim.dim_param:
            dim.Clear()
    return value_info


def to_node_protos(node: gs.Node) -> list[onnx.NodeProto]:
    """Export `node`. The result has several nodes only for a Table or a Recurrence."""
    if node.op == TABLE:
        return _export_table(node)
    inputs = [tensor.name for tensor in node.inputs]
    if node.op == RECURRENCE:
        return make_scan_node(node.name, inputs[0], inputs[1:], node.outputs[0].name)
    attrs = dict(node.attrs)
    captured_names = attrs.pop(CAPTURED, [])
    explicit_count = len(inputs) - len(captured_names)
    outputs = [tensor.name for tensor in node.outputs]
    proto = helper.make_node(
        node.op, inputs[:explicit_count], outputs, node.name, domain=node.domain or None
    )
    proto.attribute.extend(OnnxExporter.export_attributes(attrs))
    if captured_names:
        _rename_in_subgraphs(proto, dict(zip(captured_names, inputs[explicit_count:], strict=True)))
    return [proto]


def find_captured_names(node: onnx.NodeProto) -> list[str]:
    """Return the tensors of the enclosing scope that the subgraphs of `node` use."""
    subgraphs = list(iterate_graphs(helper.make_graph([node], "", [], [])))[1:]
    nested_nodes = [nested for subgraph in subgraphs for nested in subgraph.node]
    local_names = {name for nested in nested_nodes for name in nested.output}
    local_names |= {value.name for subgraph in subgraphs for value in subgraph.input}
    local_names |= {tensor.name for subgraph in subgraphs for tensor in subgraph.initializer}
    used_names = [name for nested in nested_nodes for name in nested.input]
    used_names += [value.name for subgraph in subgraphs for value in subgraph.output]
    return [name for name in dict.fromkeys(used_names) if name and name not in local_names]


def _detach_subgraphs(node: onnx.NodeProto, node_index: int) -> dict[str, object]:
    """Remove and return the subgraph attributes of `node`, and append its captures as inputs."""
    captured_names = find_captured_names(node)
    placeholders = {name: f"{name}@{node_index}" for name in captured_names}
    _rename_in_subgraphs(node, placeholders)
    node.input.extend(captured_names)
    attrs: dict[str, object] = {CAPTURED: list(placeholders.values())}
    for attribute in list(node.attribute):
        if attribute.type == onnx.AttributeProto.GRAPH:
            attrs[attribute.name] = onnx.GraphProto.FromString(attribute.g.SerializeToString())
            node.attribute.remove(attribute)
    return attrs


def _rename_in_subgraphs(node: onnx.NodeProto, new_names: dict[str, str]) -> None:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            rename_tensors(attribute.g, new_names)
            for value in attribute.g.output:
                value.name = new_names.get(value.name, value.name)


def _export_table(table: gs.Node) -> list[onnx.NodeProto]:
    source, output = gs.Variable(table.inputs[0].name), gs.Variable(table.outputs[0].name)
    nodes = table.attrs["curve"].expand_to_nodes(table.name, source, output)
    constant_protos = [
        helper.make_node("Constant", [], [constant.name], value=to_tensor_proto(constant))
        for constant in collect_constants(nodes)
    ]
    return constant_protos + [proto for node in nodes for proto in to_node_protos(node)]
