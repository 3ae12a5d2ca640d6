"""The interfaces through which the core uses an emulator and an emitter."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from isp2npu.graph.elementwise_function import ElementwiseFunction
from isp2npu.metadata import Code
from isp2npu.support.typing import Array, Feed, Shape


@dataclass(frozen=True)
class Port:
    """An integer tensor that enters or leaves the accelerator.

    Attributes:
        name: The name in the float model, or `tensor` if the float model has no such tensor.
        tensor: The key of the quantized values in the result of `Emulator.run`.
        code: The quantization parameters.
        axes: The permutation from the ONNX graph's layout to the accelerator's, if there is one.
        layout: The accelerator's layout, such as "NHWC".
    """

    name: str
    tensor: str
    code: Code
    axes: Shape | None
    layout: str

    def of(self, values: Feed) -> Array:
        """Return this port's tensor from the emulator's `values`, in the accelerator's layout."""
        return values[self.tensor].transpose(self.axes) if self.axes else values[self.tensor]


@dataclass(frozen=True)
class Segment:
    """A subgraph that the accelerator runs without an intervening host node.

    Attributes:
        inputs: The tensors that it reads. The model's inputs come first, in the model's order.
        outputs: The tensors that it writes. The model's outputs come first, in the model's order.
        layers: The names of its layers, in execution order.
    """

    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    layers: tuple[str, ...]


@dataclass(frozen=True)
class TableFunction:
    """The real-valued function that a lookup table samples. It is not stored in files.

    Wherever `function` is defined, the table's entry for the quantized input `q` is
    `output_params.quantize(gain * function(input_params.dequantize(q)))`.

    Attributes:
        function: The function as ONNX nodes. Its `name` identifies common ones, such as "silu".
        gain: A multiplier of the function's result, which equalization may have folded in.
        input_params: The quantization parameters that the table was computed for. After
            horizontal fusion they differ from those of the input tensor, which all channel groups
            then share.
        output_params: The quantization parameters of the table's output.
    """

    function: ElementwiseFunction
    gain: float
    input_params: Code
    output_params: Code


class Emulator[GraphT = Any](Protocol):
    """Runs a compiled model with the accelerator's integer arithmetic.

    The entry point is called with the QDQ graph and its `Metadata`. If the model violates its
    profile, that call raises an `InputError` that lists every violation.

    `GraphT` is the type of `quantized_graph`, which the core does not depend on. For the built-in
    emulator it is `isp2npu_targets.ir.QuantizedGraph`.
    """

    @property
    def quantized_graph(self) -> GraphT:
        """The layers, host nodes and quantization parameters, as read back from the QDQ graph."""

    @property
    def segments(self) -> Sequence[Segment]:
        """The accelerator's subgraphs, in execution order."""

    @property
    def layer_outputs(self) -> Mapping[str, tuple[str, Code]]:
        """The tensor name and quantization parameters of each layer's output, by layer name."""

    def attach_table_functions(self, functions: Mapping[str, TableFunction]) -> None:
        """Record in `quantized_graph` the function of each lookup table, given by layer name."""

    def run(self, feed: Feed, also: Sequence[str] = ()) -> Feed:
        """Return the graph's outputs for `feed`, and the intermediate tensors named in `also`."""


@dataclass
class Emission:
    """The result of an emitter.

    Attributes:
        files: The contents of each artifact, by the suffix that replaces `.onnx`.
        figures: The metrics that a vendor's tool reports, for the summary.
        warnings: Messages for the summary.
        failures: Reasons why the artifacts cannot be shipped. Each fails the compilation's check.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


class Emitter(Protocol):
    """Writes a compiled model in another format.

    The entry point is called with the `Target` and the profile's `[emit.NAME]` table. That happens
    before calibration, and raises `InputError` if a dependency or an option is missing.
    """

    def emit(self, emulator: Emulator, example: Feed) -> Emission:
        """Create the artifacts.

        Args:
            emulator: The compiled model. The lookup tables in its `quantized_graph` have their
                functions attached.
            example: A valid input of `emulator.run`, at the calibration size.
        """
