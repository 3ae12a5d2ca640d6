"""Decomposition of data-movement operators into four primitives.

The executor, the emulator and the TOSA emitter implement only `Reshape`, `Permute`, `Take` and
`Fill`, so they cannot disagree on the semantics of an ONNX operator.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from isp2npu.graph import resize
from isp2npu.support.typing import Array, Shape


@dataclass(frozen=True)
class Reshape:
    """A reshape to an explicit `shape`, which contains no -1."""

    shape: Shape


@dataclass(frozen=True)
class Permute:
    """A transpose in which output axis `i` is input axis `axes[i]`."""

    axes: Shape


@dataclass(frozen=True)
class Take:
    """A selection of `indices` along `axis`, as `numpy.take` makes."""

    axis: int
    indices: range | Array
    """A range always has a positive step."""

    def as_slice(self) -> tuple[slice, ...]:
        """Return the equivalent index expression. `indices` must be a range."""
        assert isinstance(self.indices, range)
        selection = slice(self.indices.start, self.indices.stop, self.indices.step)
        return (*[slice(None)] * self.axis, selection)


@dataclass(frozen=True)
class Fill:
    """Constant padding, with non-negative (before, after) `widths` for each axis."""

    widths: tuple[tuple[int, int], ...]


type MovementStep = Reshape | Permute | Take | Fill


def plan_data_movement(
    op: str, attrs: Mapping[str, Any], operands: Sequence[Array | None], shape: Shape
) -> list[MovementStep]:
    """Return the primitives that implement a data-movement operator, in execution order.

    Args:
        op: One of `op_traits.REARRANGEMENT_OPS`, "Pad", or "Resize" in nearest mode.
        attrs: The node's attributes.
        operands: The values of the node's inputs after the first, with None for an absent one.
        shape: The shape of the first input.

    Raises:
        NotImplementedError: If `op` is any other operator.
    """
    rank = len(shape)
    operand = operands[0] if operands else None
    operand_values = [] if operand is None else operand.reshape(-1).tolist()
    match op:
        case "Identity":
            return []
        case "Reshape":
            return [Reshape(_resolve_shape(shape, operand_values, attrs.get("allowzero", False)))]
        case "Flatten":
            axis = attrs.get("axis", 1)
            return [Reshape((prod(shape[:axis]), prod(shape[axis:])))]
        case "Squeeze":
            unit_axes = {axis for axis in range(rank) if shape[axis] == 1}
            axes = {axis % rank for axis in operand_values} or unit_axes
            return [Reshape(tuple(size for axis, size in enumerate(shape) if axis not in axes))]
        case "Unsqueeze":
            return [Reshape(np.expand_dims(np.broadcast_to(0, shape), tuple(operand_values)).shape)]
        case "Transpose":
            return [Permute(tuple(attrs.get("perm", reversed(range(rank)))))]
        case "Slice":
            return _plan_slice(shape, operand_values, *operands[1:])
        case "Gather":
            assert operand is not None
            return _plan_gather(shape, attrs.get("axis", 0) % rank, operand)
        case "Tile":
            return _plan_tile(shape, operand_values)
        case "Expand":
            return _plan_expand(shape, operand_values)
        case "DepthToSpace":
            return _plan_depth_to_space(shape, attrs["blocksize"], attrs.get("mode") == "CRD")
        case "SpaceToDepth":
            return _plan_space_to_depth(shape, attrs["blocksize"], attrs.get("mode") == "CRD")
        case "Pad":
            widths = get_pad_widths(operand_values, operands[2] if operands[2:] else None, rank)
            return _plan_pad(shape, widths, attrs.get("mode", "constant"))
        case "Resize":
            samplings = resize.compute_axis_samplings(attrs, operands, shape).items()
            return [make_take(axis, sampling.get_nearest_indices()) for axis, sampling in samplings]
    raise NotImplementedError(op)


def make_take(axis: int, indices: range | Array) -> Take:
    """Return a `Take`, with a range (which needs no copy) if `indices` increase uniformly."""
    index_array = np.asarray(indices, np.int64)
    steps = np.diff(index_array)
    if steps.size and (steps[0] <= 0 or (steps != steps[0]).any()):
        return Take(axis, index_array)
    if not index_array.size:
        return Take(axis, range(0))
    return Take(axis, range(index_array[0], index_array[-1] + 1, steps[0] if steps.size else 1))


def get_pad_widths(pads: Sequence[int], axes: Array | None, rank: int) -> list[tuple[int, int]]:
    """Convert the `pads` and `axes` inputs of a Pad to (before, after) widths for every axis."""
    widths = [(0, 0)] * rank
    for index, axis in enumerate(range(rank) if axes is None else axes.tolist()):
        widths[axis] = (int(pads[index]), int(pads[index + len(pads) // 2]))
    return widths


def get_reduced_axes(
    op: str, attrs: Mapping[str, Any], axes: Array | None, rank: int
) -> tuple[Shape, bool]:
    """Return the sorted axes that a reduction or global pool reduces, and its `keepdims`."""
    if op.startswith("Global"):
        return tuple(range(2, rank)), True
    explicit_axes = [] if axes is None else [axis % rank for axis in axes.reshape(-1).tolist()]
    default_axes = () if attrs.get("noop_with_empty_axes") else range(rank)
    return tuple(sorted(explicit_axes or default_axes)), bool(attrs.get("keepdims", 1))


def _resolve_shape(shape: Shape, requested: Sequence[int], allow_zero: bool) -> Shape:
    """Replace the special sizes of a Reshape: 0 copies the input's size, and -1 is inferred."""
    sizes = [
        shape[axis] if size == 0 and not allow_zero else size for axis, size in enumerate(requested)
    ]
    inferred_size = prod(shape) // max(-prod(sizes), 1)
    return tuple(inferred_size if size == -1 else size for size in sizes)


