"""One accelerator operator with its quantized parameters, and the parts of its ONNX node."""

from dataclasses import dataclass, field
from math import inf
from typing import Any

import onnx_graphsurgeon as gs

from isp2npu.backend import TableFunction
from isp2npu.graph import edit, op_traits
from isp2npu.metadata import Code
from isp2npu.support.typing import Array

UNCLAMPED = (-inf, inf)
"""The `clamp` of a layer that has no fused activation."""

INDEX_BITS = 32
"""The bit width of an index on the accelerator, as in TOSA. The ONNX graph has int64."""

QuantParamsMap = dict[str, Code]
"""Quantization parameters by tensor name."""


@dataclass(frozen=True)
class QuantizedWeights:
    """The symmetrically quantized weights and the bias of a Conv, ConvTranspose or Gemm.

    Attributes:
        filters: int8, as [output channels, input channels per group, rows, columns] for all three.
        scales: float32: one for each output channel, or one for all.
        bits: The bit width that `filters` fit in.
        bias: int32, with the input's scale times `scales` as its scale.
    """

    filters: Array
    scales: Array
    bits: int
    bias: Array


@dataclass
class Layer:
    """The structure of one accelerator operator, which float and quantized layers have in common.

    Tensors are referenced by name. Their quantization parameters are in a `QuantParamsMap`.

    Attributes:
        name: The name of the ONNX node.
        op: The operator type. A Relu or Clip that is not fused has the type "Clip".
        attrs: The ONNX attributes.
        inputs: The names of the data inputs.
        output: The name of the output, after the fused activation.
        operands: The other inputs, such as shapes and axes. Each is a constant, the name of a
            computed tensor, or None for an omitted optional input.
        clamp: The real-valued bounds of the fused activation.
        constants: The values of those `inputs` that are constant, by name.
    """

    name: str
    op: str
    attrs: dict[str, Any]
    inputs: list[str]
    output: str
    operands: list[Array | str | None] = field(default_factory=list)
    clamp: tuple[float, float] = UNCLAMPED
    constants: dict[str, Array] = field(default_factory=dict)

    @property
    def groups(self) -> int:
        """The ONNX `group` attribute of a convolution, and 1 for other operators."""
        return int(self.attrs.get("group", 1))


@dataclass
class QuantizedLayer(Layer):
    """A layer as the quantizer produces it and a QDQ file stores it. `constants` are quantized.

    Attributes:
        weights: The weights and bias of a weighted operator.
        table: A lookup table's outputs, indexed by the input reinterpreted as unsigned.
        table_function: The function that `table` samples. Files do not store it, so it is set
            only during compilation.
    """

    weights: QuantizedWeights | None = None
    table: Array | None = None
    table_function: TableFunction | None = field(default=None, kw_only=True)


def get_data_inputs(node: gs.Node) -> list[gs.Tensor]:
    """Return the inputs of `node` that are activations, as opposed to weights, shapes or axes."""
    return list(node.inputs if node.op in op_traits.MULTI_INPUT_OPS else node.inputs[:1])


def get_operands(node: gs.Node) -> list[Array | str | None]:
    """Return `Layer.operands`: the inputs that are not data, weights or clamp bounds."""
    if node.op in op_traits.MULTI_INPUT_OPS | op_traits.WEIGHTED_OPS | op_traits.CLAMP_OPS:
        return []
    return [
        tensor.values if isinstance(tensor, gs.Constant) else tensor.name or None
        for tensor in node.inputs[1:]
    ]


def get_clamp_range(node: gs.Node) -> tuple[float, float]:
    """Return the bounds of a Relu or Clip node. An omitted bound is infinite."""
    if node.op == "Relu":
        return 0.0, inf
    minimum, maximum = edit.get_constant_input(node, 1), edit.get_constant_input(node, 2)
    return -inf if minimum is None else minimum.item(), inf if maximum is None else maximum.item()


def find_fused_activation(graph: gs.Graph, node: gs.Node, host: dict[str, str]) -> gs.Node | None:
    """Return the Relu or Clip that is fused into `node`, if any. A node in `host` never is."""
    consumer = edit.get_only_consumer(graph, node.outputs[0])
    if (
        node.op in op_traits.FUSED_ACTIVATION_OPS
        and consumer is not None
        and edit.get_op_type(consumer) in op_traits.CLAMP_OPS
        and consumer.name not in host
    ):
        return consumer
    return None
