"""MatMul of two activations, or of an activation and a constant."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Self, override

import numpy as np

from isp2npu.graph.data_movement import plan_data_movement
from isp2npu.support.typing import Array, Shape
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext, RescaleFactory
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.rescale import Rescale
from isp2npu_targets.operators.tosa_graph.builder import Tensor, TosaBuilder
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import (
    PermutedTensor,
    emit_movement_step,
    emit_reshape,
)
from isp2npu_targets.operators.tosa_graph.sums import emit_matmul


@register_operator("MatMul")
@dataclass(frozen=True)
class MatMul(IntegerOperator):
    """The rescaled matrix product of the two centered inputs.

    Attributes:
        zero_points: The zero point of each input.
        create_rescale: Takes the length of the contracted axis.
    """

    zero_points: tuple[int, int]
    create_rescale: RescaleFactory

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        params_a, params_b = context.input_params

        @cache
        def create_rescale(term_count: int) -> Rescale:
            bound = cls.compute_accumulator_bound(context, term_count)
            return context.create_rescale(params_a.scale * params_b.scale, bound)

        return cls((params_a.zero_point, params_b.zero_point), create_rescale)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return term_count * prod(context.input_magnitudes)

    @override
    def __call__(self, a: Array, b: Array) -> Array:
        rescale = self.create_rescale(a.shape[-1])
        # Every partial sum is an integer below 2 ** 53, so float64 is exact in any order.
        centered_a = a.astype(np.float64) - self.zero_points[0]
        centered_b = b.astype(np.float64) - self.zero_points[1]
        return rescale(np.asarray(centered_a @ centered_b).astype(np.int64))

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder = context.builder
        a, b = (
            x if isinstance(x, PermutedTensor) else PermutedTensor.wrap(builder.add_constant(x))
            for x in context.inputs
        )
        # As in numpy, a vector is a row on the left and a column on the right.
        shape_a = a.shape if len(a.shape) > 1 else (1, *a.shape)
        shape_b = b.shape if len(b.shape) > 1 else (*b.shape, 1)
        batch_shape = np.broadcast_shapes(shape_a[:-2], shape_b[:-2])
        matrices_a = _emit_matrix_batch(builder, a, shape_a, batch_shape)
        matrices_b = _emit_matrix_batch(builder, b, shape_b, batch_shape)
        sums = emit_matmul(builder, matrices_a, matrices_b, self.zero_points)
        output = builder.rescale(sums, self.create_rescale(shape_a[-1]))
        return PermutedTensor.wrap(builder.reshape(output, context.output_shape))


def _emit_matrix_batch(
    builder: TosaBuilder, x: PermutedTensor, shape: Shape, batch_shape: Shape
) -> Tensor:
    """Reshape `x` to `shape`, broadcast its leading axes to `batch_shape`, and merge them."""
    x = emit_reshape(builder, x, shape)
    for step in plan_data_movement("Expand", {}, [np.array([*batch_shape, *shape[-2:]])], shape):
        x = emit_movement_step(builder, x, step, 0)
    matrices = x.transpose_to(builder, sorted(x.order))
    return builder.reshape(matrices, (prod(batch_shape), *shape[-2:]))
