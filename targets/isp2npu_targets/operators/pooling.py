"""MaxPool and AveragePool over two spatial axes. The output has the input's scale."""

from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any, Self, override

import numpy as np

from isp2npu.graph.window import WindowAxis, compute_window_axes
from isp2npu.support.typing import Array
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.memory_layout import TO_NCHW, TO_NHWC
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.rescale import check_accumulator_bound
from isp2npu_targets.operators.tosa_graph.builder import Operand, make_scalar
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import CHANNELS_LAST, PermutedTensor
from isp2npu_targets.operators.tosa_graph.window import crop_to_windows, get_strides

_RECIPROCAL_BITS = 30
"""The precision of the reciprocal by which TOSA's AVG_POOL2D divides."""


@register_operator("MaxPool")
@dataclass(frozen=True)
class MaxPool(IntegerOperator):
    """TOSA's MAX_POOL2D."""

    attrs: dict[str, Any]

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        return cls(context.layer.attrs)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return 0

    @override
    def __call__(self, x: Array) -> Array:
        axes = compute_window_axes("MaxPool", self.attrs, x.shape[2:])
        maxima = _reduce_windows(np.maximum, x.transpose(TO_NHWC), axes, np.iinfo(x.dtype).min)
        return maxima.transpose(TO_NCHW)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, source = context.builder, context.only_input
        axes = compute_window_axes("MaxPool", self.attrs, source.shape[2:])
        x, pads = crop_to_windows(builder, source.transpose_to(builder, CHANNELS_LAST), axes)
        shape = [context.output_shape[axis] for axis in CHANNELS_LAST]
        attrs = [axis.kernel for axis in axes], get_strides(axes), pads, builder.propagate_nan
        output = builder.add_operator("MAX_POOL2D", [x], shape, 8, *attrs)
        return PermutedTensor(output, CHANNELS_LAST)


@register_operator("AveragePool")
@dataclass(frozen=True)
class AveragePool(IntegerOperator):
    """TOSA's AVG_POOL2D, preceded by an explicit PAD if `count_include_pad` is set.

    TOSA fixes its division, so of the profile's `[arithmetic]` only `accumulator_bits` applies.
    """

    attrs: dict[str, Any]
    zero_point: int

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        bound = cls.compute_accumulator_bound(context, prod(context.layer.attrs["kernel_shape"]))
        check_accumulator_bound(bound, context.arithmetic.accumulator_bits)
        return cls(context.layer.attrs, context.input_params[0].zero_point)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return term_count * context.input_magnitudes[0]

    @override
    def __call__(self, x: Array) -> Array:
        axes = compute_window_axes("AveragePool", self.attrs, x.shape[2:])
        accumulator_dtype = np.int32 if x.dtype == np.int8 else np.int64
        centered = x.transpose(TO_NHWC).astype(accumulator_dtype) - self.zero_point
        sums = _reduce_windows(np.add, centered, axes, 0)
        includes_padding = self.attrs.get("count_include_pad", 0)
        counts = np.outer(*(axis.count_pool_elements(includes_padding) for axis in axes))[..., None]
        # This is reciprocal_scale of the TOSA specification.
        count_bits = np.frexp(counts - 1)[1].astype(np.int64)
        multiplier = (((1 << _RECIPROCAL_BITS) + 1) << count_bits) // counts
        shift = _RECIPROCAL_BITS + count_bits
        means = ((sums * multiplier + (1 << (shift - 1))) >> shift) + self.zero_point
        bounds = np.iinfo(x.dtype)
        return means.clip(bounds.min, bounds.max).astype(x.dtype).transpose(TO_NCHW)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, source = context.builder, context.only_input
        axes = compute_window_axes("AveragePool", self.attrs, source.shape[2:])
        x, pads = crop_to_windows(builder, source.transpose_to(builder, CHANNELS_LAST), axes)
        if self.attrs.get("count_include_pad"):
            counted_pads = [
                (axis.pad_before, max(min(axis.pad_after, axis.declared_pad_after), 0))
                for axis in axes
            ]
            x = builder.pad(x, [(0, 0), *counted_pads, (0, 0)], self.zero_point)
            pads = (np.array(pads) - np.ravel(counted_pads)).tolist()
        inputs: list[Operand] = [x, make_scalar(self.zero_point), make_scalar(self.zero_point)]
        shape = [context.output_shape[axis] for axis in CHANNELS_LAST]
        attrs = [axis.kernel for axis in axes], get_strides(axes), pads, builder.int32_type
        output = builder.add_operator("AVG_POOL2D", inputs, shape, 8, *attrs)
        return PermutedTensor(output, CHANNELS_LAST)


def _reduce_windows(
    combine: np.ufunc, pixels: Array, axes: tuple[WindowAxis, ...], fill_value: int
) -> Array:
    """Reduce each window of the NHWC array `pixels` with `combine`, one axis at a time."""
    vertical, horizontal = axes
    if any(axis.pad_before or axis.pad_after > 0 for axis in axes):
        height, width = (axis.pad_before + axis.size + max(axis.pad_after, 0) for axis in axes)
        padded = np.full((len(pixels), height, width, pixels.shape[3]), fill_value, pixels.dtype)
        interior = padded[:, vertical.pad_before :, horizontal.pad_before :]
        interior[:, : vertical.size, : horizontal.size] = pixels
        pixels = padded
    row_taps = (
        pixels[:, tap :: vertical.stride][:, : vertical.output_size]
        for tap in range(vertical.kernel)
    )
    rows = reduce(combine, row_taps)
    column_taps = (
        rows[:, :, tap :: horizontal.stride][:, :, : horizontal.output_size]
        for tap in range(horizontal.kernel)
    )
    return reduce(combine, column_taps)
