"""The interface that every integer operator implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import onnx_graphsurgeon as gs

from isp2npu.config.profile import ArithmeticRules
from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_targets.ir import QuantizedLayer, QuantParamsMap
from isp2npu_targets.operators.rescale import Rescale
from isp2npu_targets.operators.tosa_graph.context import TosaContext
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor

type RescaleFactory = Callable[[int], Rescale]
"""Creates the rescale for a number of summed terms that is known only with the input's shape.
It raises `ConstraintError` if a sum of that length can overflow."""


def get_max_magnitude(params: Code) -> int:
    """Return the largest distance of a quantized value from the zero point of `params`."""
    return max(abs(bound - params.zero_point) for bound in params.bounds)


@dataclass(frozen=True)
class LoweringContext:
    """The inputs of a lowering.

    Attributes:
        layer: The layer to lower.
        quant_params: The quantization parameters of the graph's tensors.
        arithmetic: The profile's accumulator, multiplier and rounding rules.
    """

    layer: QuantizedLayer
    quant_params: QuantParamsMap
    arithmetic: ArithmeticRules

    @property
    def input_params(self) -> list[Code]:
        """The quantization parameters of each data input."""
        return [self.quant_params[name] for name in self.layer.inputs]

    @property
    def input_magnitudes(self) -> list[int]:
        """The largest magnitude of each data input, after its zero point is subtracted."""
        return [get_max_magnitude(params) for params in self.input_params]

    @property
    def output_params(self) -> Code:
        """The quantization parameters of the output. An index output has none."""
        return self.quant_params[self.layer.output]

    def create_rescale(self, accumulator_scale: Array | float, bound: Array | int) -> Rescale:
        """Create the rescale from the accumulator to the output, with the fused activation.

        Args:
            accumulator_scale: The real value of one unit of the accumulator.
            bound: The result of `IntegerOperator.compute_accumulator_bound`.

        Raises:
            ConstraintError: `bound` overflows the profile's accumulator, or the profile's
                multiplier and shift cannot express the ratio of the scales.
        """
        return Rescale.from_scales(
            self.output_params, accumulator_scale, bound, self.arithmetic, self.layer.clamp
        )


class IntegerOperator(ABC):
    """A layer in integer arithmetic: data for the emitters, and a callable for the emulator.

    A subclass is a frozen dataclass, registered with `registry.register_operator`.
    """

    @classmethod
    def get_unsupported_reason(cls, node: gs.Node) -> str | None:
        """Return why `node` is a variant that only the host can run, or None if it is not."""
        return None

    @classmethod
    @abstractmethod
    def lower(cls, context: LoweringContext) -> Self:
        """Compute the integer parameters of `context.layer`.

        Raises:
            ConstraintError: The profile's arithmetic cannot run the layer.
        """

    @classmethod
    @abstractmethod
    def compute_accumulator_bound(
        cls, context: LoweringContext, term_count: int = 1
    ) -> Array | int:
        """Return the largest accumulator magnitude for any input, or 0 without an accumulator.

        Args:
            context: The layer and its quantization parameters.
            term_count: The number of summed terms, where that depends on the input's shape.

        Returns:
            One bound, or one for each output channel.
        """

    @abstractmethod
    def __call__(self, *arguments: Any, **keywords: Any) -> Array:
        """Compute the quantized output from the quantized data inputs, followed by the operands.

        Arrays have the ONNX graph's axes. Feature maps are channels-last in memory. An operator
        with `Trait.INDEX_OUTPUT` returns int64 indices, as in ONNX.
        """

    @abstractmethod
    def emit_tosa(self, context: TosaContext) -> PermutedTensor:
        """Add TOSA operators that compute exactly what `__call__` does. Indices are int32.

        Raises:
            InputError: TOSA cannot express this layer. The caller adds the layer's name.
        """
