"""The isp2npu entries in the `metadata_props` of ONNX files."""

import json
from typing import Any

import numpy as np
import onnx
from pydantic import Field

from isp2npu.config.profile import Target
from isp2npu.config.recipe import Recipe
from isp2npu.data.sensor import Sensor
from isp2npu.support.errors import InputError
from isp2npu.support.schema import Schema
from isp2npu.support.typing import Array

FORMAT = 3
"""The format of compiled files. Format 2 added sensors; 3 stores 8-bit activations as uint8."""
EQUALIZATION_STEPS_PER_OCTAVE = 16
"""Equalization scales are integer powers of `2 ** (1 / EQUALIZATION_STEPS_PER_OCTAVE)`."""

_PREFIX = "isp2npu."
RAW_INPUTS = f"{_PREFIX}raw_inputs"
"""The key that marks a float model as taking raw sensor values, without normalization."""
NEEDS_PASS = f"{_PREFIX}needs_pass"
"""The key that names the installed pass that a float model was trained to be compiled with."""


class Origin(Schema):
    """The values of the float model that a quantized layer's output corresponds to.

    Attributes:
        tensor: The name of the tensor in the float model.
        axis: The tensor's channel axis.
        channels: The tensor's channels that the layer computes. None means all, in order.
        exponents: The equalization scale of each channel:
            `float value = layer value * 2 ** (exponent / EQUALIZATION_STEPS_PER_OCTAVE)`.
    """

    tensor: str
    axis: int = 1
    channels: tuple[int, ...] | None = None
    exponents: tuple[int, ...] | None = None


class Code(Schema):
    """The per-tensor quantization parameters of a signed integer tensor.

    The mapping is affine: `real = (quantized - zero_point) * scale`. Other tools call
    this an encoding or QuantParams. The name `Code` is part of the pass API.
    """

    scale: float
    zero_point: int
    bits: int = 8

    @property
    def dtype(self) -> np.dtype[np.generic]:
        """The signed integer type of the quantized values."""
        return np.dtype(f"int{self.bits}")

    @property
    def bounds(self) -> tuple[int, int]:
        """The minimum and the maximum quantized value (qmin, qmax)."""
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    def quantize(self, values: Array) -> Array:
        """Quantize like QuantizeLinear: divide in float32, round half to even, and saturate."""
        quantized = np.rint(np.asarray(values, np.float32) / np.float32(self.scale))
        quantized += self.zero_point
        return np.asarray(np.clip(quantized, *self.bounds), self.dtype)

    def dequantize(self, quantized: Array) -> Array:
        """Return the float32 values that `quantized` represents."""
        centred = quantized.astype(np.float32) - np.float32(self.zero_point)
        return np.asarray(centred * np.float32(self.scale))


class Metadata(Schema):
    """What a compiled file records, so that it can be run and verified without other files.

    Attributes:
        profile: The target that it was compiled for.
        recipe: The settings that it was compiled with.
        input_shapes: The shapes for which constraints were checked and artifacts were emitted.
        scaling_is_assumed: Whether calibration assumed the input normalization.
        host: For each node that is not on the accelerator, the reason, or "isp" for an ISP node.
        origins: The float model's values that each quantized layer corresponds to.
        integer_io: The quantization parameters of each integer input and output.
        sensors: The inputs that take sensor frames, by name.
        links: The bit width of each tensor that leaves the ISP.
        depth_outputs: For each depth output, the gain and offset to raw sensor values.
        tables: The diagnostic tables that passes produced, by title.
    """

    profile: Target
    recipe: Recipe
    input_shapes: dict[str, tuple[int, ...]]
    scaling_is_assumed: bool = False
    host: dict[str, str]
    origins: dict[str, Origin]
    integer_io: dict[str, Code]
    # Files of format 1 lack the fields below.
    sensors: dict[str, Sensor] = Field(default_factory=dict)
    links: dict[str, int] = Field(default_factory=dict)
    depth_outputs: dict[str, tuple[float, float]] = Field(default_factory=dict)
    tables: dict[str, list[dict[str, Any]]] = Field(default_factory=dict)

    def write(self, model: onnx.ModelProto) -> None:
        """Add the format, profile, recipe and graph entries to `model`, each as JSON."""
        values = self.model_dump(mode="json", exclude_none=True)
        profile, recipe = values.pop("profile"), values.pop("recipe")
        entries = {"format": FORMAT, "profile": profile, "recipe": recipe, "graph": values}
        for key, value in entries.items():
            model.metadata_props.add(
                key=_PREFIX + key, value=json.dumps(value, separators=(",", ":"))
            )

    @classmethod
    def read(cls, model: onnx.ModelProto, label: str) -> Metadata:
        """Parse the metadata of `model`, which error messages call `label`.

        Raises:
            InputError: `model` is not compiled, has a newer format, or has invalid metadata.
        """
        if not is_compiled(model):
            raise InputError(
                f"{label} was not compiled by isp2npu. Pass the file that compile wrote."
            )
        entries = {
            entry.key.removeprefix(_PREFIX): entry.value
            for entry in model.metadata_props
            if entry.key.startswith(_PREFIX)
        }
        corruption_error = InputError(f"The metadata of {label} is damaged. Compile it again.")
        if not entries["format"].isdecimal():
            raise corruption_error
        if int(entries["format"]) > FORMAT:
            raise InputError(f"{label} has format {entries['format']}. Upgrade isp2npu to read it.")
        try:
            values = {key: json.loads(entries[key]) for key in ("profile", "recipe")}
            values |= json.loads(entries["graph"])
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise corruption_error from error
        return cls.parse(values, label)


def is_compiled(model: onnx.ModelProto) -> bool:
    """Return whether `model` has the metadata of a compiled file."""
    return any(entry.key == f"{_PREFIX}format" for entry in model.metadata_props)
