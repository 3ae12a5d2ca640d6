"""Loading of a user's model into the graph that passes edit."""

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, shapes
from isp2npu.graph.contrib import expand_contrib_operator
from isp2npu.graph.convert import to_graph
from isp2npu.graph.upgrade import upgrade_model
from isp2npu.support.errors import InputError, get_first_line
from isp2npu.support.typing import Feed


def load_graph(source: onnx.ModelProto, example: Feed | None = None) -> gs.Graph:
    """Return `source` as a graph of standard operators, with inferred types and shapes.

    Args:
        source: The model, which is not modified. See `upgrade_model` for its normalization.
        example: An input sample, for the tensors whose rank static inference cannot determine.

    Raises:
        InputError: If the model is invalid, or cannot be converted to a usable opset.
    """
    try:
        graph = to_graph(upgrade_model(source))
        _inline_constant_nodes(graph)
        edit.apply(graph, _RULES)
        shapes.infer_shapes(graph, example)
        # FusedMatMul is expanded only once the ranks of its inputs are known.
        while edit.apply(graph, _RULES):
            shapes.infer_shapes(graph, example)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"The model is not valid ONNX: {get_first_line(error)}") from error
    return graph


def _inline_constant_nodes(graph: gs.Graph) -> None:
    for node in graph.nodes:
        value = node.attrs.get("value")
        if edit.get_op_type(node) == "Constant" and isinstance(value, gs.Constant):
            node.outputs[0].to_constant(value.values)
            node.outputs.clear()


def _normalize_backward_slice(_graph: gs.Graph, node: gs.Node) -> bool:
    """Rewrite the `ends` of a Slice with a negative step, where onnxruntime deviates from ONNX.

    onnxruntime interprets the largest integer as unbounded in either direction.
    """
    ends, steps = edit.get_constant_input(node, 2), edit.get_constant_input(node, 4)
    if edit.get_op_type(node) != "Slice" or ends is None or steps is None:
        return False
    is_unbounded = (steps < 0) & np.isin(ends, [np.iinfo(np.int32).max, np.iinfo(np.int64).max])
    if is_unbounded.any():
        edit.set_input(node, 2, np.where(is_unbounded, np.iinfo(ends.dtype).min, ends))
    return bool(is_unbounded.any())


_RULES = (expand_contrib_operator, _normalize_backward_slice)
