"""Any permutation of axes as copies and three-axis TRANSPOSE operators.

Ethos-U transposes three axes at a time. Vela decomposes other permutations by merging axes, but
on Ethos-U55 it then rejects a merged axis of more than `MAX_AXIS_SIZE` elements.
"""

from collections.abc import Sequence
from math import prod

from isp2npu_targets.operators.tosa_graph.builder import Tensor, TosaBuilder

MAX_AXIS_SIZE = 1 << 16


def emit_transpose(builder: TosaBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Emit the equivalent of `numpy.transpose(x, axes)`, ignoring axes of size 1."""
    output_shape = [x.shape[axis] for axis in axes]
    target_order = [axis for axis in axes if x.shape[axis] > 1]
    order, sizes = sorted(target_order), x.shape
    if order != target_order and prod(sizes[:-3]) == 1 and max(sizes) <= MAX_AXIS_SIZE:
        return builder.add_operator("TRANSPOSE", [x], output_shape, x.bits, list(axes))
    for index, axis in enumerate(target_order):
        start = order.index(axis)
        if start == index:
            continue
        # Move the longest run of axes that is already in the target order.
        end = start + 1
        while end < len(order) and order[end] == target_order[index + end - start]:
            end += 1
        leading, rows = order[:index], order[index:start]
        columns, trailing = order[start:end], order[end:]
        merged_sizes = (prod(sizes[i] for i in run) for run in (leading, rows, columns, trailing))
        x = _swap_axes(builder, x, *merged_sizes)
        order = leading + columns + rows + trailing
    return builder.reshape(x, output_shape)


def _swap_axes(
    builder: TosaBuilder, x: Tensor, leading: int, rows: int, columns: int, trailing: int
) -> Tensor:
    """Swap the two middle axes of `x`, viewed as [leading, rows, columns, trailing]."""
    if trailing == 1:
        return _transpose_tiles(
            builder, builder.reshape(x, (1, leading, rows, columns)), (0, 1, 3, 2)
        )
    # With four axes, unroll the shortest of the first three.
    if leading <= min(rows, columns):
        x = builder.reshape(x, (1, leading * rows, columns, trailing))
        parts = builder.split(x, 1, rows)
        return builder.concat([_transpose_tiles(builder, part, (0, 2, 1, 3)) for part in parts], 1)
    if rows <= columns:
        x = builder.reshape(x, (1, leading, rows * columns, trailing))
        return builder.concat(builder.split(x, 2, columns), 3)
    x = builder.reshape(x, (1, leading, rows, columns * trailing))
    return builder.concat(builder.split(x, 3, trailing), 2)


def _transpose_tiles(builder: TosaBuilder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """Emit one TRANSPOSE for each tile of at most `MAX_AXIS_SIZE` elements per axis."""
    for axis, size in enumerate(x.shape):
        if size > MAX_AXIS_SIZE:
            tiles = builder.split(x, axis, MAX_AXIS_SIZE)
            transposed = [_transpose_tiles(builder, tile, axes) for tile in tiles]
            return builder.concat(transposed, axes.index(axis))
    return emit_transpose(builder, x, axes)
