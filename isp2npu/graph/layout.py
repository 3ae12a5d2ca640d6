"""Inference of the channel axis of each tensor."""

from collections.abc import Sequence

import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits


def infer_channel_axes(nodes: Sequence[gs.Node]) -> dict[str, int]:
    """Return the channel axis of every variable tensor of `nodes`, by tensor name.

    Convolutions, Gemms and pools have their channels on axis 1. That axis is propagated in one
    forward and one backward traversal. A tensor that neither reaches is assumed to be NCHW if its
    rank is 4, and channels-last otherwise.
    """
    axes: dict[str, int] = {}
    for node in nodes:
        if edit.get_op_type(node) in op_traits.CHANNELS_FIRST_OPS:
            axes |= {node.inputs[0].name: 1, node.outputs[0].name: 1}
    for node in (*nodes, *reversed(nodes)):
        _propagate_channel_axis(node, axes)
    for node in nodes:
        for tensor in (*edit.get_variable_inputs(node), *node.outputs):
            rank = len(tensor.shape or ())
            axes.setdefault(tensor.name, 1 if rank == 4 else max(rank - 1, 0))
    return axes


def _propagate_channel_axis(node: gs.Node, axes: dict[str, int]) -> None:
    """Extend `axes` between the output of `node` and its inputs of the same rank."""
    output = node.outputs[0]
    rank = len(output.shape or ())
    permutation = list(range(rank))
    if node.op == "Transpose":
        permutation = node.attrs.get("perm", permutation[::-1])
    elif edit.get_op_type(node) not in op_traits.AXIS_PRESERVING_OPS:
        return
    for source in edit.get_variable_inputs(node):
        if not permutation or len(source.shape or ()) != rank:
            continue
        if source.name in axes:
            axes.setdefault(output.name, permutation.index(axes[source.name]))
        elif output.name in axes:
            axes[source.name] = permutation[axes[output.name]]
