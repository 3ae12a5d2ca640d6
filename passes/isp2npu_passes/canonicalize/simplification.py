"""Rules that remove no-op nodes, and that simplify Sum, Mean, Split and Reshape."""

from itertools import accumulate

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, resize


def remove_identity(graph: gs.Graph, node: gs.Node) -> bool:
    """Remove a node whose output equals its first input, such as a Dropout in inference mode."""
    return _is_identity(graph, node) and edit.bypass(graph, node.outputs[0], node.inputs[0])


def _is_identity(graph: gs.Graph, node: gs.Node) -> bool:
    match edit.get_op_type(node):
        case "Identity":
            return True
        case "Cast":
            return onnx.helper.tensor_dtype_to_np_dtype(node.attrs["to"]) == node.inputs[0].dtype
        case "Dropout":
            is_mask_used = any(
                mask.outputs or edit.is_output(graph, mask) for mask in node.outputs[1:]
            )
            is_inference = not edit.has_input(node, 2) or edit.get_constant_input(node, 2) == 0
            return not is_mask_used and bool(is_inference)
        case "Resize":
            scales = edit.get_constant_input(node, 2)
            has_unit_scales = scales is not None and set(scales.tolist()) == {1}
            return has_unit_scales and resize.has_axis_sampling(node.attrs)
        case "Concat" | "Sum" | "Mean" | "Max" | "Min":
            return len(node.inputs) == 1
    return False


def expand_variadic_sum(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a Sum or Mean by a chain of binary Adds, followed by a Mul for a Mean."""
    if edit.get_op_type(node) not in ("Sum", "Mean") or len(node.inputs) < 2:
        return False
    output, (total, *middle_terms, last_term) = node.outputs[0], node.inputs
    for term in middle_terms:
        total = edit.add(graph, "Add", [total, term], f"{output.name}/part")
    if node.op == "Sum":
        edit.add(graph, "Add", [total, last_term], output)
    else:
        total = edit.add(graph, "Add", [total, last_term], f"{output.name}/sum")
        edit.add(graph, "Mul", [total, 1 / len(node.inputs)], output)
    return True


def expand_split(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a Split with static sizes by one Slice for each output."""
    if edit.get_op_type(node) != "Split":
        return False
    source, outputs, axis = node.inputs[0], list(node.outputs), node.attrs.get("axis", 0)
    sizes, shape = edit.get_constant_input(node, 1), edit.get_static_shape(source)
    if sizes is None:
        length = shape[axis] if shape else None
        if edit.has_input(node, 1) or length is None:
            return False
        sizes = np.full(len(outputs), -(-length // len(outputs)))
    offsets = [0, *accumulate(sizes.tolist())]
    for output, start, end in zip(outputs, offsets, offsets[1:], strict=False):
        edit.add(graph, "Slice", [source, [start], [end], [axis]], output)
    return True


def make_reshape_batch_dynamic(_graph: gs.Graph, node: gs.Node) -> bool:
    """Give a Reshape a constant shape, with -1 first if possible, so samples can be batched."""
    if edit.get_op_type(node) != "Reshape":
        return False
    shape, old_operand = edit.get_static_shape(node.outputs[0]), edit.get_constant_input(node, 1)
    if not shape or 0 in shape or shape.count(None) > 1:
        return False
    if None not in shape:
        shape[0] = None
    new_operand = [-1 if size is None else size for size in shape]
    if old_operand is not None and (old_operand.tolist() == new_operand or new_operand[0] != -1):
        return False
    edit.set_input(node, 1, new_operand)
    return True
