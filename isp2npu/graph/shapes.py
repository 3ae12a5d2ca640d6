"""Graph validation, and inference of tensor types and shapes."""

from collections.abc import Mapping
from math import prod

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.graph.convert import collect_constants, create_fragment, make_value_info, to_model
from isp2npu.graph.source import check_tensor_size
from isp2npu.support.errors import get_first_line
from isp2npu.support.typing import Feed, Shape

_MAX_SHAPE_TENSOR_SIZE = 64
"""Element count up to which a tensor is evaluated as shape arithmetic. It bounds the cost."""


def infer_shapes(graph: gs.Graph, example: Feed | None = None) -> None:
    """Clean up and validate `graph`, and set the type and shape of every tensor.

    Args:
        graph: The graph to update in place.
        example: An input sample. Where static inference fails, as it does downstream of a custom
            operator, running the graph on this sample supplies the type and the rank.

    Raises:
        ValueError: If the graph is invalid.
        LimitError: If a tensor has more than `source.MAX_TENSOR_VALUES` elements.
    """
    edit.cleanup_graph(graph)
    _check_connections(graph)
    _run_static_inference(graph)
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs):
        check_tensor_size(tensor.name, edit.get_static_shape(tensor) or ())
    untyped_tensors = [
        tensor
        for node in graph.nodes
        for tensor in node.outputs
        if tensor.outputs and (tensor.dtype is None or tensor.shape is None)
    ]
    if untyped_tensors and example is not None:
        nodes = edit.find_ancestors(graph.nodes, untyped_tensors)
        values = create_fragment(graph, nodes, [tensor.name for tensor in untyped_tensors])(example)
        for tensor in untyped_tensors:
            value = values[tensor.name]
            if isinstance(value, np.ndarray):
                tensor.dtype, tensor.shape = value.dtype, [None] * value.ndim
        _run_static_inference(graph)


def infer_concrete_shapes(graph: gs.Graph, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """Return the shape of each tensor for the input shapes `inputs`, by tensor name.

    Tensors with data-dependent shapes are omitted. `graph` is not modified.
    """
    model = to_model(graph, include_weights=False)
    for value in model.graph.input:
        for dim, size in zip(
            value.type.tensor_type.shape.dim, inputs.get(value.name, ()), strict=False
        ):
            dim.dim_value = size
    shapes = {constant.name: tuple(constant.shape) for constant in collect_constants(graph.nodes)}
    shapes |= inputs
    values: Feed = {}
    probed_nodes: set[str] = set()
    while True:
        for name, tensor in _infer_tensor_types(model, strict=False).items():
            dims = tensor.shape.dim
            if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in dims):
                shapes[name] = tuple(dim.dim_value for dim in dims)
        if all(node.outputs[0].name in shapes for node in graph.nodes if node.outputs):
            return shapes
        # Inference propagates sizes through only a few operators, unless they are constants.
        new_values = _evaluate_shape_arithmetic(graph, shapes, values)
        probed_types = _probe_custom_operators(graph, shapes, probed_nodes)
        if not new_values and not probed_types:
            return shapes
        values |= new_values
        model.graph.value_info.extend(probed_types)
        for proto in model.graph.node:
            if proto.output and proto.output[0] in new_values:
                constant = onnx.numpy_helper.from_array(new_values[proto.output[0]])
                proto.CopyFrom(onnx.helper.make_node("Constant", [], proto.output, value=constant))


def _evaluate_shape_arithmetic(graph: gs.Graph, shapes: Mapping[str, Shape], values: Feed) -> Feed:
    """Return the small tensors, not yet in `values`, that depend only on shapes and constants."""
    sizes: Feed = {}
    nodes: dict[str, gs.Node] = {}
    for node in graph.nodes:
        if len(node.outputs) != 1 or (name := node.outputs[0].name) in values:
            continue
        if edit.get_op_type(node) == "Shape" and node.inputs[0].name in shapes:
            shape = shapes[node.inputs[0].name][node.attrs.get("start") : node.attrs.get("end")]
            sizes[name] = np.array(shape, np.int64)
        elif (
            name in shapes
            and prod(shapes[name]) <= _MAX_SHAPE_TENSOR_SIZE
            and all(
                tensor.name in values or tensor.name in sizes or tensor.name in nodes
                for tensor in edit.get_variable_inputs(node)
            )
        ):
            nodes[name] = node
    if not nodes:
        return sizes
    return sizes | create_fragment(graph, list(nodes.values()), nodes)(values | sizes)


