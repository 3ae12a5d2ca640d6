"""Splitting of a convolution whose output is consumed in channel slices, one scale for each."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu.support.typing import Array
from isp2npu_passes.partition.post_processing import find_tail_nodes


def split_heads(graph: gs.Graph, excluded: set[str]) -> bool:
    """Move channel slices upstream, through Resize, pools and tables, into a convolution.

    Heatmap logits and offsets in pixels then come from separate convolutions, with the same number
    of MACs in total. Upstream of a learned layer, only the slices of a table are moved: elsewhere,
    equalization already gives each channel its own range.

    Args:
        graph: The float graph, with inferred shapes.
        excluded: Names of nodes that must stay as they are.

    Returns:
        Whether the graph changed.
    """
    tail = {node.name for node in find_tail_nodes(graph)}

    def split_convolution(graph: gs.Graph, convolution: gs.Node) -> bool:
        if (
            edit.get_op_type(convolution) != "Conv"
            or convolution.attrs.get("group", 1) != 1
            or len(edit.get_variable_inputs(convolution)) != 1
            or edit.get_constant_input(convolution, 1) is None
        ):
            return False
        chain = [convolution]
        consumer = edit.get_only_consumer(graph, convolution.outputs[0])
        while consumer is not None and _is_channelwise(consumer):
            chain.append(consumer)
            consumer = edit.get_only_consumer(graph, consumer.outputs[0])
        tensor, channel_count = chain[-1].outputs[0], len(convolution.inputs[1].values)
        selectors = list(tensor.outputs)
        selections = [_get_selected_channels(node, channel_count) for node in selectors]
        if (
            edit.is_output(graph, tensor)
            or not excluded.isdisjoint(node.name for node in (*chain, *selectors))
            or not (
                chain[-1].op == op_traits.TABLE or tail.issuperset(node.name for node in selectors)
            )
            or not selections
            or not all(selection.size for selection in selections)
            or np.bincount(np.concatenate(selections, axis=None)).max() > 1
        ):
            return False
        for selector, selection in zip(selectors, selections, strict=True):
            _copy_chain(graph, chain, selection, selector.outputs[0])
        return True

    return edit.apply(graph, [split_convolution])


def _is_channelwise(node: gs.Node) -> bool:
    """Return whether `node` applies the same operation to each channel, for any channel count."""
    if edit.get_op_type(node) == "Resize":
        if (
            "axes" in node.attrs
            or len(edit.get_variable_inputs(node)) > 1
            or not node.inputs[0].shape
        ):
            return False
        shapes = [edit.get_static_shape(tensor) for tensor in (node.inputs[0], node.outputs[0])]
        return len({shape[1] if shape else None for shape in shapes}) == 1
    return (
        edit.get_op_type(node) in {op_traits.TABLE, *op_traits.POOL_OPS} and len(node.outputs) == 1
    )


def _get_selected_channels(node: gs.Node, channel_count: int) -> Array:
    """Return the channel indices that a Slice or Gather selects; empty for any other node."""
    channels, rank = np.arange(channel_count), len(node.inputs[0].shape or ())
    constants = [edit.get_constant_input(node, index) for index in range(1, 5)]
    if len(edit.get_variable_inputs(node)) == 1 and rank:
        starts, ends, axes, steps = constants
        if edit.get_op_type(node) == "Gather" and node.attrs.get("axis", 0) % rank == 1:
            return (
                np.asarray(channels[starts])
                if starts is not None and starts.ndim < 2
                else channels[:0]
            )
        if edit.get_op_type(node) == "Slice" and axes is not None and (axes % rank).tolist() == [1]:
            assert starts is not None and ends is not None
            if steps is None or steps[0] > 0:
                return channels[starts[0] : ends[0] : 1 if steps is None else steps[0]]
    return channels[:0]


def _copy_chain(
    graph: gs.Graph, chain: list[gs.Node], channels: Array, output: gs.Variable
) -> None:
    """Produce `output` with a copy of `chain` that computes only `channels`."""
    tensor, indices = chain[0].inputs[0], channels.reshape(-1)
    for node in chain:
        operands: list[gs.Tensor | Array] = list(node.inputs[1:])
        if node.op == "Conv":
            operands = [constant.values[indices] for constant in node.inputs[1:]]
        elif node.op == "Resize" and (sizes := edit.get_constant_input(node, 3)) is not None:
            operands[2] = np.array([sizes[0], len(indices), *sizes[2:]])
        is_last = node is chain[-1] and channels.ndim
        name = f"{node.outputs[0].name}/channel{indices[0]}"
        tensor = edit.add(
            graph, node.op, [tensor, *operands], output if is_last else name, **node.attrs
        )
    if not channels.ndim:
        edit.add(graph, "Squeeze", [tensor, [1]], output)
