"""The options of the depth passes."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field


@dataclass(frozen=True)
class HighBitDepthOptions:
    """The options that `depth-tonemap` and `split16` share."""

    input: str | None = None
    channel: tuple[int, ...] | None = None
    """The channels of `input` that have more than 8 bits. Both default to what the samples show."""
    bits: Annotated[int, Field(ge=9, le=16)] = 16
    missing: Annotated[int, Field(ge=0, le=65535)] | None = None
    """A raw value that, like 0, means no measurement. For one channel, by default the highest."""
    output: str | None = None
    """The output that holds depth. By default, each that is a map of one channel."""
    normalise: bool = False
    """Whether to scale each frame to a typical 98th percentile, and its outputs back."""
    steps: Annotated[int, Field(ge=0)] | None = None
    """The number of fine-tuning steps. It defaults to what `--effort` allows."""


@dataclass(frozen=True)
class ToneMapOptions(HighBitDepthOptions):
    """The options of `depth-tonemap`."""

    channels: Annotated[int, Field(ge=1, le=16)] | None = None
    """The number of tone maps. It defaults to 4, or to as many as the target allows."""
    curve: Literal["gamma", "free"] = "gamma"
    ends: Literal["auto", "input", "output"] = "auto"
