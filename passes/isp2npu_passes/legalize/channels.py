"""Rewrites of per-channel operations into the forms that quantize best to 8 bits."""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import data_movement, edit, op_traits
from isp2npu.graph.elementwise_function import ElementwiseFunction
from isp2npu_passes.canonicalize.affine import match_affine

_MAX_GAMMA_TABLES = 8
"""Enough for colour channels. Each further table costs a Slice and a lookup of its own."""


def rewrite_affine_as_depthwise(graph: gs.Graph, node: gs.Node) -> bool:
    """Fold a chain of per-channel gains and offsets into a depthwise Conv, whose bias is int32."""
    affine = match_affine(node)
    if affine is None:
        return False
    (source, gain, offset), output = affine, node.outputs[0]
    rank = len(edit.get_static_shape(source) or [])
    channel_count = max(gain.size, offset.size)
    if (rank != 4 or channel_count == 1) and node.op != "BatchNormalization":
        return False
    while (consumer := edit.get_only_consumer(graph, output)) and (match := match_affine(consumer)):
        _, next_gain, next_offset = match
        gain, offset = gain * next_gain, offset * next_gain + next_offset
        output = consumer.outputs[0]
    gain, offset = np.resize(gain, channel_count), np.resize(offset, channel_count)
    if rank == 4:
        weights = gain.reshape(-1, 1, 1, 1)
        edit.add(graph, "Conv", [source, weights, offset], output, group=channel_count)
    else:
        # A depthwise convolution needs rank 4, so other ranks use Mul and Add.
        shape = (-1, *[1] * (rank - 2))
        scaled = edit.add(graph, "Mul", [source, gain.reshape(shape)], f"{output.name}/scaled")
        edit.add(graph, "Add", [scaled, offset.reshape(shape)], output)
    return True


def rewrite_constant_division(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a Div by a nonzero constant with a Mul by its reciprocal."""
    divisor = edit.get_constant_input(node, 1) if edit.get_op_type(node) == "Div" else None
    if divisor is None or divisor.dtype != np.float32 or not divisor.all():
        return False
    edit.add(graph, "Mul", [node.inputs[0], 1 / divisor], node.outputs[0])
    return True


def rewrite_per_channel_gamma(graph: gs.Graph, node: gs.Node) -> bool:
    """Replace a Pow with one exponent for each channel by one lookup table for each channel."""
    exponents = edit.get_constant_input(node, 1) if edit.get_op_type(node) == "Pow" else None
    output = node.outputs[0]
    if exponents is None or not edit.is_float(output) or exponents.size > _MAX_GAMMA_TABLES:
        return False
    source = node.inputs[0]
    axes = [axis - exponents.ndim for axis, size in enumerate(exponents.shape) if size > 1]
    if (
        len(axes) != 1
        or exponents.ndim > len(source.shape or ())
        or source.shape[axes[0]] != exponents.size
    ):
        return False
    table_outputs = []
    for index, exponent in enumerate(exponents.reshape(-1)):
        x = gs.Variable("x")
        power = gs.Node(
            "Pow", inputs=[x, gs.Constant("e", np.array(exponent))], outputs=[gs.Variable("y")]
        )
        slice_inputs = [source, [index], [index + 1], axes]
        channel = edit.add(graph, "Slice", slice_inputs, f"{output.name}/in{index}")
        function = ElementwiseFunction.from_nodes([power], x, graph.opset)
        table_outputs.append(
            edit.add(graph, op_traits.TABLE, [channel], f"{output.name}/{index}", curve=function)
        )
    edit.add(graph, "Concat", table_outputs, output, axis=axes[0])
    return True


def split_sliced_convolution(graph: gs.Graph, node: gs.Node) -> bool:
    """Split a Conv that only disjoint channel Slices consume, so that each slice has a scale."""
    if edit.get_op_type(node) != "Conv" or node.attrs.get("group", 1) != 1:
        return False
    weights, bias = edit.get_constant_input(node, 1), edit.get_constant_input(node, 2)
    if weights is None or bias is None or edit.is_output(graph, node.outputs[0]):
        return False
    consumers = list(node.outputs[0].outputs)
    selections = [_get_sliced_channels(c, weights.ndim, len(weights)) for c in consumers]
    selected = [channel for channels in selections for channel in channels]
    if not all(selections) or len(set(selected)) < len(selected):
        return False
    for consumer, channels in zip(consumers, selections, strict=True):
        inputs = [node.inputs[0], weights[channels], bias[channels]]
        edit.add(graph, "Conv", inputs, consumer.outputs[0], **node.attrs)
    return True


def _get_sliced_channels(node: gs.Node, rank: int, channel_count: int) -> list[int]:
    """Return the channels that `node` selects if it is a Slice of axis 1 only, else nothing."""
    if edit.get_op_type(node) != "Slice" or len(edit.get_variable_inputs(node)) != 1:
        return []
    operands = [edit.get_constant_input(node, index) for index in range(1, len(node.inputs))]
    match data_movement.plan_data_movement("Slice", {}, operands, (channel_count,) * rank):
        case [data_movement.Take(axis=1) as take]:
            return list(take.indices)
        case _:
            return []


RULES: tuple[edit.Rule, ...] = (
    rewrite_affine_as_depthwise,
    rewrite_constant_division,
    rewrite_per_channel_gamma,
    split_sliced_convolution,
)
