"""Requantization of an accumulator: multiply, shift with rounding, add the zero point, saturate.

This is the fixed-point multiplier of TFLite (Jacob et al., 2018) and TOSA's RESCALE. The profile
sets the multiplier's width, the range of the shift and the rounding mode.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from isp2npu.config.profile import ArithmeticRules
from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_targets.ir import UNCLAMPED, ConstraintError
from isp2npu_targets.operators import kernels

MIN_VECTOR_LENGTH = 512
"""The loop length from which the kernels vectorize well. Longer loops need more cache."""

_ROUNDING_MODES = {
    "half-up": kernels.ROUND_HALF_UP,
    "half-even": kernels.ROUND_HALF_EVEN,
    "double": kernels.ROUND_DOUBLE,
}
_MAX_RESCALED_MAGNITUDE = 1 << 30
"""Before saturation. It leaves room in int32 for the rounding and the zero point."""
_MAX_MULTIPLIER_ERROR = 2
"""The largest error that rounding the multiplier may cause, in units of the output's scale."""
_MAX_CLAMP_MAGNITUDE = 1e6
"""In units of the output's scale. It replaces an infinite bound, and saturates every type."""


def tile_to_vector_length(values: Array) -> Array:
    """Repeat per-channel `values` along their last axis to at least `MIN_VECTOR_LENGTH`."""
    return np.tile(values, -(-MIN_VECTOR_LENGTH // values.shape[-1]))


def round_up_to_fixed_point(ratios: Array, arithmetic: ArithmeticRules) -> Array:
    """Round `ratios` up to the nearest values that a multiplier and a shift represent exactly."""
    multiplier, shift = _compute_multiplier_and_shift(ratios, arithmetic, np.ceil)
    return np.ldexp(multiplier, -shift)


def check_accumulator_bound(bound: Array | int, accumulator_bits: int) -> None:
    """Raise `ConstraintError` if the magnitude `bound` does not fit in `accumulator_bits`."""
    if np.max(bound) >> (accumulator_bits - 1):
        raise ConstraintError(f"a sum can overflow the {accumulator_bits}-bit accumulator")


def _compute_multiplier_and_shift(
    ratios: Array, arithmetic: ArithmeticRules, round_to_integer: np.ufunc
) -> tuple[Array, Array]:
    precision = arithmetic.multiplier_bits - 1
    shift = np.minimum(precision - np.frexp(ratios)[1], arithmetic.max_shift)
    # Rounding can carry the multiplier into its sign bit.
    shift -= round_to_integer(np.ldexp(ratios, shift)) >= 1 << precision
    return round_to_integer(np.ldexp(ratios, shift)).astype(np.int32), shift


@dataclass(frozen=True)
class Rescale:
    """The integer parameters that turn accumulators into quantized outputs.

    Attributes:
        multiplier: int32: one value, or one for each channel.
        shift: The right shift after the multiplication, with the shape of `multiplier`.
        rounding: "half-up", "half-even" or "double".
        zero_point: The output's zero point.
        output_min: The lower saturation bound, which includes the fused activation.
        output_max: The upper saturation bound, which includes the fused activation.
        dtype: The output's type.
    """

    multiplier: Array
    shift: Array
    rounding: str
    zero_point: Array | int
    output_min: int
    output_max: int
    dtype: np.dtype[np.generic]

    @classmethod
    def from_scales(
        cls,
        output_params: Code,
        accumulator_scale: Array | float,
        accumulator_bound: Array | int,
        arithmetic: ArithmeticRules,
        clamp: tuple[float, float] = UNCLAMPED,
    ) -> Self:
        """Compute the multiplier and shift, and check that nothing can overflow.

        Args:
            output_params: The output's quantization parameters.
            accumulator_scale: The real value of one unit of the accumulator.
            accumulator_bound: The largest magnitude that the accumulator can have.
            arithmetic: The profile's rules.
            clamp: The real-valued bounds of the fused activation.

        Raises:
            ConstraintError: A value can overflow, or `arithmetic` cannot express the scale ratio.
        """
        ratio = np.atleast_1d(np.asarray(accumulator_scale, np.float64) / output_params.scale)
        check_accumulator_bound(accumulator_bound, arithmetic.accumulator_bits)
        if np.max(accumulator_bound * ratio) >= _MAX_RESCALED_MAGNITUDE:
            raise ConstraintError(
                f"a rescaled sum can reach {np.max(accumulator_bound * ratio):.3g}, and the limit "
                f"of 32-bit arithmetic is {_MAX_RESCALED_MAGNITUDE:.3g}"
            )
        multiplier, shift = _compute_multiplier_and_shift(ratio, arithmetic, np.rint)
        if shift.min() < arithmetic.min_shift:
            raise ConstraintError(
                f"the rescale needs a shift of {shift.min()}, but min_shift is "
                f"{arithmetic.min_shift}"
            )
        max_unsaturated = np.minimum(accumulator_bound, (1 << (output_params.bits - 1)) / ratio)
        ratio_error = np.abs(np.ldexp(multiplier, -shift) - ratio)
        if (ratio_error * max_unsaturated).max() > _MAX_MULTIPLIER_ERROR:
            raise ConstraintError(
                f"multiplier_bits={arithmetic.multiplier_bits} and "
                f"max_shift={arithmetic.max_shift} cannot represent the scale ratio "
                f"{ratio.min():.3g}"
            )
        clamp_limit = _MAX_CLAMP_MAGNITUDE * output_params.scale
        finite_clamp = np.clip(clamp, -clamp_limit, clamp_limit)
        output_min, output_max = output_params.quantize(finite_clamp).tolist()
        return cls(
            multiplier,
            shift.astype(np.int32),
            arithmetic.rounding,
            output_params.zero_point,
            output_min,
            output_max,
            output_params.dtype,
        )

    def pack_with_bias(self, bias: Array) -> kernels.RescaleParams:
        """Return the kernels' form, for channels-last sums with one `bias` for each channel."""
        rows = np.broadcast_arrays(bias, self.multiplier, self.shift, self.zero_point)
        tiled_rows = tile_to_vector_length(np.array(rows, np.int32))
        return tiled_rows, _ROUNDING_MODES[self.rounding], self.output_min, self.output_max

    @cached_property
    def kernel_params(self) -> kernels.RescaleParams:
        """The kernels' form, without a bias."""
        return self.pack_with_bias(np.zeros(1, np.int32))

    def __call__(self, sums: Array) -> Array:
        """Requantize int32 or int64 `sums`. Per-channel parameters apply along the last axis."""
        output = np.empty(sums.shape, self.dtype)
        flat_sums = np.ascontiguousarray(sums).reshape(-1)
        kernels.rescale_sums(flat_sums, self.kernel_params, output.reshape(-1))
        return output
