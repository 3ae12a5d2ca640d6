"""Lazy transposition: a TOSA tensor keeps its axis order until an operator needs another one."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Self

import numpy as np

from isp2npu.graph import data_movement
from isp2npu.support.typing import Array, Shape
from isp2npu_targets.operators.tosa_graph.builder import Tensor, TosaBuilder
from isp2npu_targets.operators.tosa_graph.transpose import emit_transpose

CHANNELS_LAST = (0, 2, 3, 1)
"""The `order` of an NCHW tensor that is stored as NHWC."""


@dataclass(frozen=True)
class PermutedTensor:
    """A tensor of the ONNX graph, stored in the TOSA graph with its axes permuted.

    Attributes:
        tensor: The stored tensor, which is the ONNX tensor transposed by `order`.
        order: The ONNX axis for each stored axis.
    """

    tensor: Tensor
    order: Shape
    _transposes: dict[Shape, Tensor] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def wrap(cls, tensor: Tensor) -> Self:
        """Wrap a `tensor` that is stored in the ONNX graph's axis order."""
        return cls(tensor, tuple(range(len(tensor.shape))))

    @property
    def shape(self) -> Shape:
        """The shape in the ONNX graph."""
        return tuple(self.tensor.shape[self.order.index(axis)] for axis in range(len(self.order)))

    def get_stored_axis(self, axis: int) -> int:
        """Return the axis of `tensor` that holds the ONNX `axis`, which may be negative."""
        return self.order.index(axis % len(self.order))

    def transpose_to(self, builder: TosaBuilder, order: Sequence[int]) -> Tensor:
        """Return the data stored in `order`. Each order is emitted at most once."""
        order = tuple(order)
        if order not in self._transposes:
            permutation = [self.order.index(axis) for axis in order]
            self._transposes[order] = emit_transpose(builder, self.tensor, permutation)
        return self._transposes[order]


def emit_reshape(builder: TosaBuilder, x: PermutedTensor, shape: Shape) -> PermutedTensor:
    """Reshape `x` to the ONNX `shape`, with a transpose only if its stored order requires one."""
    order = _find_view_order(x.shape, x.order, shape)
    if order is not None:
        return PermutedTensor(builder.reshape(x.tensor, [shape[axis] for axis in order]), order)
    # One transpose is needed. If possible, it also gives the layout that a convolution needs.
    output_order = _get_preferred_order(len(shape))
    input_order = _find_view_order(shape, output_order, x.shape)
    if input_order is None:
        input_order, output_order = tuple(range(len(x.shape))), tuple(range(len(shape)))
    transposed = x.transpose_to(builder, input_order)
    output = builder.reshape(transposed, [shape[axis] for axis in output_order])
    return PermutedTensor(output, output_order)


def emit_movement_step(
    builder: TosaBuilder, x: PermutedTensor, step: data_movement.MovementStep, fill_value: int
) -> PermutedTensor:
    """Apply one step of `plan_data_movement` to `x`. A `Fill` pads with `fill_value`."""
    match step:
        case data_movement.Reshape(shape):
            return emit_reshape(builder, x, shape)
        case data_movement.Permute(axes):
            return PermutedTensor(x.tensor, tuple(axes.index(axis) for axis in x.order))
        case data_movement.Fill(widths):
            stored_widths = [widths[axis] for axis in x.order]
            return PermutedTensor(builder.pad(x.tensor, stored_widths, fill_value), x.order)
        case data_movement.Take(axis, indices):
            output = _emit_gather(builder, x.tensor, x.get_stored_axis(axis), indices)
            return PermutedTensor(output, x.order)


def _get_preferred_order(rank: int) -> Shape:
    return CHANNELS_LAST if rank == 4 else tuple(range(rank))


def _find_view_order(shape: Shape, order: Shape, new_shape: Shape) -> Shape | None:
    """Return the order in which data stored in `order` already holds `new_shape`, if any."""
    stored = np.empty([shape[axis] for axis in order], np.int8)
    view = stored.transpose(np.argsort(order)).reshape(new_shape)
    if not np.may_share_memory(view, stored):
        return None
    # Axes of size 1 can be stored anywhere, so they keep their index in the preferred order.
    preferred_order = _get_preferred_order(len(new_shape))
    non_unit_axes = [axis for axis in preferred_order if new_shape[axis] > 1]
    axes_by_stride = iter(sorted(non_unit_axes, key=lambda axis: -view.strides[axis]))
    return tuple(next(axes_by_stride) if new_shape[axis] > 1 else axis for axis in preferred_order)


def _emit_gather(builder: TosaBuilder, x: Tensor, axis: int, indices: range | Array) -> Tensor:
    """Take constant `indices` along `axis` with SLICE and CONCAT; not every chip has GATHER."""
    size, index_count = x.shape[axis], len(indices)
    output_shape = (*x.shape[:axis], index_count, *x.shape[axis + 1 :])
    if isinstance(indices, range) and indices.step > 1:
        return builder.reshape(_emit_strided_slice(builder, x, axis, indices), output_shape)
    index_array, repeat_count = np.asarray(indices), index_count // size
    if index_count > size and np.array_equal(index_array, np.arange(size).repeat(repeat_count)):
        rows = builder.reshape(x, (1, prod(x.shape[:axis]), size, prod(x.shape[axis + 1 :])))
        return builder.reshape(builder.concat([rows] * repeat_count, 3), output_shape)
    runs = np.split(index_array, np.flatnonzero(np.diff(index_array) != 1) + 1)
    return builder.concat([builder.slice(x, axis, int(run[0]), len(run)) for run in runs], axis)


def _emit_strided_slice(builder: TosaBuilder, x: Tensor, axis: int, indices: range) -> Tensor:
    """SLICE has no stride, so fold the stride into another axis and slice that.

    Returns:
        The elements at `indices`, as [1, leading axes, indices, trailing axes].
    """
    size, stride, span = x.shape[axis], indices.step, len(indices) * indices.step
    leading_size, trailing_size = prod(x.shape[:axis]), prod(x.shape[axis + 1 :])
    # Starting up to one stride early avoids padding, where the axis is long enough.
    start = max(min(indices.start, size - span), indices.start - stride + 1, 0)
    widths = [(0, 0)] * len(x.shape)
    widths[axis] = (0, max(start + span - size, 0))
    covered = builder.slice(builder.pad(x, widths, 0), axis, start, span)
    rows = builder.reshape(covered, (1, leading_size, len(indices), stride * trailing_size))
    return builder.slice(rows, 3, (indices.start - start) * trailing_size, trailing_size)
