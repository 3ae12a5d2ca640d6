"""Rules that make convolutions and pools two-dimensional, and give each convolution a bias."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits

_CONVOLUTION_OPS = frozenset({"Conv", "ConvTranspose"})
_SINGLE_ROW_ATTRIBUTES = {
    "kernel_shape": 1,
    "strides": 1,
    "dilations": 1,
    "output_shape": 1,
    "output_padding": 0,
}
"""The value of each per-axis attribute for a height axis of size 1."""


def add_zero_bias(_graph: gs.Graph, node: gs.Node) -> bool:
    """Add a bias of zeros to a convolution that has constant weights and no bias."""
    if edit.get_op_type(node) not in _CONVOLUTION_OPS or edit.has_input(node, 2):
        return False
    weights = edit.get_constant_input(node, 1)
    if weights is None:
        return False
    groups = node.attrs.get("group", 1)
    out_channels = len(weights) if node.op == "Conv" else weights.shape[1] * groups
    edit.set_input(node, 2, np.zeros(out_channels))
    return True


def convert_1d_to_2d(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a one-dimensional convolution or pool by a two-dimensional one with height 1."""
    op = edit.get_op_type(node)
    if op not in op_traits.POOL_OPS | _CONVOLUTION_OPS or len(node.outputs) > 1:
        return False
    weights = edit.get_constant_input(node, 1)
    if len(node.inputs[0].shape or ()) != 3 or (op in _CONVOLUTION_OPS and weights is None):
        return False
    attrs, output = dict(node.attrs), node.outputs[0]
    for key, height_value in _SINGLE_ROW_ATTRIBUTES.items():
        if key in attrs:
            attrs[key] = [height_value, attrs[key][-1]]
    if "pads" in attrs:
        attrs["pads"] = [0, attrs["pads"][0], 0, attrs["pads"][1]]
    row = edit.add(graph, "Unsqueeze", [node.inputs[0], [2]], f"{output.name}/row")
    inputs = [row] if weights is None else [row, weights[:, :, None], *node.inputs[2:]]
    output_2d = edit.add(graph, op, inputs, f"{output.name}/2d", **attrs)
    edit.add(graph, "Squeeze", [output_2d, [2]], output)
    return True
