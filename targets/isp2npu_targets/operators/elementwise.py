"""Elementwise operators: Add, Sub, Mul, Max, Min, PRelu, and a Relu or Clip that is not fused.

The TOSA forms are those that Vela fuses into int8 operations. TOSA's integer ADD, SUB, MAXIMUM and
MINIMUM take int32, and Vela fuses a RESCALE on each input and one on the output into the
operation. Without that, Ethos-U55 needs six passes for an ADD, and cannot run MAXIMUM or MINIMUM.
"""

from dataclasses import dataclass, replace
from functools import reduce
from typing import Self, override

import numpy as np

from isp2npu.graph import op_traits
from isp2npu.support.typing import Array
from isp2npu_targets.ir import ConstraintError
from isp2npu_targets.operators import kernels
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.memory_layout import apply_channels_last, flatten_for_kernel
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.rescale import MIN_VECTOR_LENGTH, Rescale
from isp2npu_targets.operators.tosa_graph.builder import Tensor, TosaBuilder
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor

_ADD_HEADROOM_BITS = 2
"""One bit for subtracting a zero point, and one for the carry of the sum."""
_MAX_UNIT_SLOPE = 1 << 15
"""The largest quantized slope that may represent 1.0 in a PRelu."""


@register_operator(*op_traits.CLAMP_OPS)
@dataclass(frozen=True)
class Requantize(IntegerOperator):
    """A Relu or Clip that is not fused: a change of scale whose saturation does the clamping."""

    zero_point: int
    rescale: Rescale

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        (params,), bound = context.input_params, cls.compute_accumulator_bound(context)
        return cls(params.zero_point, context.create_rescale(params.scale, bound))

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return context.input_magnitudes[0]

    @override
    def __call__(self, x: Array) -> Array:
        return apply_channels_last(self.rescale, x.astype(np.int32) - self.zero_point)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, x = context.builder, context.only_input
        centered = builder.widen(x.tensor, self.zero_point)
        return PermutedTensor(builder.rescale(centered, self.rescale), x.order)


@register_operator("Add", "Sub")
@dataclass(frozen=True)
class WeightedSum(IntegerOperator):
    """An Add or Sub: both inputs are brought to one finer scale, added, and rescaled once.

    TFLite's quantized ADD has the same structure. Here the gains are integers, so the inputs are
    not rounded before the addition.

    Attributes:
        zero_points: The zero point of each input.
        gains: The multiplier of each centered input. The second is negative for a Sub.
        rescale: From the sum to the output.
    """

    zero_points: tuple[int, int]
    gains: tuple[int, int]
    rescale: Rescale

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        params_a, params_b = context.input_params
        accumulator_scale, gains = cls._compute_scale_and_gains(context)
        rescale = context.create_rescale(accumulator_scale, cls.compute_accumulator_bound(context))
        return cls((params_a.zero_point, params_b.zero_point), gains, rescale)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        _, (gain_a, gain_b) = cls._compute_scale_and_gains(context)
        magnitude_a, magnitude_b = context.input_magnitudes
        return gain_a * magnitude_a + abs(gain_b) * magnitude_b

    @staticmethod
    def _compute_scale_and_gains(context: LoweringContext) -> tuple[float, tuple[int, int]]:
        """Choose the accumulator's scale so that the larger gain is a power of two."""
        (params_a, params_b), arithmetic = context.input_params, context.arithmetic
        input_bits = max(params_a.bits, params_b.bits)
        shift = min(
            arithmetic.add_shift,
            min(arithmetic.accumulator_bits, 32) - input_bits - _ADD_HEADROOM_BITS,
            arithmetic.max_shift // 2,
        )
        scale = max(params_a.scale, params_b.scale) / (1 << shift)
        sign = -1 if context.layer.op == "Sub" else 1
        return scale, (round(params_a.scale / scale), sign * round(params_b.scale / scale))

    @override
    def __call__(self, a: Array, b: Array) -> Array:
        (zero_point_a, zero_point_b), (gain_a, gain_b) = self.zero_points, self.gains
        offset = -gain_a * zero_point_a - gain_b * zero_point_b
        return _evaluate_bilinear(a, b, (0, gain_a, gain_b, offset), self.rescale)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, rescale = context.builder, self.rescale
        (a, b), order = context.align_inputs()
        gain_a, gain_b = map(abs, self.gains)
        if gain_a == gain_b and rescale.rounding == "half-up":
            # Ethos-U55 fuses equal gains only below 2 ** 15. They are a power of two, so moving
            # them into the output shift is exact. Double rounding depends on the shift itself.
            rescale = replace(rescale, shift=rescale.shift - (gain_a.bit_length() - 1))
            gain_a = gain_b = 1
        a = builder.widen(a, self.zero_points[0], gain_a)
        b = builder.widen(b, self.zero_points[1], gain_b)
        sums = builder.apply_binary("SUB" if self.gains[1] < 0 else "ADD", a, b)
        return PermutedTensor(builder.rescale(sums, rescale), order)


@register_operator("Mul")
@dataclass(frozen=True)
class Product(IntegerOperator):
    """A Mul: the rescaled product of the two centered inputs."""

    zero_points: tuple[int, int]
    rescale: Rescale

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        (params_a, params_b), bound = context.input_params, cls.compute_accumulator_bound(context)
        rescale = context.create_rescale(params_a.scale * params_b.scale, bound)
        return cls((params_a.zero_point, params_b.zero_point), rescale)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        magnitude_a, magnitude_b = context.input_magnitudes
        return magnitude_a * magnitude_b

    @override
    def __call__(self, a: Array, b: Array) -> Array:
        zero_point_a, zero_point_b = self.zero_points
        coefficients = (1, -zero_point_b, -zero_point_a, zero_point_a * zero_point_b)
        return _evaluate_bilinear(a, b, coefficients, self.rescale)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        (a, b), order = context.align_inputs()
        products = _emit_centered_product(context.builder, a, b, self.zero_points)
        return PermutedTensor(context.builder.rescale(products, self.rescale), order)


