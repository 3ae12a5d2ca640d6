"""Batched execution of samples, even through a model that declares a fixed batch size."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import data_movement, edit, op_traits
from isp2npu.support.typing import Feed

_PER_SAMPLE_OPS = op_traits.POOL_OPS | {
    "BatchNormalization", "Conv", "ConvInteger", "ConvTranspose", "DepthToSpace",
    "GlobalAveragePool", "GlobalMaxPool", "Identity", "InstanceNormalization", "QuantizeLinear",
    "DequantizeLinear", "SpaceToDepth", op_traits.RECURRENCE,
}  # fmt: skip
"""Operators that preserve the batch axis for all values of their attributes."""


def can_stack(nodes: Iterable[gs.Node]) -> bool:
    """Return whether `nodes` process each index of axis 0 independently.

    If so, concatenating inputs along axis 0 concatenates every result in the same way.
    """
    return all(_is_batch_independent(node) for node in nodes if _get_sample_inputs(node))


def group_by_shape(feeds: Iterable[Feed], size: int) -> Iterator[list[Feed]]:
    """Yield batches of up to `size` consecutive feeds that have equal shapes."""
    for _, group in groupby(feeds, lambda feed: [value.shape for value in feed.values()]):
        while batch := list(islice(group, size)):
            yield batch


def concatenate_feeds(feeds: Sequence[Feed]) -> Feed:
    """Concatenate the arrays of `feeds` along axis 0. A single feed is not copied."""
    if len(feeds) == 1:
        return feeds[0]
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def split_feed(batch: Feed, count: int) -> list[Feed]:
    """Split `batch` into `count` feeds of views. This is the inverse of `concatenate_feeds`."""
    if count == 1:
        return [batch]
    parts = {name: np.split(value, count) for name, value in batch.items()}
    return [{name: part[index] for name, part in parts.items()} for index in range(count)]


def _get_sample_inputs(node: gs.Node) -> list[gs.Variable]:
    """Return the variable inputs of `node`, except dequantized constants."""
    return [
        tensor
        for tensor in edit.get_variable_inputs(node)
        if edit.get_op_type(producer := edit.get_producer(tensor)) != "DequantizeLinear"
        or edit.get_variable_inputs(producer)
    ]


def _get_batch_size(tensor: gs.Tensor) -> int | None:
    return (edit.get_static_shape(tensor) or [None])[0]


def _is_batch_independent(node: gs.Node) -> bool:
    op, sample_inputs, output = edit.get_op_type(node), _get_sample_inputs(node), node.outputs[0]
    if not output.shape or not all(tensor.shape for tensor in sample_inputs):
        return False
    rank = len(output.shape)
    if op in op_traits.ELEMENTWISE_OPS or op == "MatMul":
        return (op != "MatMul" or rank > 2) and _broadcasts_per_sample(node, sample_inputs)
    if op == "Concat":
        return len(sample_inputs) == len(node.inputs) and node.attrs["axis"] % rank != 0
    if len(sample_inputs) > 1:
        return False
    (source,) = sample_inputs
    if op == "Gather" and source is node.inputs[1]:
        return len(node.inputs[0].shape) == 1
    return source is node.inputs[0] and _preserves_batch_axis(node, len(source.shape))


def _broadcasts_per_sample(node: gs.Node, sample_inputs: Sequence[gs.Variable]) -> bool:
    """Return whether the constants of `node`, and no other input, broadcast along axis 0."""
    rank, batch_size = len(node.outputs[0].shape), _get_batch_size(node.outputs[0])
    constants = [
        tensor
        for tensor in node.inputs
        if tensor.shape and not any(tensor is sample_input for sample_input in sample_inputs)
    ]
    return all(
        len(tensor.shape) == rank and _get_batch_size(tensor) == batch_size
        for tensor in sample_inputs
    ) and all(len(tensor.shape) < rank or tensor.shape[0] == 1 for tensor in constants)


def _preserves_batch_axis(node: gs.Node, rank: int) -> bool:
    op, attrs, operand = edit.get_op_type(node), node.attrs, edit.get_constant_input(node, 1)
    operand_values = (
        []
        if operand is None or operand.dtype != np.int64 or op == "Gather"
        else operand.reshape(-1).tolist()
    )
    if op in op_traits.SUM_REDUCTION_OPS | op_traits.MAX_REDUCTION_OPS:
        return 0 not in data_movement.get_reduced_axes(op, attrs, operand, rank)[0]
    match op:
        case "Gemm":
            return not attrs.get("transA")
        case "Reshape":
            batch_size = operand_values[0]
            return batch_size == -1 or (batch_size == 0 and not attrs.get("allowzero"))
        case "Flatten":
            return bool(attrs.get("axis", 1) % rank)
        case "Softmax" | "LayerNormalization":
            return bool(attrs.get("axis", -1) % rank)
        case "Gather":
            return bool(attrs.get("axis", 0) % rank)
        case "Transpose":
            return bool(attrs.get("perm", [1])[0] == 0)
        case "Squeeze" | "Unsqueeze":
            max_rank = max(rank, len(node.outputs[0].shape))
            return bool(operand_values) and all(axis % max_rank for axis in operand_values)
        case "Slice":
            axes = edit.get_constant_input(node, 3)
            return axes is not None and bool((axes % rank).all())
        case "Pad":
            axes = edit.get_constant_input(node, 3)
            return data_movement.get_pad_widths(operand_values, axes, rank)[0] == (0, 0)
        case "Resize":
            scales = edit.get_constant_input(node, 2)
            if "axes" in attrs:
                return all(axis % rank for axis in attrs["axes"])
            return scales is not None and scales.size > 0 and bool(scales[0] == 1)
    return op in _PER_SAMPLE_OPS
