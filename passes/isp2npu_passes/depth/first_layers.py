"""Widening the first convolutions, so that they compute the same result from the input's bytes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx_graphsurgeon as gs
from scipy.linalg import block_diag

from isp2npu.graph import data_movement, edit
from isp2npu.graph.window import compute_window_axes
from isp2npu.support.typing import Array
from isp2npu_passes.canonicalize.affine import match_affine


@dataclass(frozen=True)
class ByteEncodedTensor:
    """A tensor of the float model, as `matrix @ channels + offset` of the byte channels `parts`."""

    parts: tuple[gs.Variable, ...]
    matrix: Array
    offset: Array
    padding_values: Array
    """The byte channels' values where the float tensor is 0, as in its padding."""
    is_low_byte: Array
    """For each byte channel, whether it is the low byte of a byte split."""
    axis: int = 1
    """The float tensor's channel axis. `parts` are NCHW."""


def widen_first_layers(
    graph: gs.Graph,
    source: gs.Variable,
    encoded: ByteEncodedTensor,
    encode_other: Callable[[gs.Variable], ByteEncodedTensor],
) -> int:
    """Widen each convolution that `source` reaches through scaling, slicing and concatenation.

    Args:
        graph: The float graph.
        source: The high-bit-depth input.
        encoded: That input in terms of its bytes.
        encode_other: Brings a tensor that is concatenated with `source` to the bytes' scale.

    Returns:
        The number of convolutions widened.
    """
    encodings, count = {source.name: encoded}, 0
    for node in list(graph.nodes):
        op, input_encodings = (
            edit.get_op_type(node),
            [encodings.get(tensor.name) for tensor in node.inputs],
        )
        first = next(filter(None, input_encodings), None)
        if first is None or (op != "Concat" and len(edit.get_variable_inputs(node)) > 1):
            continue
        if op == "Conv" and first.axis == 1 and _can_widen(node):
            _widen_convolution(graph, node, first)
            count += 1
        elif op == "Concat" and node.attrs["axis"] % 4 == first.axis == 1:
            if len(edit.get_variable_inputs(node)) == len(node.inputs):
                pairs = zip(input_encodings, node.inputs, strict=True)
                encodings[node.outputs[0].name] = _concatenate_encodings(
                    [encoding or encode_other(t) for encoding, t in pairs]
                )
        elif propagated := _propagate_encoding(node, first):
            encodings[node.outputs[0].name] = propagated
    return count


def encode_as_bytes(
    graph: gs.Graph, tensor: gs.Variable, channels: int, observed_values: list[float], centre: int
) -> ByteEncodedTensor:
    """Scale `tensor` to the byte range, since all inputs of a convolution share one scale."""
    low, high = min(0.0, *observed_values), max(1e-6, *observed_values)
    # A computed tensor may exceed its observed range, so it gets headroom. An input cannot.
    scale = (high * (2 if tensor.inputs else 1) - low) / 255
    zero_point, fill_channels = round(-low / scale) - centre, partial(np.full, channels)
    scaled = edit.add(graph, "Mul", [tensor, 1 / scale], f"{tensor.name}/scaled")
    quantized = edit.add(graph, "Add", [scaled, float(zero_point)], f"{tensor.name}/bytes")
    return ByteEncodedTensor(
        (quantized,),
        scale * np.eye(channels),
        fill_channels(-zero_point * scale),
        fill_channels(float(zero_point)),
        fill_channels(False),
    )


def _can_widen(node: gs.Node) -> bool:
    has_size_dependent_padding = (
        node.attrs.get("auto_pad", "").startswith("SAME")
        and max(node.attrs.get("strides", [1])) > 1
    )
    return node.attrs.get("group", 1) == 1 and not (
        has_size_dependent_padding and None in node.inputs[0].shape[2:]
    )


