"""Operators that only copy elements: reshapes, transposes, slices, gathers, Pad and Concat."""

from dataclasses import dataclass
from typing import Any, Self, override

import numpy as np

from isp2npu.graph import data_movement, op_traits
from isp2npu.support.typing import Array
from isp2npu_targets.ir import Layer
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.memory_layout import TO_NCHW, TO_NHWC, apply_channels_last
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor, emit_movement_step

_MAX_FILL_MAGNITUDE = 1e20
"""Saturates any quantized type, yet stays within float32's range when divided by a scale."""


def get_fill_value(layer: Layer) -> float:
    """Return the finite real value that a Pad layer pads with, and 0 for any other layer."""
    value = layer.operands[1] if layer.op == "Pad" and len(layer.operands) > 1 else None
    if isinstance(value, np.ndarray) and value.size:
        return float(np.clip(value.item(), -_MAX_FILL_MAGNITUDE, _MAX_FILL_MAGNITUDE))
    return 0.0


@register_operator(*op_traits.REARRANGEMENT_OPS, "Pad")
@dataclass(frozen=True)
class DataMovement(IntegerOperator):
    """An operator with one data input, run as the steps of `plan_data_movement`.

    Attributes:
        op: The operator type.
        attrs: The ONNX attributes.
        fill_value: The quantized value of constant padding.
    """

    op: str
    attrs: dict[str, Any]
    fill_value: int

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        layer = context.layer
        fill_value = context.output_params.quantize(np.array(get_fill_value(layer)))
        return cls(layer.op, layer.attrs, int(fill_value))

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return 0

    @override
    def __call__(self, x: Array, *operands: Array | None) -> Array:
        for step in data_movement.plan_data_movement(self.op, self.attrs, operands, x.shape):
            match step:
                case data_movement.Reshape(shape):
                    x = x.reshape(shape)
                case data_movement.Permute(axes):
                    x = x.transpose(axes)
                case data_movement.Take(_, range()):
                    x = x[step.as_slice()]
                case data_movement.Take(axis, indices) if x.ndim == 4:
                    x = x.transpose(TO_NHWC).take(indices, TO_NCHW[axis]).transpose(TO_NCHW)
                case data_movement.Take(axis, indices):
                    x = x.take(indices, axis)
                case data_movement.Fill(widths):
                    x = np.pad(x, widths, constant_values=self.fill_value)
        return x

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        x, operands = context.only_input, context.operands
        for step in data_movement.plan_data_movement(self.op, self.attrs, operands, x.shape):
            x = emit_movement_step(context.builder, x, step, self.fill_value)
        return x


@register_operator("Concat")
@dataclass(frozen=True)
class Concat(IntegerOperator):
    """A Concat of inputs that share the output's quantization parameters."""

    axis: int

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        return cls(context.layer.attrs["axis"])

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return 0

    @override
    def __call__(self, *inputs: Array) -> Array:
        axis = TO_NCHW[self.axis] if inputs[0].ndim == 4 else self.axis
        return apply_channels_last(lambda *arrays: np.concatenate(arrays, axis), *inputs)

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        tensors, order = context.align_inputs()
        stored_axis = order.index(self.axis % len(order))
        return PermutedTensor(context.builder.concat(tensors, stored_axis), order)
