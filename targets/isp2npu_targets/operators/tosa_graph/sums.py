"""REDUCE_SUM and MATMUL on tensors of any size.

Vela implements both with a transpose, so their axes are subject to `MAX_AXIS_SIZE` too. The
results are int32, so adding partial sums is exact.
"""

from functools import partial, reduce
from math import prod

from isp2npu_targets.operators.tosa_graph.builder import Tensor, TosaBuilder, make_scalar
from isp2npu_targets.operators.tosa_graph.transpose import MAX_AXIS_SIZE, emit_transpose


def emit_reduce_sum(builder: TosaBuilder, x: Tensor, axis: int) -> Tensor:
    """Sum the int32 tensor `x` along `axis`, which the result keeps with size 1."""
    if x.shape[axis] == 1:
        return x
    leading_shape, trailing_shape = x.shape[:axis], x.shape[axis + 1 :]
    if trailing_shape and max(prod(leading_shape), prod(trailing_shape)) > MAX_AXIS_SIZE:
        other_axes = [other for other in range(len(x.shape)) if other != axis]
        x = emit_transpose(builder, x, [*other_axes, axis])
        sums = emit_reduce_sum(builder, x, len(other_axes))
        return builder.reshape(sums, (*leading_shape, 1, *trailing_shape))
    parts = builder.split(x, axis, MAX_AXIS_SIZE)
    return _add_tensors(builder, [builder.reduce("REDUCE_SUM", part, axis) for part in parts])


def emit_matmul(builder: TosaBuilder, a: Tensor, b: Tensor, zero_points: tuple[int, int]) -> Tensor:
    """Multiply the int8 tensors `a` [N, H, C] and `b` [N, C, W] into an int32 one [N, H, W]."""
    a_blocks, column_blocks = builder.split(a, 2, MAX_AXIS_SIZE), []
    for columns in builder.split(b, 2, MAX_AXIS_SIZE):
        shape = (*a.shape[:2], columns.shape[2])
        products = [
            builder.add_operator("MATMUL", [*blocks, *map(make_scalar, zero_points)], shape, 32)
            for blocks in zip(a_blocks, builder.split(columns, 1, MAX_AXIS_SIZE), strict=True)
        ]
        column_blocks.append(_add_tensors(builder, products))
    return builder.concat(column_blocks, 2)


def _add_tensors(builder: TosaBuilder, tensors: list[Tensor]) -> Tensor:
    return reduce(partial(builder.apply_binary, "ADD"), tensors)