def _propagate_encoding(node: gs.Node, encoded: ByteEncodedTensor) -> ByteEncodedTensor | None:
    """Return the encoding of the output of `node`, or None if it is not affine in the bytes."""
    op, shape = edit.get_op_type(node), edit.get_static_shape(node.inputs[0]) or []
    if (affine := match_affine(node)) and (
        encoded.axis == 1 or affine[1].size == affine[2].size == 1
    ):
        _, gain, offset = affine
        return replace(
            encoded, matrix=encoded.matrix * gain[:, None], offset=encoded.offset * gain + offset
        )
    if op == "Transpose" and encoded.axis == 3 and node.attrs.get("perm") == [0, 3, 1, 2]:
        return replace(encoded, axis=1)
    if op in ("Slice", "Gather") and len(shape) == 4:
        operands = [edit.get_constant_input(node, n) for n in range(1, len(node.inputs))]
        match data_movement.plan_data_movement(
            op, node.attrs, operands, tuple(size or 1 for size in shape)
        ):
            case [data_movement.Take(axis, indices)] if axis == encoded.axis:
                return replace(
                    encoded, matrix=encoded.matrix[indices], offset=encoded.offset[indices]
                )
    return None


def _concatenate_encodings(tensors: list[ByteEncodedTensor]) -> ByteEncodedTensor:
    offset, padding_values, is_low_byte = map(
        np.concatenate,
        zip(*((w.offset, w.padding_values, w.is_low_byte) for w in tensors), strict=True),
    )
    parts = tuple(part for encoded in tensors for part in encoded.parts)
    return ByteEncodedTensor(
        parts,
        block_diag(*(encoded.matrix for encoded in tensors)),
        offset,
        padding_values,
        is_low_byte,
    )


def _widen_convolution(graph: gs.Graph, node: gs.Node, encoded: ByteEncodedTensor) -> None:
    weights, result, attrs = node.inputs[1].values, node.outputs[0], dict(node.attrs)
    name = f"{result.name}/bytes"
    filters = np.einsum("oiyx,ic->ocyx", weights, encoded.matrix)
    bias = node.inputs[2].values + weights.sum((2, 3)) @ encoded.offset
    x = (
        encoded.parts[0]
        if len(encoded.parts) == 1
        else edit.add(graph, "Concat", encoded.parts, name, axis=1)
    )

    def gather_channels(indices: Array) -> gs.Variable:
        return edit.add(graph, "Gather", [x, indices], f"{name}/part", axis=1)

    sides = [size or 64 for size in edit.get_static_shape(node.inputs[0]) or []][2:]
    axes = compute_window_axes("Conv", attrs, sides, weights.shape[2:])
    pads = [
        0,
        0,
        *(axis.pad_before for axis in axes),
        0,
        0,
        *(axis.declared_pad_after for axis in axes),
    ]
    if any(pads) and encoded.padding_values.any():
        runs = np.split(
            np.arange(encoded.padding_values.size),
            np.flatnonzero(np.diff(encoded.padding_values)) + 1,
        )
        padded = [
            edit.add(
                graph,
                "Pad",
                [gather_channels(run), pads, encoded.padding_values[run[0]]],
                f"{name}/padded",
            )
            for run in runs
        ]
        x = edit.add(graph, "Concat", padded, f"{name}/padded", axis=1)
        attrs = {key: value for key, value in attrs.items() if key not in ("pads", "auto_pad")}
    if not encoded.is_low_byte.any():
        edit.add(graph, "Conv", [x, filters, bias], result, **attrs)
        return
    # In one 8-bit filter, weights that are 256 times smaller would round to zero.
    partial_sums = [
        edit.add(
            graph,
            "Conv",
            [gather_channels(np.flatnonzero(mask)), filters[:, mask], half_bias],
            f"{name}/{half}",
            **attrs,
        )
        for half, mask, half_bias in (
            ("high", ~encoded.is_low_byte, bias),
            ("low", encoded.is_low_byte, 0 * bias),
        )
    ]
    edit.add(graph, "Add", partial_sums, result)
