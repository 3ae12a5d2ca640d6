"""Lookup tables, which implement every nonlinear function of one tensor."""

from dataclasses import dataclass
from typing import Self, override

import numpy as np

from isp2npu.graph import op_traits
from isp2npu.support.typing import Array
from isp2npu_targets.ir import ConstraintError
from isp2npu_targets.operators import kernels
from isp2npu_targets.operators.base import IntegerOperator, LoweringContext
from isp2npu_targets.operators.memory_layout import apply_channels_last, flatten_for_kernel
from isp2npu_targets.operators.registry import register_operator
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor


@register_operator(op_traits.TABLE)
@dataclass(frozen=True)
class LookupTable(IntegerOperator):
    """A table with one entry for each quantized input value, without interpolation.

    Attributes:
        entries: The outputs, indexed by the input reinterpreted as unsigned.
    """

    entries: Array

    @classmethod
    @override
    def lower(cls, context: LoweringContext) -> Self:
        if context.layer.table is None:
            raise ConstraintError("the lookup table has no entries")
        return cls(context.layer.table.copy())

    @classmethod
    @override
    def compute_accumulator_bound(cls, context: LoweringContext, term_count: int = 1) -> int:
        return 0

    @override
    def __call__(self, x: Array) -> Array:
        return apply_channels_last(self._look_up_entries, x)

    def _look_up_entries(self, x: Array) -> Array:
        output = np.empty(x.shape, self.entries.dtype)
        indices = flatten_for_kernel(x).view(f"u{x.itemsize}")
        kernels.look_up_entries(indices, self.entries, output.reshape(-1))
        return output

    @override
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        # TOSA's first entry is for the input -128.
        x, entries = context.only_input, np.roll(self.entries, 128)
        return PermutedTensor(context.builder.apply_table(x.tensor, entries), x.order)
