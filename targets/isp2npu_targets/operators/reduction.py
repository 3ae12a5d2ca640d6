"""Reductions over entire axes: the sum, the mean and the maximum, including the global pools."""

from dataclasses import dataclass
from functools import cache
from math import prod
from typing import Any, Self, override

import numpy as np

from isp2npu.graph import op_traits
from isp2npu.graph.data_movement import get_reduced_axes
from isp2npu.support.typing import Array
from isp2npu_targets.operators import kernels
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext, RescaleFactory
from isp2npu_targets.operators.memory_layout import TO_NHWC, flatten_for_kernel
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.rescale import Rescale
from isp2npu_targets.operators.tosa_graph.builder import Operand, Tensor, TosaBuilder, make_scalar
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import CHANNELS_LAST, PermutedTensor, emit_reshape
from isp2npu_targets.operators.tosa_graph.sums import emit_reduce_sum

_MAX_SUM_KERNEL_SIZE = 64
"""The largest side of the depthwise kernel that computes a spatial sum in TOSA."""


@register_operator(*op_traits.MAX_REDUCTION_OPS)
@dataclass(frozen=True)
class MaxReduction(IntegerOperator):
    """A ReduceMax or GlobalMaxPool. The output has the input's quantization parameters."""

    op: str
    attrs: dict[str, Any]

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        return cls(context.layer.op, context.layer.attrs)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return 0

    @override
    def __call__(self, x: Array, axes_operand: Array | None = None) -> Array:
        axes, keepdims = get_reduced_axes(self.op, self.attrs, axes_operand, x.ndim)
        return np.asarray(x.max(axes, keepdims=True) if keepdims else x.max(axes))

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, x = context.builder, context.only_input
        axes, _ = get_reduced_axes(self.op, self.attrs, context.get_operand(0), len(x.shape))
        maxima = x.tensor
        for axis in axes:
            maxima = builder.reduce("REDUCE_MAX", maxima, x.get_stored_axis(axis))
        return emit_reshape(builder, PermutedTensor(maxima, x.order), context.output_shape)


@register_operator(*op_traits.SUM_REDUCTION_OPS)
@dataclass(frozen=True)
class SumReduction(IntegerOperator):
    """A ReduceSum, ReduceMean or GlobalAveragePool. A mean's division is part of the rescale.

    Attributes:
        op: The operator type.
        attrs: The ONNX attributes.
        zero_point: The input's zero point.
        create_rescale: Takes the number of elements in each sum.
    """

    op: str
    attrs: dict[str, Any]
    zero_point: int
    create_rescale: RescaleFactory

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        layer, (params,) = context.layer, context.input_params

        @cache
        def create_rescale(term_count: int) -> Rescale:
            divisor = 1 if layer.op == "ReduceSum" else term_count
            bound = cls.compute_accumulator_bound(context, term_count)
            return context.create_rescale(params.scale / divisor, bound)

        return cls(layer.op, layer.attrs, params.zero_point, create_rescale)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return term_count * context.input_magnitudes[0]

    @override
    def __call__(self, x: Array, axes_operand: Array | None = None) -> Array:
        axes, keepdims = get_reduced_axes(self.op, self.attrs, axes_operand, x.ndim)
        term_count = prod(x.shape[axis] for axis in axes)
        rescale = self.create_rescale(term_count)
        if x.ndim == 4 and axes == (2, 3) and x.dtype == np.int8:
            batch_size, channel_count = x.shape[:2]
            pixels = flatten_for_kernel(x.transpose(TO_NHWC)).reshape(batch_size, -1, channel_count)
            sums: Array = np.zeros((batch_size, channel_count), np.int32)
            kernels.add_rows(pixels, sums)
        else:
            sums = np.asarray(x.sum(axes, np.int64))
        if keepdims:
            sums = np.expand_dims(sums, axes)
        return rescale(np.asarray(sums - term_count * self.zero_point))

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, x = context.builder, context.only_input
        axes, _ = get_reduced_axes(self.op, self.attrs, context.get_operand(0), len(x.shape))
        order = x.order
        if len(order) == 4 and axes == (2, 3):
            order = CHANNELS_LAST
            sums = self._emit_partial_spatial_sums(builder, x.transpose_to(builder, order))
        else:
            sums = builder.widen(x.tensor, self.zero_point)
        for axis in axes:
            sums = emit_reduce_sum(builder, sums, order.index(axis))
        output = builder.rescale(sums, self.create_rescale(prod(x.shape[axis] for axis in axes)))
        return emit_reshape(builder, PermutedTensor(output, order), context.output_shape)

    def _emit_partial_spatial_sums(self, builder: TosaBuilder, x: Tensor) -> Tensor:
        """Sum the NHWC tensor `x` with a depthwise kernel of ones, which avoids widening it first.

        The result has one row. It has several columns if `x` is larger than the largest kernel.
        """
        batch_size, kernel_height, kernel_width, channel_count = x.shape
        if max(kernel_height, kernel_width) > _MAX_SUM_KERNEL_SIZE:
            pixel_count, heights = kernel_height * kernel_width, range(1, _MAX_SUM_KERNEL_SIZE + 1)
            kernel_height = max(height for height in heights if pixel_count % height == 0)
            kernel_width = 1
            x = builder.reshape(
                x, (batch_size, kernel_height, pixel_count // kernel_height, channel_count)
            )
        inputs: list[Operand] = [
            x,
            np.ones((kernel_height, kernel_width, channel_count, 1), np.int8),
            np.zeros(channel_count, np.int32),
            make_scalar(self.zero_point),
            make_scalar(0),
        ]
        shape = (batch_size, 1, x.shape[2] - kernel_width + 1, channel_count)
        pads, strides, dilations = [0] * 4, [1, 1], [1, 1]
        return builder.convolve("DEPTHWISE_CONV2D", inputs, shape, pads, strides, dilations)