def _plan_slice(
    shape: Shape,
    starts: Sequence[int],
    ends: Array | None,
    axes: Array | None = None,
    steps: Array | None = None,
) -> list[MovementStep]:
    assert ends is not None
    axis_list = range(len(starts)) if axes is None else axes.tolist()
    step_list = [1] * len(starts) if steps is None else steps.tolist()
    # Unlike Python, ONNX clamps a start below -size to 0 for a negative step too.
    return [
        make_take(axis % len(shape), range(shape[axis])[max(start, -shape[axis]) : end : step])
        for axis, start, end, step in zip(axis_list, starts, ends.tolist(), step_list, strict=True)
    ]


def _plan_gather(shape: Shape, axis: int, indices: Array) -> list[MovementStep]:
    take = make_take(axis, indices.reshape(-1).astype(np.int64) % shape[axis])
    if indices.ndim == 1:
        return [take]
    return [take, Reshape((*shape[:axis], *indices.shape, *shape[axis + 1 :]))]


def _plan_tile(shape: Shape, repeats: Sequence[int]) -> list[MovementStep]:
    return [
        make_take(axis, np.tile(np.arange(shape[axis]), count))
        for axis, count in enumerate(repeats)
        if count != 1
    ]


def _plan_expand(shape: Shape, requested: Sequence[int]) -> list[MovementStep]:
    output_shape = np.broadcast_shapes(shape, tuple(requested))
    input_shape = (1,) * (len(output_shape) - len(shape)) + shape
    repeats = [new // max(old, 1) for new, old in zip(output_shape, input_shape, strict=True)]
    return [Reshape(input_shape), *_plan_tile(input_shape, repeats)]


def _plan_depth_to_space(shape: Shape, block: int, is_crd: bool) -> list[MovementStep]:
    batch, channels, height, width = shape
    channels //= block * block
    split_channels = (channels, block, block) if is_crd else (block, block, channels)
    return [
        Reshape((batch, *split_channels, height, width)),
        Permute((0, 1, 4, 2, 5, 3) if is_crd else (0, 3, 4, 1, 5, 2)),
        Reshape((batch, channels, height * block, width * block)),
    ]


def _plan_space_to_depth(shape: Shape, block: int, is_crd: bool) -> list[MovementStep]:
    batch, channels, height, width = shape
    return [
        Reshape((batch, channels, height // block, block, width // block, block)),
        Permute((0, 1, 3, 5, 2, 4) if is_crd else (0, 3, 5, 1, 2, 4)),
        Reshape((batch, channels * block * block, height // block, width // block)),
    ]


def _plan_pad(shape: Shape, widths: list[tuple[int, int]], mode: Any) -> list[MovementStep]:
    """Negative widths crop. Every mode but "constant" repeats input elements, so it is a Take."""
    takes: list[MovementStep] = []
    added_widths = tuple((max(before, 0), max(after, 0)) for before, after in widths)
    for axis, (before, after) in enumerate(widths):
        cropped = np.arange(max(-before, 0), shape[axis] + min(after, 0))
        indices = cropped if mode == "constant" else np.pad(cropped, added_widths[axis], mode)
        if before or after:
            takes.append(make_take(axis, indices))
    return [*takes, Fill(added_widths)] if mode == "constant" else takes
