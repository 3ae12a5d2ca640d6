"""A compiled model: quantized layers, host nodes and the conversions between them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_graphsurgeon as gs

from isp2npu.backend import TableFunction
from isp2npu.metadata import Code
from isp2npu_targets.ir.layers import QuantizedLayer, QuantParamsMap


@dataclass(frozen=True)
class Conversion:
    """A quantization or dequantization between the host and the accelerator.

    Attributes:
        source: The name of the input tensor.
        result: The name of the output tensor.
        quant_params: The quantization parameters of whichever tensor is the integer one.
        quantizes: True from float to integer, and False from integer to float.
    """

    source: str
    result: str
    quant_params: Code
    quantizes: bool


@dataclass
class QuantizedGraph:
    """A compiled model in the form that the emulator and the emitters consume.

    Attributes:
        steps: Everything that runs, in execution order. A `gs.Node` runs on the host. In the
            quantizer's result only, an operator with an index output is also still a `gs.Node`.
        quant_params: The quantization parameters, by the name of the integer tensor. A file does
            not store them for a tensor between two lookup tables, and an index has none.
        nodes: The QDQ graph's node for each layer, by layer name, if this was read from one.
        violations: The violations of the 8-bit rule that reading the QDQ graph revealed.
    """

    steps: list[QuantizedLayer | Conversion | gs.Node] = field(default_factory=list)
    quant_params: QuantParamsMap = field(default_factory=dict)
    nodes: dict[str, gs.Node] = field(default_factory=dict)
    violations: list[str] = field(default_factory=list)

    @property
    def layers(self) -> list[QuantizedLayer]:
        """The accelerator's layers, in execution order."""
        return [step for step in self.steps if isinstance(step, QuantizedLayer)]

    def map_layers(self) -> dict[str, QuantizedLayer]:
        """Return the accelerator's layers by name, in execution order."""
        return {layer.name: layer for layer in self.layers}

    def map_table_functions(self) -> dict[str, TableFunction]:
        """Return the function of each lookup table that has one, by layer name."""
        return {layer.name: layer.table_function for layer in self.layers if layer.table_function}

    def attach_table_functions(self, functions: Mapping[str, TableFunction]) -> None:
        """Set `table_function` on each lookup table whose layer name is in `functions`."""
        for name, layer in self.map_layers().items():
            if layer.table is not None and name in functions:
                layer.table_function = functions[name]
