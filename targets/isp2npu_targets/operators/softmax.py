"""Softmax from a table of exponentials and an integer division."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, override

import numpy as np

from isp2npu.support.typing import Array
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.rescale import Rescale, check_accumulator_bound
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor
from isp2npu_targets.operators.tosa_graph.sums import emit_reduce_sum

_FRACTION_BITS = 15
"""Of the exponentials and the probabilities. With more, the dividend would not fit in int32."""
_ONE = 1 << _FRACTION_BITS


@register_operator("Softmax")
@dataclass(frozen=True)
class Softmax(IntegerOperator):
    """A Softmax along one axis.

    Attributes:
        axis: The normalized axis.
        exponentials: The fixed-point value of exp(-d * input scale), indexed by the distance d of
            a quantized input from the maximum along `axis`.
        rescale: From the fixed-point probabilities to the output.
        check_sum: Takes the length of `axis`, and raises `ConstraintError` if the sum of that many
            exponentials can overflow the accumulator.
    """

    axis: int
    exponentials: Array
    rescale: Rescale
    check_sum: Callable[[int], None]

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        (params,) = context.input_params
        exponentials = np.rint(np.exp(np.arange(1 << params.bits) * -params.scale) * (_ONE - 1))
        rescale = context.create_rescale(1 / _ONE, cls.compute_accumulator_bound(context))

        def check_sum(term_count: int) -> None:
            bound = cls.compute_accumulator_bound(context, term_count)
            check_accumulator_bound(bound, context.arithmetic.accumulator_bits)

        axis = context.layer.attrs.get("axis", -1)
        return cls(axis, exponentials.astype(np.int64), rescale, check_sum)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        """Each exponential is below 1.0. The rescale reads one probability, of at most 1.0."""
        return max(term_count * (_ONE - 1), _ONE)

    @override
    def __call__(self, x: Array) -> Array:
        self.check_sum(x.shape[self.axis])
        exponentials = self.exponentials[x.max(self.axis, keepdims=True).astype(np.int32) - x]
        sums = exponentials.sum(self.axis, keepdims=True)
        return self.rescale((exponentials << _FRACTION_BITS) // sums)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, source = context.builder, context.only_input
        x, axis = source.tensor, source.get_stored_axis(self.axis)
        maxima = builder.widen(builder.reduce("REDUCE_MAX", x, axis), 0)
        distances = builder.narrow(builder.apply_binary("SUB", maxima, builder.widen(x, 0)), -128)
        # An int8 TABLE has int8 entries, so each byte of the exponentials has a table.
        high_bytes, low_bytes = self.exponentials >> 8, (self.exponentials & 255) - 128
        high_part = builder.widen(builder.apply_table(distances, high_bytes), 0, 256)
        low_part = builder.widen(builder.apply_table(distances, low_bytes), -128)
        exponentials = builder.apply_binary("ADD", high_part, low_part)
        dividends = builder.apply_binary("MUL", exponentials, _ONE)
        sums = emit_reduce_sum(builder, exponentials, axis)
        probabilities = builder.apply_binary("INTDIV", dividends, sums)
        return PermutedTensor(builder.rescale(probabilities, self.rescale), source.order)
