"""Constant folding, including the static entries of partly dynamic shapes."""

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import data_movement, edit
from isp2npu.graph.convert import create_fragment
from isp2npu.support.typing import Array

_RANDOM_OP_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
_NON_TENSOR_OP_SUBSTRINGS = ("Sequence", "Optional")


def fold_constants(graph: gs.Graph) -> bool:
    """Replace every tensor that is independent of the input's values by a constant.

    Graph outputs keep their producers.

    Returns:
        Whether the graph changed.
    """
    is_changed = _fold_static_sizes(graph) | _fold_constant_nodes(graph)
    if is_changed:
        edit.cleanup_graph(graph)
    return is_changed


def _fold_static_sizes(graph: gs.Graph) -> bool:
    replacements = [
        (node.outputs[0], sizes)
        for node in graph.nodes
        if (sizes := _evaluate_static_sizes(node)) is not None
        and not edit.is_output(graph, node.outputs[0])
    ]
    _replace_by_constants(replacements)
    return bool(replacements)


def _fold_constant_nodes(graph: gs.Graph) -> bool:
    """Evaluate all nodes that depend only on constants, in one onnxruntime session."""
    nodes: list[gs.Node] = []
    outputs: dict[str, gs.Variable] = {}
    for node in graph.nodes:
        if _is_foldable(graph, node) and all(
            tensor.name in outputs for tensor in edit.get_variable_inputs(node)
        ):
            nodes.append(node)
            outputs |= {tensor.name: tensor for tensor in node.outputs if tensor.name}
    if nodes:
        values = create_fragment(graph, nodes, outputs)({})
        _replace_by_constants((tensor, values[name]) for name, tensor in outputs.items())
    return bool(nodes)


def _is_foldable(graph: gs.Graph, node: gs.Node) -> bool:
    return (
        bool(node.outputs)
        and not node.op.startswith(_RANDOM_OP_PREFIXES)
        and not any(substring in node.op for substring in _NON_TENSOR_OP_SUBSTRINGS)
        and not any(edit.is_output(graph, tensor) for tensor in node.outputs)
    )


def _replace_by_constants(replacements: Iterable[tuple[gs.Variable, Array]]) -> None:
    for tensor, value in replacements:
        for producer in list(tensor.inputs):
            producer.outputs = [output for output in producer.outputs if output is not tensor]
        tensor.to_constant(value)


def _evaluate_static_sizes(node: gs.Node) -> Array | None:
    """Return the output of a Shape, or of a Gather or Slice of one, if all its sizes are static."""
    is_selection = (
        edit.get_op_type(node) in ("Gather", "Slice") and len(edit.get_variable_inputs(node)) == 1
    )
    shape_node = edit.get_producer(node.inputs[0]) if is_selection else node
    if shape_node is None or edit.get_op_type(shape_node) != "Shape":
        return None
    shape = edit.get_static_shape(shape_node.inputs[0])
    if shape is None:
        return None
    shape = shape[shape_node.attrs.get("start", 0) : shape_node.attrs.get("end")]
    sizes = np.array([-1 if size is None else size for size in shape], np.int64)
    if is_selection:
        operands = [edit.get_constant_input(node, index) for index in range(1, len(node.inputs))]
        for step in data_movement.plan_data_movement(node.op, node.attrs, operands, sizes.shape):
            if isinstance(step, data_movement.Take):
                sizes = sizes[np.array(step.indices, np.int64)]
            elif isinstance(step, data_movement.Reshape):
                sizes = sizes.reshape(step.shape)
    return None if (sizes < 0).any() else sizes
