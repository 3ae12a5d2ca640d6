"""The settings that turn images into a float model's inputs."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from isp2npu.graph.source import InputSpec
from isp2npu.support.errors import InputError
from isp2npu.support.schema import Schema
from isp2npu.support.typing import Array


def _split_numbers(value: Any) -> Any:
    """Return a scalar, an array or text such as `1,2,3` or `640x480` as a list."""
    if isinstance(value, str):
        return value.strip("[]() ").replace("x", ",").replace(",", " ").split()
    return np.ravel(value).tolist() if isinstance(value, int | float | np.ndarray) else value


def _split_size(value: Any) -> Any:
    """Return `value` as a height and a width. A single number is both."""
    sides = _split_numbers(value)
    return [*sides, *sides] if isinstance(sides, list | tuple) and len(sides) == 1 else sides


def _split_roles(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("gray", "grey").replace(",", " ").split()
    return value


type Role = Literal["rgb", "grey", "depth", "confidence", "valid"]
"""The content of one input channel, or of three for `rgb`."""

MeanValues = Annotated[tuple[float, ...], BeforeValidator(_split_numbers), Field(min_length=1)]
StdValues = Annotated[
    tuple[PositiveFloat, ...], BeforeValidator(_split_numbers), Field(min_length=1)
]
Roles = Annotated[tuple[Role, ...], BeforeValidator(_split_roles)]
ImageSize = Annotated[tuple[PositiveInt, PositiveInt], BeforeValidator(_split_size)]


class InputNormalization(Schema):
    """The settings that can differ between the inputs of one model.

    Attributes:
        mean: Subtracted from raw values. One value, or one per channel in the model's order.
        std: The divisor that follows the subtraction, in the same form.
        channels: The channels that the input takes from a depth dataset, in order.
    """

    mean: MeanValues | None = None
    std: StdValues | None = None
    channels: Roles | None = None


class Preprocessing(InputNormalization):
    """How images become the float model's input: resized, then `(value - mean) / std`.

    Attributes:
        bgr: Whether the model takes the blue channel first.
        size: The height and width for a model of dynamic size.
        resize: How an image of another size or aspect ratio is fitted to the input.
        depth_scale: The raw sensor value that equals one unit of a depth file.
        inputs: Overrides of `mean`, `std` and `channels`, by input name.
    """

    bgr: bool = False
    size: ImageSize | None = None
    resize: Literal["stretch", "crop", "letterbox", "pad"] = "stretch"
    depth_scale: PositiveFloat = 1.0
    inputs: dict[str, InputNormalization] = Field(default_factory=dict)

    @property
    def has_normalization(self) -> bool:
        """Whether `mean` or `std` is set, for all inputs or for one of them."""
        return any(
            settings.mean is not None or settings.std is not None
            for settings in (self, *self.inputs.values())
        )

    def get_input_settings(self, name: str) -> Self:
        """Return the settings of the input `name`, with its overrides applied.

        An override of either `mean` or `std` replaces both.
        """
        overrides = self.inputs.get(name, InputNormalization()).model_dump(exclude_none=True)
        if overrides.keys() & {"mean", "std"}:
            overrides = {"mean": None, "std": None} | overrides
        return self.model_copy(update=overrides | {"inputs": {}})

    def get_mean_and_std(self, spec: InputSpec, channel_count: int) -> tuple[Array, Array]:
        """Return the mean and the std of each channel, which default to 0 and 1.

        Raises:
            InputError: `mean` or `std` has neither one value nor `channel_count` values.
        """
        for flag, values in (("--mean", self.mean), ("--std", self.std)):
            if values is not None and len(values) not in (1, channel_count):
                raise InputError(
                    f"{flag} has {len(values)} values, but the input {spec} has "
                    f"{channel_count} channel(s). Pass one value, or one per channel."
                )
        mean = np.resize(np.asarray(self.mean or 0, np.float32), channel_count)
        std = np.resize(np.asarray(self.std or 1, np.float32), channel_count)
        return mean, std