@register_operator(*op_traits.MIN_MAX_OPS)
@dataclass(frozen=True)
class MinMax(IntegerOperator):
    """A Max or Min of any number of inputs, which share the output's quantization parameters."""

    is_max: bool

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        return cls(context.layer.op == "Max")

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return 0

    @override
    def __call__(self, *inputs: Array) -> Array:
        return reduce(np.maximum if self.is_max else np.minimum, inputs)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, op = context.builder, "MAXIMUM" if self.is_max else "MINIMUM"

        def combine_pair(a: Tensor, b: Tensor) -> Tensor:
            # Vela needs an int8 result after each pair.
            result = builder.apply_binary(op, builder.widen(a, 0), builder.widen(b, 0))
            return builder.narrow(result)

        tensors, order = context.align_inputs()
        return PermutedTensor(reduce(combine_pair, tensors), order)


@register_operator("PRelu")
@dataclass(frozen=True)
class PRelu(IntegerOperator):
    """A PRelu: negative inputs are multiplied by their slope, and the others by `unit_slope`.

    Attributes:
        zero_point: The input's zero point.
        unit_slope: The value 1.0 in the scale of the slopes.
        rescale: From the product to the output.
    """

    zero_point: int
    unit_slope: int
    rescale: Rescale

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        input_params, slope_params = context.input_params
        unit_slope = 1 / slope_params.scale
        if slope_params.zero_point or not unit_slope.is_integer() or unit_slope > _MAX_UNIT_SLOPE:
            raise ConstraintError(
                "the slopes must have a zero point of 0, and a scale of 1 / N for an integer N of "
                f"at most {_MAX_UNIT_SLOPE}"
            )
        rescale = context.create_rescale(
            input_params.scale * slope_params.scale, cls.compute_accumulator_bound(context)
        )
        return cls(input_params.zero_point, int(unit_slope), rescale)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        input_magnitude, slope_magnitude = context.input_magnitudes
        return input_magnitude * max(slope_magnitude, int(1 / context.input_params[1].scale))

    @override
    def __call__(self, x: Array, slopes: Array) -> Array:
        centered = x.astype(np.int32) - self.zero_point
        products = centered * np.where(centered < 0, slopes, np.int32(self.unit_slope))
        return apply_channels_last(self.rescale, products)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        """Emit a table for the positive inputs plus a product for the negative ones.

        For each element, one of the two terms is the quantized zero, so their sum is exact.
        """
        builder = context.builder
        (x, slopes), order = context.align_inputs()
        positive_outputs = self(np.arange(-128, 128, dtype=np.int8), np.zeros(1, np.int8))
        quantized_zero = int(positive_outputs[0])
        positive = builder.apply_table(x, positive_outputs)
        negative_inputs = builder.clamp(x, -128, self.zero_point)
        products = _emit_centered_product(builder, negative_inputs, slopes, (self.zero_point, 0))
        negative = builder.rescale(products, self.rescale)
        sums = builder.apply_binary(
            "ADD", builder.widen(positive, quantized_zero), builder.widen(negative, 0)
        )
        return PermutedTensor(builder.narrow(sums), order)


def _evaluate_bilinear(
    a: Array, b: Array, coefficients: kernels.BilinearCoefficients, rescale: Rescale
) -> Array:
    """Rescale the bilinear function of `a` and `b` with `coefficients`, with broadcasting."""
    rank = max(a.ndim, b.ndim)
    a, b = (x.reshape((1,) * (rank - x.ndim) + x.shape) for x in (a, b))
    if a.size < b.size:
        product_gain, gain_a, gain_b, offset = coefficients
        a, b, coefficients = b, a, (product_gain, gain_b, gain_a, offset)

    def run_kernel(larger: Array, smaller: Array) -> Array:
        shape = larger.shape
        if smaller.shape != shape:
            shape = np.broadcast_shapes(shape, smaller.shape)
        if larger.shape != shape:
            larger = np.broadcast_to(larger, shape)
        output, row_count = np.empty(shape, rescale.dtype), 1
        if len(shape) > 2 and smaller.shape == (shape[0], *[1] * (len(shape) - 2), shape[-1]):
            # A gate for each sample and channel is repeated only as far as the kernel needs.
            row_count, repeat_count = shape[0], -(-MIN_VECTOR_LENGTH // shape[-1])
            smaller = smaller.reshape(row_count, 1, -1).repeat(repeat_count, axis=1)
        elif smaller.shape != shape:
            smaller = np.broadcast_to(smaller, shape)
        if output.size:
            larger, smaller = (
                flatten_for_kernel(x).reshape(row_count, -1) for x in (larger, smaller)
            )
            kernels.evaluate_bilinear(
                larger, smaller, coefficients, rescale.kernel_params, output.reshape(row_count, -1)
            )
        return output

    return apply_channels_last(run_kernel, a, b)


def _emit_centered_product(
    builder: TosaBuilder, a: Tensor, b: Tensor, zero_points: tuple[int, int]
) -> Tensor:
    # With int32 inputs, Vela 5.3 would store the product and rescale it in a second pass.
    a = builder.widen(a, zero_points[0], bits=16)
    b = builder.widen(b, zero_points[1], bits=16)
    return builder.apply_binary("MUL", a, b)
