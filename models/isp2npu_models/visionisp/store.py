"""Front-end weight files: the user's own, and those that ship with the package."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from isp2npu.support.errors import InputError
from isp2npu.support.typing import Array
from isp2npu_models.training.weights import read_weights, serialize_weights
from isp2npu_models.visionisp.options import Design, Options

SHIPPED_WEIGHTS = Path(__file__).with_name("weights")

_WEIGHTS_TYPE = "visionisp"
DENOISER_PREFIX = "denoiser."
_MAX_LOG_SCALE_RATIO = 0.3
"""A scaler is reused for factors within this logarithmic distance of its own."""
_MAX_NOISE_RATIO = 1.5
"""A denoiser is reused for variances within this factor of its own."""


@dataclass(frozen=True)
class StoredFrontEnd:
    """The content of a weights file from `train visionisp`."""

    design: Design
    front_end: dict[str, Array] = field(default_factory=dict)
    backbone: dict[str, Array] = field(default_factory=dict)
    """Updates to the backbone's constants, keyed by `INPUT INDEX/NODE OUTPUT NAME`."""
    fingerprints: dict[str, float] = field(default_factory=dict)
    """The norm of each of those constants before its update, which identifies the backbone."""
    training: dict[str, Any] = field(default_factory=dict)

    def to_bytes(self) -> bytes:
        """Serialize as safetensors."""
        tensors = {f"front_end/{name}": values for name, values in self.front_end.items()}
        tensors |= {f"backbone/{name}": values for name, values in self.backbone.items()}
        metadata = {"fingerprints": self.fingerprints, "training": self.training}
        return serialize_weights(
            _WEIGHTS_TYPE, tensors, metadata | {"design": self.design.model_dump()}
        )

    @classmethod
    def read(cls, path: Path) -> StoredFrontEnd:
        """Read the file at `path`."""
        tensors, metadata = read_weights(path, _WEIGHTS_TYPE)
        front_end, backbone = (
            {name.removeprefix(part): v for name, v in tensors.items() if name.startswith(part)}
            for part in ("front_end/", "backbone/")
        )
        design = Design.parse(metadata["design"], str(path))
        return cls(design, front_end, backbone, metadata["fingerprints"], metadata["training"])


def load_front_end(options: Options, grey: bool) -> StoredFrontEnd:
    """Return the design that `options` specify, with those of its weights that exist.

    Raises:
        InputError: `options.weights` was trained for an incompatible design.
    """
    specified_options = options.specified_options | {"grey": grey}
    if options.weights is None:
        design = Design.of(specified_options)
        return StoredFrontEnd(design, _find_shipped_denoiser(design) | _find_shipped_link(design))
    stored = StoredFrontEnd.read(options.weights)
    design = Design.parse(stored.design.model_dump() | specified_options, "Pass 'visionisp'")
    if not _is_compatible(stored.design, design):
        colour_mode = "grey" if stored.design.grey else "colour"
        raise InputError(
            f"{options.weights} was trained as {stored.design.spec}, for a {colour_mode} model. "
            "Leave out the options that differ, or train again."
        )
    return StoredFrontEnd(design, stored.front_end, stored.backbone, stored.fingerprints)


def lacks_weights(stored: StoredFrontEnd) -> bool:
    """Return whether the denoiser or the link of `stored.design` has no weights."""
    is_denoiser = [name.startswith(DENOISER_PREFIX) for name in stored.front_end]
    design = stored.design
    return (design.denoise and not any(is_denoiser)) or (
        design.has_trained_link and all(is_denoiser)
    )


def _is_compatible(
    trained: Design, requested: Design, ignored_fields: tuple[str, ...] = ("noise",)
) -> bool:
    """Return whether weights of the design `trained` can be used for the design `requested`.

    A scaler also works for factors near its own, with another stride pattern.
    """
    is_near_scale = min(trained.scale, requested.scale) > 1 and not requested.restore
    is_near_scale = (
        is_near_scale and abs(math.log(requested.scale / trained.scale)) < _MAX_LOG_SCALE_RATIO
    )
    is_near_scale = is_near_scale and (trained.scale <= trained.kernel - 1) == (
        requested.scale <= requested.kernel - 1
    )
    skipped = {*ignored_fields, *["scale"] * is_near_scale}
    return trained.model_dump(exclude=skipped) == requested.model_dump(exclude=skipped)


def _read_shipped() -> list[StoredFrontEnd]:
    return [StoredFrontEnd.read(path) for path in sorted(SHIPPED_WEIGHTS.glob("*.safetensors"))]


def _find_shipped_link(design: Design) -> dict[str, Array]:
    compatible = [
        stored
        for stored in _read_shipped()
        if not stored.design.denoise and _is_compatible(stored.design, design, ("noise", "denoise"))
    ]
    nearest = min(compatible, key=lambda s: abs(s.design.scale - design.scale), default=None)
    return nearest.front_end if nearest else {}


def _find_shipped_denoiser(design: Design) -> dict[str, Array]:
    def compute_distance(stored: StoredFrontEnd) -> float:
        return abs(math.log(stored.design.noise / design.noise))

    denoisers = (
        [s for s in _read_shipped() if s.design.noise] if design.denoise and design.noise else []
    )
    nearest = min(denoisers, key=compute_distance, default=None)
    return (
        nearest.front_end
        if nearest and compute_distance(nearest) <= math.log(_MAX_NOISE_RATIO)
        else {}
    )
