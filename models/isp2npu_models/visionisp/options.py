"""The configuration of a front end. Listing passes imports this, so it must not import torch."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from isp2npu.support.schema import Schema

Bits = Annotated[int, Field(ge=1, le=8)]
SensorBits = Annotated[int, Field(ge=8, le=16)]
Scale = Annotated[float, Field(ge=1, le=64)]
Variance = Annotated[float, Field(ge=0, le=1)]


class Design(Schema):
    """The complete configuration of a front end, as a weights file stores it.

    docs/front-ends.md describes each field.
    """

    bits: Bits = 4
    scale: Scale = 1
    restore: bool = False
    noise: Variance = 0
    denoise: bool = False
    vltm: bool = True
    curve: Literal["gamma", "free"] = "gamma"
    scaler: Literal["tvs", "resize"] = "tvs"
    kernel: int = Field(7, ge=3, le=15)
    features: int = Field(30, ge=3, le=192, multiple_of=3)
    extractor: Literal["dense", "multiscale", "separable"] = "dense"
    fusion: Literal["dense", "grouped"] = "dense"
    mosaic: int = Field(1, ge=1, le=4)
    packed: bool = False
    expander: int = Field(0, ge=0, le=128)
    grey: bool = False

    @classmethod
    def of(cls, specified_options: dict[str, Any]) -> Design:
        """Return the design with `specified_options`, and matching defaults for the others."""
        return cls.parse(
            _derive_defaults(specified_options) | specified_options, "Pass 'visionisp'"
        )

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.kernel % 2 == 0:
            raise ValueError("kernel must be odd")
        if self.restore and self.scale == 1:
            raise ValueError("restore=true enlarges the link again, so it needs a scale above 1")
        if self.packed and (
            self.bits > 4 or self.mosaic % 2 or self.grey or self.fusion == "grouped"
        ):
            raise ValueError(
                "packed=true needs colour, dense fusion, an even mosaic and at most 4 bits"
            )
        return self

    @property
    def has_tvs(self) -> bool:
        """Whether the trainable vision scaler is used."""
        return self.scale > 1 and self.scaler == "tvs"

    @property
    def has_trained_link(self) -> bool:
        """Whether any block after the denoiser has trained parameters."""
        return self.vltm or self.has_tvs or self.mosaic > 1 or self.expander > 0

    @property
    def spec(self) -> str:
        """The shortest `--pass` value that gives this design."""
        specified_options = self.model_dump(exclude={"grey"})
        for key in reversed(list(specified_options)):
            other_options = {
                other: value for other, value in specified_options.items() if other != key
            }
            if (
                _derive_defaults(other_options | {"grey": self.grey}).get(
                    key, Design.model_fields[key].default
                )
                == specified_options[key]
                and key != "bits"
            ):
                del specified_options[key]
        assignments = (
            f"{key}={str(value).lower().removesuffix('.0')}"
            for key, value in specified_options.items()
        )
        return f"visionisp:{','.join(assignments)}"


def _derive_defaults(specified_options: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that depend on other options."""
    denoise, restore = (
        specified_options.get("denoise", bool(specified_options.get("noise"))),
        specified_options.get("restore"),
    )
    bits = specified_options.get("bits", 8 if denoise else 4)
    mosaic = specified_options.get("mosaic", 2 if bits < 8 or restore else 1)
    can_pack = bits <= 4 and mosaic % 2 == 0 and specified_options.get("fusion") != "grouped"
    return {
        "denoise": denoise,
        "bits": bits,
        "vltm": bits < 8 or specified_options.get("scale", 1) > 1,
        "mosaic": mosaic,
        "packed": can_pack and not restore and not specified_options.get("grey"),
        "expander": 32 if restore else 16 if bits < 4 else 0,
    }


@dataclass(frozen=True)
class Options:
    """The options of the `visionisp` pass. Omitted ones come from `weights` or from defaults."""

    bits: Bits | None = None
    scale: Scale | None = None
    restore: bool | None = None
    noise: Variance | None = None
    denoise: bool | None = None
    vltm: bool | None = None
    curve: Literal["gamma", "free"] | None = None
    scaler: Literal["tvs", "resize"] | None = None
    kernel: int | None = None
    features: int | None = None
    extractor: Literal["dense", "multiscale", "separable"] | None = None
    fusion: Literal["dense", "grouped"] | None = None
    mosaic: int | None = None
    packed: bool | None = None
    expander: int | None = None
    sensor_bits: SensorBits | None = None
    input: str | None = None
    weights: Path | None = None

    @property
    def specified_options(self) -> dict[str, Any]:
        """The `Design` fields that the user set."""
        names = [field.name for field in fields(self) if field.name in Design.model_fields]
        return {name: value for name in names if (value := getattr(self, name)) is not None}
