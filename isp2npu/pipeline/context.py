"""The state that passes share besides the graph: inputs, annotations and diagnostics."""

from dataclasses import dataclass, field
from typing import Any

from isp2npu.backend import TableFunction
from isp2npu.config.profile import Target
from isp2npu.config.recipe import Recipe
from isp2npu.data.sensor import Sensor
from isp2npu.metadata import Code, Origin
from isp2npu.support.typing import Feed, Shape


@dataclass
class PassInputs:
    """The settings and the calibration data, which are complete before the first pass runs.

    Passes only read them, with two exceptions. A pass that changes the graph's inputs updates the
    fields that describe those inputs. The quantizer drops the samples that exceed its memory limit.
    """

    target: Target
    """The profile of the accelerator."""
    recipe: Recipe
    """The settings of this compilation."""
    samples: list[Feed]
    """The calibration set, preprocessed for the graph's current inputs."""
    scaling_is_assumed: bool = False
    """Whether the samples are images whose normalization (mean and std) the user did not state."""
    input_ranges: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The minimum and maximum of each input whose range is known independently of the samples."""
    sensors: dict[str, Sensor] = field(default_factory=dict)
    """The inputs that passes have claimed with `Pass.sensors`, by name."""
    frames: list[Feed] = field(default_factory=list)
    """For each of `samples`, the raw frames of the inputs in `sensors`."""
    model_properties: dict[str, str] = field(default_factory=dict)
    """The `metadata_props` of the source model."""

    @property
    def input_shapes(self) -> dict[str, Shape]:
        """The shape of each input at which costs and hardware limits are evaluated."""
        return {name: value.shape for name, value in self.samples[0].items()}


@dataclass(kw_only=True)
class GraphAnnotations:
    """Facts about the graph that passes record for later passes and for the export."""

    links: dict[str, int] = field(default_factory=dict)
    """The bit width of each tensor that leaves the ISP. All their ancestors run on the ISP."""
    codes: dict[str, Code] = field(default_factory=dict)
    """Fixed quantization parameters by tensor name, which the quantizer does not estimate."""
    depth_outputs: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each depth output, the gain and offset that convert it to the sensor's raw values."""
    budgeted: bool = False
    """Whether a pass reduced the model to a MAC or memory budget, which no pass may then exceed."""
    host: dict[str, str] = field(default_factory=dict)
    """The partition: for each node that the accelerator does not run, the reason, by node name."""
    origins: dict[str, Origin] = field(default_factory=dict)
    """The float tensor that each quantized layer corresponds to, for the per-layer errors."""
    integer_io: dict[str, Code] = field(default_factory=dict)
    """The quantization parameters of the inputs and outputs that `--integer-io` made integer."""
    table_functions: dict[str, TableFunction] = field(default_factory=dict)
    """The float function of each lookup table by layer name, for emitters. It is not stored."""


@dataclass(kw_only=True)
class Diagnostics:
    """Messages and metrics for the user. They never affect the compiled graph."""

    notes: list[str] = field(default_factory=list)
    """Lines for the summary."""
    tables: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """Tables for the summary and the report, by title. The rows of a table have the same keys."""
    warnings: list[str] = field(default_factory=list)
    """Warnings, which the command line prints on stderr."""


@dataclass
class Context(Diagnostics, GraphAnnotations, PassInputs):
    """The state that `Pass.run` receives: `PassInputs`, `GraphAnnotations` and `Diagnostics`.

    Every field of the three is an attribute of the context, such as `context.host`. A function
    that needs only one group can declare that group's class as its parameter type.
    """
