"""Rules that give Resize its canonical form: no `axes` attribute, and scales where possible."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu_passes.canonicalize.operands import expand_operand

_ROI, _SCALES, _SIZES = 1, 2, 3
"""Input indices of Resize."""


def expand_resize_axes(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace the `axes` attribute by operands that list every axis.

    onnxruntime's optimizer mishandles a quantized Resize that lists only some axes.
    """
    if edit.get_op_type(node) != "Resize" or "axes" not in node.attrs or _keeps_aspect_ratio(node):
        return False
    source, name = node.inputs[0], node.outputs[0].name
    if source.shape is None:
        return False
    rank = len(source.shape)
    axes = np.mod(node.attrs.pop("axes"), rank)
    if edit.has_input(node, _SIZES):
        input_shape = edit.add(graph, "Shape", [source], f"{name}/shape")
        expand_operand(graph, node, _SIZES, input_shape, axes)
    else:
        expand_operand(graph, node, _SCALES, np.ones(rank), axes)
    if node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        expand_operand(graph, node, _ROI, np.repeat([0.0, 1.0], rank), np.r_[axes, axes + rank])
    else:
        edit.set_input(node, _ROI, None)
    return True


def resolve_aspect_ratio_policy(_graph: gs.Graph, node: gs.Node) -> bool:
    """Replace `keep_aspect_ratio_policy` by its scale, where scales give the same output size."""
    if edit.get_op_type(node) != "Resize" or not _keeps_aspect_ratio(node):
        return False
    sizes, shape = edit.get_constant_input(node, _SIZES), edit.get_static_shape(node.inputs[0])
    input_sizes = (
        [shape[axis] for axis in node.attrs.get("axes", range(len(shape)))] if shape else []
    )
    if sizes is None or not input_sizes or not all(input_sizes):
        return False
    lengths = np.array(input_sizes, np.float32)
    ratios = sizes.astype(np.float32) / lengths
    scale = ratios.min() if node.attrs["keep_aspect_ratio_policy"] == "not_larger" else ratios.max()
    # The policy rounds the output size to the nearest integer, and scales round it down.
    if (lengths.astype(np.float64) * scale % 1 >= 0.5).any():
        return False
    del node.attrs["keep_aspect_ratio_policy"]
    node.inputs = node.inputs[:_SCALES]
    edit.set_input(node, _SCALES, np.full(len(sizes), scale))
    return True


def isolate_aspect_ratio_resize(graph: gs.Graph, node: gs.Node) -> bool:
    """Stop onnxruntime from moving a layout Transpose through a Resize that has to keep `axes`."""
    if edit.get_op_type(node) != "Resize" or "axes" not in node.attrs:
        return False
    source, name = node.inputs[0], node.outputs[0].name
    flattened = edit.add(graph, "Flatten", [source], f"{name}/flattened")
    shape = edit.add(graph, "Shape", [source], f"{name}/shape")
    node.inputs[0] = edit.add(graph, "Reshape", [flattened, shape], f"{name}/restored")
    return True


def convert_sizes_to_scales(_graph: gs.Graph, node: gs.Node) -> bool:
    """Replace `sizes`, which fix the batch size, by scales that are integers or powers of two."""
    if edit.get_op_type(node) != "Resize" or "axes" in node.attrs:
        return False
    if not edit.has_input(node, _SIZES):
        return False
    input_shape = edit.get_static_shape(node.inputs[0])
    output_shape = edit.get_static_shape(node.outputs[0])
    if not input_shape or not output_shape or not all(input_shape) or None in output_shape:
        return False
    scales = np.divide(np.array(output_shape), np.array(input_shape))
    is_integer, is_power_of_two = scales % 1 == 0, np.frexp(scales)[0] == 0.5
    if not (is_integer | is_power_of_two).all():
        return False
    node.attrs.pop("keep_aspect_ratio_policy", None)
    node.inputs = node.inputs[:_SCALES]
    edit.set_input(node, _SCALES, scales)
    return True


def _keeps_aspect_ratio(node: gs.Node) -> bool:
    policy = node.attrs.get("keep_aspect_ratio_policy", "stretch")
    return bool(policy != "stretch") and edit.has_input(node, _SIZES)
