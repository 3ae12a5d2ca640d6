"""Operators with weights: dense, grouped, depthwise, dilated and transposed Conv, and Gemm."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import prod
from typing import Any, Self, override

import numpy as np

from isp2npu.graph import op_traits
from isp2npu.graph.window import WindowAxis, compute_window_axes
from isp2npu.support import threads
from isp2npu.support.typing import Array, Shape
from isp2npu_targets.ir import ConstraintError, QuantizedWeights
from isp2npu_targets.operators import kernels
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.convolution_plan import (
    ConvolutionPlan,
    pack_dense_weights,
    pack_depthwise_weights,
    plan_convolution,
)
from isp2npu_targets.operators.dot_product import TILE_PIXELS
from isp2npu_targets.operators.memory_layout import TO_NCHW, TO_NHWC
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.rescale import Rescale
from isp2npu_targets.operators.tosa_graph.builder import Operand, Tensor, TosaBuilder, make_scalar
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import CHANNELS_LAST, PermutedTensor
from isp2npu_targets.operators.tosa_graph.window import crop_to_windows, get_strides

_MIN_THREADED_COST = 400_000
"""In rescaled outputs. A cheaper convolution finishes before another thread would wake."""
_MACS_PER_RESCALE = 50
"""The approximate number of multiply-adds that take as long as rescaling one output."""
_BLOCK_ACCUMULATORS = 6144
"""The size of a block of outputs. Larger blocks reuse weights more, but need more cache."""
_MIN_BLOCK_TILES = 4
"""The minimum length of a block, in tiles of pixels, for layers with many channels."""
_MAX_CACHED_PLANS = 5
"""For inputs of varying shape. More plans cost memory, and fewer cost recomputation."""

_INT32 = np.iinfo(np.int32)
_IDENTITY_RESCALE = Rescale(
    multiplier=np.full(1, 2, np.int32),
    shift=np.ones(1, np.int32),
    rounding="half-up",
    zero_point=0,
    output_min=_INT32.min,
    output_max=_INT32.max,
    dtype=np.dtype(np.int32),
)


@register_operator(*op_traits.WEIGHTED_OPS)
@dataclass(frozen=True)
class Convolution(IntegerOperator):
    """A Conv or ConvTranspose, or a Gemm as a 1 x 1 convolution.

    Attributes:
        op: The operator type.
        attrs: The ONNX attributes.
        filters: int8, as [output channels, input channels per group, rows, columns].
        bias: int32, in the accumulator's scale.
        groups: The number of groups.
        zero_point: The input's zero point. A depthwise convolution may have one for each channel.
        rescale: From the accumulator to the output.
    """

    op: str
    attrs: dict[str, Any]
    filters: Array
    bias: Array
    groups: int
    zero_point: Array | int
    rescale: Rescale
    _plans: dict[Shape, ConvolutionPlan] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        layer, weights, (params,) = context.layer, _get_weights(context), context.input_params
        rescale = context.create_rescale(
            params.scale * weights.scales.astype(np.float64), cls.compute_accumulator_bound(context)
        )
        filters, bias = weights.filters, weights.bias
        return cls(layer.op, layer.attrs, filters, bias, layer.groups, params.zero_point, rescale)

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> Array:
        """Return each filter's L1 norm times the largest input magnitude, plus the bias.

        Raises:
            ConstraintError: The sum over one byte of the input can overflow the kernels' int32.
        """
        weights = _get_weights(context)
        l1_norms = np.abs(weights.filters, dtype=np.int16).sum((1, 2, 3), np.int64)
        if l1_norms.max() * 255 > _INT32.max:
            raise ConstraintError("the weights of one output channel add up to more than 2 ** 23")
        return l1_norms * context.input_magnitudes[0] + np.abs(weights.bias.astype(np.int64))

    @property
    def is_depthwise(self) -> bool:
        """Whether there are several groups, each with one input channel."""
        return self.groups > 1 and self.filters.shape[1] == 1

    @cached_property
    def group_convolutions(self) -> list[Convolution]:
        """One dense convolution for each group."""

        def select_group(values: Array, group: int) -> Array:
            return values if len(values) == 1 else np.split(values, self.groups)[group]

        return [
            replace(
                self,
                filters=select_group(self.filters, group),
                bias=select_group(self.bias, group),
                groups=1,
                rescale=replace(
                    self.rescale,
                    multiplier=select_group(self.rescale.multiplier, group),
                    shift=select_group(self.rescale.shift, group),
                ),
            )
            for group in range(self.groups)
        ]

    def _compute_window_axes(self, nhwc_shape: Shape) -> tuple[WindowAxis, ...]:
        return compute_window_axes(self.op, self.attrs, nhwc_shape[1:3], self.filters.shape[2:])

    @override
    def __call__(self, x: Array) -> Array:
        pixels = x[:, None, None] if self.op == "Gemm" else x.transpose(TO_NHWC)
        output = self._convolve_int8(pixels) if x.dtype == np.int8 else self._convolve_int16(pixels)
        return output[:, 0, 0] if self.op == "Gemm" else output.transpose(TO_NCHW)

    def _convolve_int16(self, pixels: Array) -> Array:
        """Convolve the high and low bytes separately, so that no partial sum exceeds 32 bits."""
        high_byte, low_byte = self._byte_convolutions
        sums = high_byte._convolve_int8((pixels >> 8).astype(np.int8)).astype(np.int64) << 8
        sums += low_byte._convolve_int8((pixels ^ 128).astype(np.int8))
        return self.rescale(sums + self.bias)

    @cached_property
    def _byte_convolutions(self) -> list[Convolution]:
        """For the signed high byte and the unsigned low byte. They return raw accumulators."""
        zero_bias = np.zeros_like(self.bias)
        return [
            replace(self, bias=zero_bias, zero_point=zero_point, rescale=_IDENTITY_RESCALE)
            for zero_point in (0, -128)
        ]

    def _convolve_int8(self, pixels: Array) -> Array:
        out_channels = len(self.filters)
        if self.is_depthwise and out_channels > self.groups:
            pixels = pixels.repeat(out_channels // self.groups, axis=3)
        elif self.groups > 1 and not self.is_depthwise:
            groups = zip(self.group_convolutions, np.split(pixels, self.groups, 3), strict=True)
            return np.concatenate([group._convolve_int8(part) for group, part in groups], 3)
        plan = self._get_plan(pixels.shape)
        output = np.empty(plan.output_shape, self.rescale.dtype)
        self._run_kernel(_stage_input(pixels, plan), plan, output)
        return output

    def _run_kernel(self, staged: Array, plan: ConvolutionPlan, output: Array) -> None:
        """Fill `output`, on several threads if that is faster."""
        out_channels = len(self.filters)
        arguments: list[object] = [staged, plan.window_starts, plan.tap_offsets, self._weights]
        kernel: Callable[..., None]
        if self.is_depthwise:
            kernel, task_count = kernels.convolve_depthwise, plan.window_starts.size
            arguments += [self._rescale_params, output.reshape(task_count, -1)]
        else:
            tile_count = max(_BLOCK_ACCUMULATORS // (TILE_PIXELS * out_channels), _MIN_BLOCK_TILES)
            block_size = TILE_PIXELS * tile_count
            kernel, task_count = kernels.convolve_dense, -(-prod(output.shape[:3]) // block_size)
            arguments += [out_channels, block_size, self._rescale_params, output.reshape(-1)]
        cost = output.size * (1 + self.filters[0].size // _MACS_PER_RESCALE)
        if task_count > 1 and cost > _MIN_THREADED_COST:
            threads.run_partitioned(lambda start, end: kernel(start, end, *arguments), task_count)
        else:
            kernel(0, task_count, *arguments)

    def _get_plan(self, input_shape: Shape) -> ConvolutionPlan:
        plan = self._plans.get(input_shape)
        if plan is None:
            axes = self._compute_window_axes(input_shape)
            plan = plan_convolution(
                input_shape, self.filters.shape, axes, self.zero_point, self.is_depthwise
            )
            if len(self._plans) >= _MAX_CACHED_PLANS:
                self._plans.clear()
            self._plans[input_shape] = plan
        return plan

    @cached_property
    def _rescale_params(self) -> kernels.RescaleParams:
        return self.rescale.pack_with_bias(self.bias)

    @cached_property
    def _weights(self) -> Array:
        """The filters, packed for the kernel."""
        if self.is_depthwise:
            return pack_depthwise_weights(self.filters)
        return pack_dense_weights(self.filters, self.attrs.get("dilations", (1, 1))[1])

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, x, shape = context.builder, context.only_input, context.output_shape
        if self.op == "Gemm":
            rows = builder.reshape(x.transpose_to(builder, (0, 1)), (1, shape[0], 1, x.shape[1]))
            return PermutedTensor.wrap(builder.reshape(self._emit_nhwc(builder, rows), shape))
        output = self._emit_nhwc(builder, x.transpose_to(builder, CHANNELS_LAST))
        return PermutedTensor(output, CHANNELS_LAST)

    def _emit_nhwc(self, builder: TosaBuilder, x: Tensor) -> Tensor:
        is_transposed, in_channels = self.op == "ConvTranspose", x.shape[3]
        if self.groups > 1 and (is_transposed or not self.is_depthwise):
            # TOSA has no grouped convolution.
            group_size = in_channels // self.groups
            group_outputs = [
                group._emit_nhwc(builder, builder.slice(x, 3, index * group_size, group_size))
                for index, group in enumerate(self.group_convolutions)
            ]
            return builder.concat(group_outputs, 3)
        axes = self._compute_window_axes(x.shape)
        if is_transposed:
            return self._emit_transposed(builder, x, axes)
        op, weights = "CONV2D", self.filters.transpose(TO_NHWC)
        if self.is_depthwise:
            op = "DEPTHWISE_CONV2D"
            weights = weights.transpose(1, 2, 0, 3).reshape(*weights.shape[1:3], in_channels, -1)
        shape = (x.shape[0], *(axis.output_size for axis in axes), len(self.filters))
        x, pads = crop_to_windows(builder, x, axes)
        inputs, dilations = self._list_tosa_inputs(x, weights), [axis.dilation for axis in axes]
        sums = builder.convolve(op, inputs, shape, pads, get_strides(axes), dilations)
        return builder.rescale(sums, self.rescale)

    def _emit_transposed(
        self, builder: TosaBuilder, x: Tensor, axes: Sequence[WindowAxis]
    ) -> Tensor:
        (vertical, horizontal), out_channels = axes, len(self.filters)
        # TRANSPOSE_CONV2D has no dilation, so zeros are inserted between the taps.
        weights = np.zeros((out_channels, vertical.span, horizontal.span, x.shape[3]), np.int8)
        flipped_filters = self.filters.transpose(TO_NHWC)[:, ::-1, ::-1]
        weights[:, :: vertical.dilation, :: horizontal.dilation] = flipped_filters
        # TOSA crops less than a kernel from each edge, so any more is sliced off afterwards.
        uncropped_sizes = [
            axis.output_size + max(-axis.pad_before, 0) + max(-axis.pad_after, 0) for axis in axes
        ]
        pads = [
            max(pad, 0) + 1 - axis.span
            for axis in axes
            for pad in (axis.pad_before, axis.pad_after)
        ]
        inputs, strides = self._list_tosa_inputs(x, weights), [axis.spacing for axis in axes]
        shape = (x.shape[0], *uncropped_sizes, out_channels)
        sums = builder.convolve("TRANSPOSE_CONV2D", inputs, shape, pads, strides)
        output = builder.rescale(sums, self.rescale)
        for stored_axis, axis in enumerate(axes, 1):
            output = builder.slice(output, stored_axis, max(-axis.pad_before, 0), axis.output_size)
        return output

    def _list_tosa_inputs(self, x: Tensor, weights: Array) -> list[Operand]:
        return [x, weights, self.bias, make_scalar(self.zero_point), make_scalar(0)]


def _get_weights(context: LoweringContext) -> QuantizedWeights:
    if context.layer.weights is None:
        raise ConstraintError("the layer has no quantized weights")
    return context.layer.weights


def _stage_input(pixels: Array, plan: ConvolutionPlan) -> Array:
    """Return the flat, padded and centered int16 copy of `pixels` that the kernels read."""
    # The last pair of a run of odd length reads one element past it, with a weight of zero.
    staged = (np.zeros if plan.has_padding else np.empty)(prod(plan.staged_shape) + 1, np.int16)
    kernels.stage_input(
        np.ascontiguousarray(pixels).reshape(*pixels.shape[:2], -1),
        plan.zero_points,
        plan.row_indices,
        plan.column_runs,
        pixels.shape[3],
        staged[:-1].reshape(plan.staged_shape),
    )
    return staged
