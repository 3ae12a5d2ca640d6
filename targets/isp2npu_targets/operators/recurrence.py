"""The first-order IIR filter along the rows, in fixed point with one row of 16-bit state.

The state is the input filtered by a unit-gain one-pole filter, with 7 fractional bits. It never
exceeds the input's range, so it cannot overflow. It is rounded towards zero (magnitude
truncation), so with zero input it decays to exactly zero: there are no limit cycles.
"""

from dataclasses import astuple, dataclass
from typing import Self, override

import numpy as np

from isp2npu.graph import op_traits
from isp2npu.graph.recurrence import STATE_SHIFT
from isp2npu.metadata import Code
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array
from isp2npu_targets.ir import ConstraintError
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor

_ONE = 1 << STATE_SHIFT
"""1.0 in the fixed-point format of the pole."""
_STATE_GAIN = 1 << 7
"""The state's units for each unit of the input."""
_MAX_INPUT_MAGNITUDE = 255
"""Of an int8 value minus its zero point."""
_MAX_OFFSET = 257
"""An upper bound of `offset / divisor`."""
_ACCUMULATOR_UTILIZATION = 0.99
"""The fraction of int32's range that is used. The rest is for the rounding of the coefficients."""
_MAX_OUTPUT_SHIFT = 22
"""The largest exponent of `divisor` with which `offset` fits in int32."""


@register_operator(op_traits.RECURRENCE)
@dataclass(frozen=True)
class Recurrence(IntegerOperator):
    """The fixed-point filter. The fields are the layer's operands, each int32 [channels, 1].

    For each row, with x the input minus `zero_point`:

        output = clip((direct_gain * x + state_gain * state + offset) / divisor, 0, 255) - 128
        state = (pole * state + input_gain * x) / 2 ** 15

    Raises:
        ConstraintError: The state or the accumulator can overflow.
    """

    zero_point: Array
    pole: Array
    input_gain: Array
    direct_gain: Array
    state_gain: Array
    offset: Array
    divisor: Array

    def __post_init__(self) -> None:
        """Check the operands, which may come from a file."""
        zero_point, pole, input_gain = _get_magnitudes(self.zero_point, self.pole, self.input_gain)
        has_excess_gain = (input_gain > (_ONE - pole) * _STATE_GAIN).any()
        if has_excess_gain or (pole >= _ONE).any() or zero_point.max() > 128:
            raise ConstraintError("the 16-bit state can overflow")
        if self._compute_output_bound() >= 2**31:
            raise ConstraintError("a sum can overflow the 32-bit accumulator")

    @classmethod
    def from_coefficients(
        cls, a: Array, b0: Array, b1: Array, input_params: Code, output_params: Code
    ) -> Self:
        """Quantize the filter `h[y] = a * h[y - 1] + b0 * x[y] + b1 * x[y - 1]`.

        Raises:
            ConstraintError: The filter is unstable.
        """
        if np.abs(a).max() >= 1:
            raise ConstraintError("every pole must have a magnitude below 1")
        pole = np.rint(a.astype(np.float64) * _ONE).clip(1 - _ONE, _ONE - 1)
        input_gain = (_ONE - np.abs(pole)) * _STATE_GAIN
        scale_ratio = input_params.scale / output_params.scale
        direct_gain = b0 * scale_ratio
        state_gain = (pole / _ONE * b0 + b1) * scale_ratio * _ONE / input_gain
        total_gain = np.abs(direct_gain) + np.abs(state_gain) * _STATE_GAIN
        max_output = total_gain * _MAX_INPUT_MAGNITUDE + _MAX_OFFSET
        shift = np.floor(np.log2(_ACCUMULATOR_UTILIZATION * 2**31 / max_output))
        divisor = np.exp2(shift.clip(0, _MAX_OUTPUT_SHIFT))
        # 128 makes the quotient non-negative, and 0.5 rounds it to the nearest integer.
        offset = (output_params.zero_point + 128.5) * divisor
        operands = (
            np.full_like(a, input_params.zero_point),
            pole,
            input_gain,
            direct_gain * divisor,
            state_gain * divisor,
            offset,
            divisor,
        )
        return cls(*(np.rint(operand).astype(np.int32) for operand in operands))

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        return cls(*map(np.asarray, context.layer.operands))

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return cls.lower(context)._compute_output_bound()

    def _compute_output_bound(self) -> int:
        direct_gain, state_gain, offset = _get_magnitudes(
            self.direct_gain, self.state_gain, self.offset
        )
        return int(((direct_gain + state_gain * _STATE_GAIN) * _MAX_INPUT_MAGNITUDE + offset).max())

    @override
    def __call__(self, x: Array, *_operands: Array) -> Array:
        zero_point, pole, input_gain, direct_gain, state_gain, offset, divisor = (
            operand[:, 0] for operand in astuple(self)
        )
        rows = x.transpose(2, 0, 3, 1) - zero_point
        state_inputs, states = rows * input_gain, np.zeros_like(rows)
        for row in range(1, len(rows)):
            accumulator = pole * states[row - 1] + state_inputs[row - 1]
            states[row] = np.sign(accumulator) * (np.abs(accumulator) >> STATE_SHIFT)
        output = ((direct_gain * rows + state_gain * states + offset) // divisor).clip(0, 255) - 128
        return output.transpose(1, 0, 2, 3).astype(np.int8, order="C").transpose(0, 3, 1, 2)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        raise InputError("TOSA has no IIR operator. Remove Recurrence from the profile's operators")


def _get_magnitudes(*arrays: Array) -> list[Array]:
    return [np.abs(array.astype(np.float64)) for array in arrays]