def _probe_custom_operators(
    graph: gs.Graph, shapes: Mapping[str, Shape], probed_nodes: set[str]
) -> list[onnx.ValueInfoProto]:
    """Return the output types of nodes outside ONNX's domain, by running each once on zeros."""
    types = []
    for node in (node for node in graph.nodes if node.domain and node.name not in probed_nodes):
        inputs = edit.get_variable_inputs(node)
        outputs = [tensor.name for tensor in node.outputs if tensor.outputs]
        if outputs and all(tensor.name in shapes and edit.is_float(tensor) for tensor in inputs):
            probed_nodes.add(node.name)
            feed = {tensor.name: np.zeros(shapes[tensor.name], np.float32) for tensor in inputs}
            types += [
                make_value_info(gs.Variable(name, value.dtype, value.shape))
                for name, value in create_fragment(graph, [node], outputs)(feed).items()
                if isinstance(value, np.ndarray)
            ]
    return types


def _check_connections(graph: gs.Graph) -> None:
    """Check that every tensor is defined exactly once, and before its first use."""
    defined_ids = {id(tensor) for tensor in graph.inputs}
    for node in graph.nodes:
        for tensor in edit.get_variable_inputs(node):
            if id(tensor) not in defined_ids:
                raise ValueError(
                    f"node '{node.name}' reads '{tensor.name}', which nothing produces"
                )
        for tensor in node.outputs:
            if id(tensor) in defined_ids and not tensor.is_empty():
                raise ValueError(f"'{tensor.name}' is produced twice")
            defined_ids.add(id(tensor))
    for tensor in graph.outputs:
        if isinstance(tensor, gs.Variable) and id(tensor) not in defined_ids:
            raise ValueError(f"nothing produces the output '{tensor.name}'")


def _run_static_inference(graph: gs.Graph) -> None:
    """Validate the nodes with onnx's checker, and store the types and shapes that onnx infers."""
    model = to_model(graph, include_weights=False)
    context = onnx.checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {entry.domain: entry.version for entry in model.opset_import}
    output_names = {tensor.name for tensor in graph.outputs}
    for node in graph.nodes:
        for tensor in node.outputs:
            if (
                tensor.shape is not None
                and tensor.name not in output_names
                and _has_data_dependent_rank(node)
            ):
                rank_hint = gs.Variable(tensor.name, tensor.dtype, [None] * len(tensor.shape))
                model.graph.value_info.append(make_value_info(rank_hint))
    try:
        for proto in model.graph.node:
            if not any(entry.HasField("g") for entry in proto.attribute):
                onnx.checker.check_node(proto, context)
        types = _infer_tensor_types(model, strict=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ValueError(get_first_line(error)) from error
    for tensor in (tensor for node in graph.nodes for tensor in node.outputs):
        tensor_type = types.get(tensor.name, onnx.TypeProto.Tensor())
        if tensor_type.elem_type:
            tensor.dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        if tensor_type.HasField("shape"):
            tensor.shape = [
                dim.dim_value if dim.HasField("dim_value") else None
                for dim in tensor_type.shape.dim
            ]


def _infer_tensor_types(model: onnx.ModelProto, strict: bool) -> dict[str, onnx.TypeProto.Tensor]:
    # Declared output shapes are often wrong, and onnxruntime only warns about that.
    for value in model.graph.output:
        value.type.tensor_type.ClearField("shape")
    graph = onnx.shape_inference.infer_shapes(model, strict, strict, data_prop=True).graph
    return {value.name: value.type.tensor_type for value in (*graph.value_info, *graph.output)}


def _has_data_dependent_rank(node: gs.Node) -> bool:
    """Return whether static inference may be unable to determine the rank of the output."""
    has_computed_operand = (
        node.op in ("Reshape", "Expand", "Squeeze") and len(edit.get_variable_inputs(node)) > 1
    )
    return bool(node.domain) or node.op in ("If", "Loop", "Scan") or has_computed_operand
