"""The schema of a target profile: the constraints and arithmetic of an accelerator."""

from importlib.resources import as_file, files
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from isp2npu.graph.op_traits import ACCELERATOR_OPS, DEFAULT_PROFILE_OPS, RECURRENCE
from isp2npu.support import plugins
from isp2npu.support.errors import make_unknown_name_error
from isp2npu.support.schema import Schema, check_version, read_toml
from isp2npu.support.typing import StrPath

FORMAT = 1


class WeightRules(Schema):
    """The `[weights]` section: how the accelerator quantizes weights."""

    bits: int = Field(8, ge=2, le=8, description="Bit width of weights. Weights are symmetric.")
    edge_bits: int | None = Field(
        None, ge=2, le=8, description="Bit width in the first and last layers, if it differs."
    )
    per_channel: bool = Field(True, description="Per-channel scales: one for each output channel.")
    power_of_two: bool = Field(False, description="Scales are powers of two.")

    @property
    def have_free_scales(self) -> bool:
        """Whether each output channel can have any scale."""
        return self.per_channel and not self.power_of_two


class ActivationRules(Schema):
    """The `[activations]` section: how the accelerator quantizes tensors between operators."""

    bits: Literal[8, 16] = Field(8, description="Bit width of every tensor between operators.")
    other_bits: Literal[8, 16] | None = Field(
        None, description="A second bit width, for mixed precision. 16-bit tensors are symmetric."
    )
    symmetric: bool = Field(False, description="Symmetric quantization: every zero point is 0.")
    power_of_two: bool = Field(False, description="Scales are powers of two.")

    @property
    def max_bits(self) -> int:
        """The largest bit width that an activation can have."""
        return max(self.bits, self.other_bits or 0)

    def with_bits(self, bits: int) -> ActivationRules:
        """Return the rules for a tensor of bit width `bits`."""
        return self.model_copy(update={"bits": bits, "symmetric": self.symmetric or bits == 16})


class ArithmeticRules(Schema):
    """The `[arithmetic]` section: accumulation and requantization."""

    accumulator_bits: int = Field(32, ge=16, le=48, description="Bit width of the accumulator.")
    bias_bits: int = Field(
        32, ge=8, le=48, description="Bit width of biases; ONNX stores up to 32."
    )
    multiplier_bits: int = Field(
        32, ge=8, le=32, description="Bit width of the signed requantization multiplier."
    )
    min_shift: int = Field(2, ge=1, le=62, description="Minimum right shift in requantization.")
    max_shift: int = Field(62, ge=1, le=62, description="Maximum right shift in requantization.")
    rounding: Literal["half-up", "half-even", "double"] = Field(
        "half-up",
        description="Rounding mode of that shift: `half-up`, `half-even` or TOSA's `double`.",
    )
    add_shift: int = Field(
        20, ge=8, le=20, description="Left shift of the Add or Sub input with the larger scale."
    )


class Limits(Schema):
    """The `[limits]` section: operator constraints. None means unconstrained."""

    stride: PositiveInt | None = Field(None, description="Maximum stride.")
    kernel_height: PositiveInt | None = Field(None, description="Maximum dilated kernel height.")
    kernel_area: PositiveInt | None = Field(None, description="Maximum dilated kernel area.")
    transposed_strides: tuple[PositiveInt, ...] | None = Field(
        None, description="Supported strides of a transposed convolution, equal on both axes."
    )
    pool_height: PositiveInt | None = Field(None, description="Maximum pooling window height.")
    pool_area: PositiveInt | None = Field(None, description="Maximum pooling window area.")
    padded_average: PositiveInt | None = Field(
        None, description="Maximum window side of an average pool that does not count its padding."
    )
    resize_factors: tuple[PositiveInt, ...] | None = Field(
        None, description="Supported upscaling factors of Resize, equal on both axes."
    )
    resize_modes: tuple[Literal["nearest", "linear"], ...] | None = Field(
        None, description="Supported modes of Resize."
    )
    resize_downscale: int | None = Field(
        None, ge=2, description="Exclusive maximum downscaling factor of a linear Resize."
    )
    resize_upscale: PositiveInt | None = Field(
        None, description="Maximum upscaling factor of a linear Resize."
    )
    resize_denominator: PositiveInt | None = Field(
        None, description="Maximum denominator of the input coordinates of a linear Resize."
    )
    resize_size: PositiveInt | None = Field(
        None, description="Maximum axis length of a linear Resize's input and output."
    )
    rank: PositiveInt | None = Field(None, description="Maximum tensor rank.")
    channels: PositiveInt | None = Field(
        None, description="Maximum channel count of a convolution."
    )
    separable: Literal[True] | None = Field(None, description="Kernels are 1 x N or N x 1.")
    boundary_channels: PositiveInt | None = Field(
        None, description="Maximum total channel count into the accelerator, and out of it."
    )


