"""Nearest and linear Resize, and the range of TOSA's RESIZE at level 8K."""

from dataclasses import dataclass
from functools import cache
from math import gcd, prod
from typing import Any, NamedTuple, Self, override

import numpy as np

from isp2npu.graph.resize import AxisSampling, compute_axis_samplings, is_linear
from isp2npu.metadata import Code
from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext, RescaleFactory
from isp2npu_targets.operators.data_movement import DataMovement
from isp2npu_targets.operators.memory_layout import TO_NHWC
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.rescale import Rescale
from isp2npu_targets.operators.tosa_graph.builder import Operand, TosaBuilder
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import CHANNELS_LAST, PermutedTensor

_MAX_DENOMINATOR = 2048
_DOWNSCALE_BOUND = 16
_MAX_UPSCALE = 256
_MAX_SIZE = 16383

_PROFILE_LIMITS = (
    f"resize_downscale = {_DOWNSCALE_BOUND}, resize_upscale = {_MAX_UPSCALE}, "
    f"resize_denominator = {_MAX_DENOMINATOR} and resize_size = {_MAX_SIZE} in [limits]"
)
"""The same range, as the fields of a profile."""


@register_operator("Resize")
@dataclass(frozen=True)
class Resize(IntegerOperator):
    """A Resize. The output has the input's quantization parameters.

    Nearest resizing is data movement. Linear resizing applies integer weights to the quantized
    values, zero point included, and divides by the sum of the weights.

    Attributes:
        attrs: The ONNX attributes.
        create_rescale: Takes the sum of the interpolation weights. Only linear resizing uses it.
    """

    attrs: dict[str, Any]
    create_rescale: RescaleFactory

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        unit_params = Code(scale=1, zero_point=0, bits=context.output_params.bits)

        @cache
        def create_rescale(weight_sum: int) -> Rescale:
            bound = cls.compute_accumulator_bound(context, weight_sum)
            return Rescale.from_scales(unit_params, 1 / weight_sum, bound, context.arithmetic)

        return cls(context.layer.attrs, create_rescale)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        """`term_count` is the sum of the interpolation weights."""
        if not is_linear(context.layer.attrs):
            return 0
        return term_count << (context.output_params.bits - 1)

    @property
    def _nearest_movement(self) -> DataMovement:
        return DataMovement("Resize", self.attrs, fill_value=0)  # It never pads.

    @override
    def __call__(self, x: Array, *operands: Array | None) -> Array:
        if not is_linear(self.attrs):
            return self._nearest_movement(x, *operands)
        samplings = compute_axis_samplings(self.attrs, operands, x.shape)
        rescale = self.create_rescale(_compute_weight_sum(samplings))
        order = TO_NHWC if x.ndim == 4 else tuple(range(x.ndim))
        sums: Array = x.transpose(order).astype(np.int32 if x.dtype == np.int8 else np.int64)
        for axis, sampling in samplings.items():
            stored_axis = order.index(axis)
            lower_indices, upper_indices, weights = sampling.get_neighbours()
            weights = weights.astype(sums.dtype).reshape(-1, *[1] * (sums.ndim - 1 - stored_axis))
            sums = (
                sums.take(lower_indices, stored_axis) * (sampling.unit - weights)
                + sums.take(upper_indices, stored_axis) * weights
            )
        return rescale(sums).transpose(np.argsort(order))

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, x = context.builder, context.only_input
        samplings = compute_axis_samplings(self.attrs, context.operands, x.shape)
        if not is_linear(self.attrs):
            output = _emit_resize(builder, x, samplings, linear=False)
            return output or self._nearest_movement.emit_tosa(context)
        if not samplings:
            return x
        sums = _emit_resize(builder, x, samplings, linear=True)
        if sums is None:
            raise InputError(
                f"resizing {list(x.shape)} to {list(context.output_shape)} is outside the range of "
                f"RESIZE. For the legalize pass to rewrite it, the profile needs {_PROFILE_LIMITS}"
            )
        rescale = self.create_rescale(_compute_weight_sum(samplings))
        return PermutedTensor(builder.rescale(sums.tensor, rescale), sums.order)


class _TosaResizeAxis(NamedTuple):
    """The parameters of RESIZE for one axis, named as in the TOSA specification."""

    scale_n: int
    scale_d: int
    offset: int
    border: int
    input_size: int
    output_size: int


def _compute_weight_sum(samplings: dict[int, AxisSampling]) -> int:
    return prod(sampling.unit for sampling in samplings.values())


def _emit_resize(
    builder: TosaBuilder, x: PermutedTensor, samplings: dict[int, AxisSampling], linear: bool
) -> PermutedTensor | None:
    """Emit a RESIZE of the axes in `samplings`.

    Returns:
        int32 weighted sums if `linear`, otherwise int8 values. None if RESIZE cannot express
        the samplings; nothing is emitted then.
    """
    orders = (CHANNELS_LAST, (0, 1, 2, 3))
    order = next((order for order in orders if samplings.keys() <= set(order[1:3])), None)
    if len(x.shape) != 4 or order is None or not samplings:
        return None
    axes = []
    for axis in order[1:3]:
        identity = AxisSampling(x.shape[axis], x.shape[axis], 1, 0, 1)
        parameters = _compute_tosa_parameters(samplings.get(axis, identity), linear)
        if parameters is None:
            return None
        axes.append(parameters)
    vertical, horizontal = axes
    tensor = builder.slice(x.transpose_to(builder, order), 1, 0, vertical.input_size)
    tensor = builder.slice(tensor, 2, 0, horizontal.input_size)
    inputs: list[Operand] = [
        tensor,
        [vertical.scale_n, vertical.scale_d, horizontal.scale_n, horizontal.scale_d],
        [vertical.offset, horizontal.offset],
        [vertical.border, horizontal.border],
    ]
    shape = (tensor.shape[0], vertical.output_size, horizontal.output_size, tensor.shape[3])
    bits, mode = 32 if linear else 8, builder.get_resize_mode(linear)
    return PermutedTensor(builder.add_operator("RESIZE", inputs, shape, bits, mode), order)


def _compute_tosa_parameters(sampling: AxisSampling, linear: bool) -> _TosaResizeAxis | None:
    """Return the parameters for one axis, or None if they are outside RESIZE's range."""
    input_size, output_size = sampling.size, sampling.output_size
    scale_n, scale_d, offset = sampling.unit, sampling.step, sampling.offset
    if not linear and output_size > input_size and sampling.is_repetition:
        # The one form of upscaling by an integer factor that every compiler recognizes.
        scale_n, scale_d, offset = 2 * output_size // input_size, 2, 1 - output_size // input_size
    elif not linear:
        divisor = gcd(scale_n, scale_d, offset)
        scale_n, scale_d, offset = scale_n // divisor, scale_d // divisor, offset // divisor
    last_coordinate = (output_size - 1) * scale_d + offset
    # The border has a lower bound, so trailing inputs that no output reads are sliced off.
    input_size = min(input_size, last_coordinate // scale_n + 1 + _DOWNSCALE_BOUND)
    border = last_coordinate - (input_size - 1) * scale_n
    if (
        scale_n <= min(_MAX_DENOMINATOR, _MAX_UPSCALE * scale_d)
        and scale_d < _DOWNSCALE_BOUND * scale_n
        and -scale_n <= offset < _DOWNSCALE_BOUND * scale_n
        and border < scale_n
        and max(input_size, output_size) <= _MAX_SIZE
    ):
        return _TosaResizeAxis(scale_n, scale_d, offset, border, input_size, output_size)
    return None
