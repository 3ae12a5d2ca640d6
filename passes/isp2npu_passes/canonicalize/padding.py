"""Rules that fold explicit padding, and that avoid padding on which runtimes disagree."""

from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import data_movement, edit, op_traits
from isp2npu.graph.window import compute_window_axes, is_dense_2d_pool
from isp2npu_passes.canonicalize.operands import expand_operand


def expand_pad_axes(graph: gs.Graph, node: gs.Node) -> bool:
    """Remove the `axes` input of a Pad, which onnxruntime's transpose optimizer ignores."""
    axes = edit.get_constant_input(node, 3) if edit.get_op_type(node) == "Pad" else None
    if axes is None or node.inputs[0].shape is None:
        return False
    rank = len(node.inputs[0].shape)
    axes = axes % rank
    expand_operand(graph, node, 1, np.zeros(2 * rank, np.int64), np.r_[axes, axes + rank])
    node.inputs = node.inputs[: 3 if edit.has_input(node, 2) else 2]
    return True


def fold_pad_into_conv(_graph: gs.Graph, node: gs.Node) -> bool:
    """Fold a Pad that adds zeros on the spatial axes into the `pads` of the following Conv."""
    pad = edit.get_producer(node.inputs[0]) if edit.get_op_type(node) == "Conv" else None
    if pad is None or edit.get_op_type(pad) != "Pad" or len(edit.get_variable_inputs(pad)) != 1:
        return False
    pads, value, axes = (edit.get_constant_input(pad, index) for index in (1, 2, 3))
    auto_pad = node.attrs.get("auto_pad", "NOTSET")
    rank = len(node.inputs[1].shape or ())
    is_zero = pad.attrs.get("mode", "constant") == "constant" and (value is None or not value.any())
    if pads is None or not rank or not is_zero or auto_pad.startswith("SAME"):
        return False
    widths = np.array(data_movement.get_pad_widths(pads.tolist(), axes, rank))
    if widths[:2].any() or widths.min() < 0:
        return False
    conv_pads = node.attrs.get("pads", 0) if auto_pad == "NOTSET" else 0
    node.attrs.pop("auto_pad", None)
    node.attrs["pads"] = (widths[2:].T.reshape(-1) + conv_pads).tolist()
    node.inputs[0] = pad.inputs[0]
    return True


def separate_average_pool_padding(graph: gs.Graph, node: gs.Node) -> bool:
    """Avoid an AveragePool that has both `ceil_mode` and `count_include_pad`.

    ONNX excludes from the divisor the part of the last window that extends past the padding.
    onnxruntime's quantized kernel includes it. With a separate Pad, neither counts any padding.
    """
    if edit.get_op_type(node) != "AveragePool" or not is_dense_2d_pool(node):
        return False
    attrs, source, output = node.attrs, node.inputs[0], node.outputs[0]
    if not (attrs.get("ceil_mode") and attrs.get("count_include_pad")):
        return False
    auto_pad = attrs.get("auto_pad", "NOTSET")
    sizes = [size for size in (edit.get_static_shape(source) or [])[2:] if size is not None]
    if auto_pad.startswith("SAME") or (
        len(sizes) == 2
        and all(
            axis.pad_after <= axis.declared_pad_after
            for axis in compute_window_axes(node.op, attrs, sizes)
        )
    ):
        del attrs["ceil_mode"]
        return True
    del attrs["count_include_pad"]
    pads = attrs.pop("pads", [0] * 4)
    if auto_pad == "VALID" or not any(pads):
        return True
    widths = [0, 0, *pads[:2], 0, 0, *pads[2:]]
    padded = edit.add(graph, "Pad", [source, widths], f"{output.name}/padded")
    strides = np.array(attrs.get("strides", [1, 1]))
    if (pads[2:] + strides <= attrs["kernel_shape"]).all():
        node.inputs[0] = padded
        return True
    # ONNX omits a window that starts in the trailing padding, which is now part of the input.
    add_node = partial(_add_node, graph, output.name)
    extent = add_node("Add", add_node("Shape", source, start=2), pads[:2] + strides - 1)
    pooled = add_node(node.op, padded, **attrs)
    edit.add(graph, "Slice", [pooled, [0, 0], add_node("Div", extent, strides), [2, 3]], output)
    return True


def crop_same_padding(graph: gs.Graph, node: gs.Node) -> bool:
    """Crop the input of a SAME-padded window whose stride exceeds its span by 2 or more.

    The padding that SAME requires can then be negative. ONNX clamps it to 0, but onnxruntime, which
    defines the float reference, crops both ends. After an explicit crop the two agree.
    """
    attrs, op, auto_pad = node.attrs, edit.get_op_type(node), node.attrs.get("auto_pad", "NOTSET")
    if op not in op_traits.POOL_OPS | {"Conv"} or not auto_pad.startswith("SAME"):
        return False
    kernel = attrs.get("kernel_shape") or (edit.get_static_shape(node.inputs[1]) or [None] * 3)[2:]
    if None in kernel:
        return False
    spans = (np.array(kernel) - 1) * attrs.get("dilations", 1) + 1
    strides = np.broadcast_to(attrs.get("strides", 1), spans.shape)
    if (strides - spans).max() < 2:
        return False
    source, add_node = node.inputs[0], partial(_add_node, graph, node.outputs[0].name)
    sizes = add_node("Shape", source, start=2)
    last_offset = add_node("Mod", add_node("Sub", sizes, 1), strides)
    excess = add_node("Max", add_node("Sub", last_offset, spans - 1), 0)
    rounding_offset = (op == "Conv") + (auto_pad == "SAME_LOWER")
    starts = add_node("Div", add_node("Max", add_node("Sub", excess, rounding_offset), 0), 2)
    ends = add_node("Add", add_node("Sub", sizes, excess), starts)
    node.inputs[0] = add_node("Slice", source, starts, ends, np.arange(len(kernel)) + 2)
    return True


def _add_node(graph: gs.Graph, prefix: str, op: str, *inputs: Any, **attrs: Any) -> gs.Variable:
    return edit.add(graph, op, inputs, f"{prefix}/{op}", **attrs)