class DocumentedSource(Schema):
    """A vendor document, and the dotted names of the profile fields that it confirms."""

    source: str
    fields: tuple[str, ...]


class Target(Schema):
    """The profile of an accelerator.

    Attributes:
        documented: The hardware fields that vendor documents confirm, by document.
        assumed: The hardware fields whose values are assumptions.
    """

    format: int = FORMAT
    name: str
    description: str = ""
    status: str = Field("emulates", description="Extent of validation with the vendor's tools.")
    layout: Literal["NHWC", "NCHW"] = Field(
        "NHWC", description="Layout of feature maps at the accelerator's boundary."
    )
    operators: tuple[str, ...] = Field(
        tuple(sorted(DEFAULT_PROFILE_OPS)), description="Operators that the accelerator supports."
    )
    weights: WeightRules = Field(default_factory=WeightRules)
    activations: ActivationRules = Field(default_factory=ActivationRules)
    arithmetic: ArithmeticRules = Field(default_factory=ArithmeticRules)
    limits: Limits = Field(default_factory=Limits)
    emit: dict[str, dict[str, Any]] = Field(
        default_factory=dict, description="Emitters to run, each with its options."
    )
    passes: tuple[str, ...] = Field(
        (), description="Installed passes that always run for this target."
    )
    documented: tuple[DocumentedSource, ...] = ()
    assumed: tuple[str, ...] = ()

    @classmethod
    def load(cls, target: Target | StrPath) -> Target:
        """Load a profile by installed name or from a TOML file, or return a `Target` as it is."""
        if isinstance(target, Target):
            return target
        path = Path(target)
        if path.suffix.lower() == ".toml" or path.name != str(target):
            return cls.parse({"name": path.stem} | read_toml(path), str(path))
        resource = files(plugins.load_plugin("targets", path.name)) / f"{path.name}.toml"
        with as_file(resource) as packaged_path:
            return cls.load(packaged_path)

    def get_hardware_fields(self) -> dict[str, Any]:
        """Return every field that describes the hardware, by dotted name."""
        fields: dict[str, Any] = {"layout": self.layout, "operators": self.operators}
        for section in ("weights", "activations", "arithmetic", "limits"):
            fields |= {f"{section}.{key}": value for key, value in getattr(self, section)}
        return fields

    def get_field_source(self, field: str) -> str | None:
        """Return the document that confirms `field`, or None if its value is assumed."""
        return next((entry.source for entry in self.documented if field in entry.fields), None)

    @field_validator("format")
    @classmethod
    def _check_format(cls, version: int) -> int:
        return check_version(version, FORMAT)

    @field_validator("operators")
    @classmethod
    def _check_operators(cls, operators: tuple[str, ...]) -> tuple[str, ...]:
        for operator in operators:
            if operator not in ACCELERATOR_OPS:
                raise make_unknown_name_error("operator", operator, ACCELERATOR_OPS)
        return operators

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        arithmetic = self.arithmetic
        if arithmetic.accumulator_bits + arithmetic.multiplier_bits > 64:
            raise ValueError("accumulator_bits + multiplier_bits must not exceed 64")
        if arithmetic.accumulator_bits < 2 * self.activations.max_bits + 2:
            raise ValueError("accumulator_bits is too small for the product of two activations")
        if arithmetic.min_shift > arithmetic.max_shift:
            raise ValueError("min_shift must not exceed max_shift")
        if self.activations.bits == 16 and not self.activations.symmetric:
            raise ValueError("16-bit activations need symmetric = true")
        if self.activations.max_bits == 16 and RECURRENCE in self.operators:
            raise ValueError("the Recurrence operator needs 8-bit activations")
        documented = [field for entry in self.documented for field in entry.fields]
        for field in (*self.assumed, *documented):
            if field not in self.get_hardware_fields():
                raise make_unknown_name_error("field", field, self.get_hardware_fields())
        return self
