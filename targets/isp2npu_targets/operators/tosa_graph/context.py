"""What an operator's `emit_tosa` method receives."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from isp2npu.support.typing import Array, Shape
from isp2npu_targets.operators.tosa_graph.builder import Tensor, TosaBuilder
from isp2npu_targets.operators.tosa_graph.layout import PermutedTensor, emit_reshape


@dataclass(frozen=True)
class TosaContext:
    """The inputs for emitting one layer.

    Attributes:
        builder: The TOSA graph to add operators to.
        inputs: The layer's data inputs, without empty tensors. An array is a quantized constant.
        operands: The values of the layer's operands at the emitted input size.
        output_shape: The shape of the layer's output, with the ONNX graph's axes.
    """

    builder: TosaBuilder
    inputs: Sequence[PermutedTensor | Array]
    operands: Sequence[Array | None]
    output_shape: Shape

    @property
    def only_input(self) -> PermutedTensor:
        """The data input of an operator that has exactly one."""
        (x,) = self.inputs
        assert isinstance(x, PermutedTensor)
        return x

    def get_operand(self, index: int) -> Array | None:
        """Return the operand at `index`, or None if the node omits it."""
        return self.operands[index] if index < len(self.operands) else None

    def align_inputs(self) -> tuple[list[Tensor], Shape]:
        """Bring all data inputs to the output's rank and to one axis order, for broadcasting.

        Returns:
            The inputs, and their axis order. It is that of the largest input, which is the most
            expensive one to transpose.
        """
        builder, rank = self.builder, len(self.output_shape)

        def expand_shape(shape: Shape) -> Shape:
            return (1,) * (rank - len(shape)) + shape

        inputs = [
            emit_reshape(builder, x, expand_shape(x.shape))
            if isinstance(x, PermutedTensor) and len(x.shape) < rank
            else x
            for x in self.inputs
        ]
        activations = [x for x in inputs if isinstance(x, PermutedTensor)]
        order = max(activations, key=lambda x: prod(x.shape)).order
        tensors = [
            x.transpose_to(builder, order)
            if isinstance(x, PermutedTensor)
            else builder.add_constant(x.reshape(expand_shape(x.shape)).transpose(order))
            for x in inputs
        ]
        return tensors, order
