"""ArgMax: the index of the maximum along one axis."""

from dataclasses import dataclass
from typing import Self, override

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.support.typing import Array
from isp2npu_targets.ir.layers import INDEX_BITS
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor, emit_reshape


@register_operator("ArgMax")
@dataclass(frozen=True)
class ArgMax(IntegerOperator):
    """TOSA's ARGMAX. Among equal maxima it returns the first index, as onnxruntime does.

    Dequantization is strictly increasing, so the quantized values give the same indices as the
    dequantized ones.

    Attributes:
        axis: The reduced axis, which may be negative.
        keepdims: Whether the output keeps `axis` with size 1.
    """

    axis: int
    keepdims: bool

    @classmethod
    @override
    def get_unsupported_reason(cls, node: gs.Node) -> str | None:
        if node.attrs.get("select_last_index"):
            return "the accelerator's ArgMax does not support select_last_index = 1"
        return None

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        attrs = context.layer.attrs
        return cls(attrs.get("axis", 0), bool(attrs.get("keepdims", 1)))

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return 0

    @override
    def __call__(self, x: Array) -> Array:
        indices = np.asarray(np.argmax(x, self.axis), np.int64)
        return np.expand_dims(indices, self.axis) if self.keepdims else indices

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        builder, x = context.builder, context.only_input
        stored_axis, stored_shape = x.get_stored_axis(self.axis), x.tensor.shape
        leading_sizes, trailing_sizes = stored_shape[:stored_axis], stored_shape[stored_axis + 1 :]
        shape, attrs = (*leading_sizes, *trailing_sizes), (stored_axis, builder.propagate_nan)
        indices = builder.add_operator("ARGMAX", [x.tensor], shape, INDEX_BITS, *attrs)
        # ARGMAX removes the axis. Restoring it makes the input's axis order valid for the output.
        indices = builder.reshape(indices, (*leading_sizes, 1, *trailing_sizes))
        return emit_reshape(builder, PermutedTensor(indices, x.order), context.output_shape)
