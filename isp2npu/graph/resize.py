"""The input coordinates that Resize samples, in exact rational arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from math import lcm
from typing import Any

import numpy as np

from isp2npu.support.typing import Array

_COORDINATE_MODES = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
_MAX_SCALE_DENOMINATOR = 4096
"""Bound for recovering a fraction such as 1/3 from a float32 scale. A larger bound approximates
irregular scales more closely, but needs more bits for the integer interpolation weights."""


@dataclass(frozen=True)
class AxisSampling:
    """The sampling of one axis: output `i` has the input coordinate `(i * step + offset) / unit`.

    Attributes:
        size: The input size.
        output_size: The output size.
        step: The numerator of the distance between two consecutive outputs.
        offset: The numerator of the first output's coordinate.
        unit: The common denominator.
    """

    size: int
    output_size: int
    step: int
    offset: int
    unit: int

    def get_neighbours(self) -> tuple[Array, Array, Array]:
        """Return each output's lower and upper input index, and the upper weight times `unit`."""
        low, weight = np.divmod(np.arange(self.output_size) * self.step + self.offset, self.unit)
        return low.clip(0, self.size - 1), (low + 1).clip(0, self.size - 1), weight

    def apply_nearest_mode(self, mode: str) -> AxisSampling:
        """Return the sampling that, rounded half up, selects the inputs of `nearest_mode=mode`."""
        shift = {"floor": -self.unit, "ceil": self.unit - 1, "round_prefer_floor": -1}.get(mode, 0)
        return AxisSampling(
            self.size, self.output_size, 2 * self.step, 2 * self.offset + shift, 2 * self.unit
        )

    def get_nearest_indices(self) -> Array:
        """Return the nearest input index of each output. Ties round up."""
        low, high, weight = self.get_neighbours()
        return np.where(2 * weight >= self.unit, high, low)

    @property
    def is_repetition(self) -> bool:
        """Whether nearest sampling repeats every input the same integer number of times."""
        return np.array_equal(
            self.get_nearest_indices(), np.arange(self.size).repeat(self.output_size // self.size)
        )

    @property
    def is_centred(self) -> bool:
        """Whether the coordinates are half-pixel coordinates."""
        return 2 * self.offset == self.step - self.unit


def has_axis_sampling(attrs: Mapping[str, Any]) -> bool:
    """Return whether `compute_axis_samplings` supports a Resize with these attributes."""
    return (
        attrs.get("mode", "nearest") in ("nearest", "linear")
        and attrs.get("coordinate_transformation_mode", "half_pixel") in _COORDINATE_MODES
        and not attrs.get("antialias")
        and attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    )


def is_linear(attrs: Mapping[str, Any]) -> bool:
    """Return whether a Resize with these attributes interpolates linearly."""
    return bool(attrs.get("mode") == "linear")


def get_sizes_operand(attrs: Mapping[str, Any], output_shape: Sequence[int]) -> Array:
    """Return the `sizes` input with which a Resize produces `output_shape`."""
    return np.array(output_shape)[list(attrs.get("axes", range(len(output_shape))))]


def compute_axis_samplings(
    attrs: Mapping[str, Any], operands: Sequence[Array | None], shape: Sequence[int]
) -> dict[int, AxisSampling]:
    """Return the sampling of each axis that a Resize changes, by axis.

    Args:
        attrs: The node's attributes. The mode is nearest or linear, without antialiasing.
        operands: The values of the inputs `roi`, `scales` and `sizes`, with None for an absent one.
        shape: The shape of the input.
    """
    _, scales, sizes = [*operands, None, None][:3]
    samplings = {}
    for index, axis in enumerate(attrs.get("axes", range(len(shape)))):
        size = shape[axis]
        if sizes is not None and sizes.size:
            output_size = int(sizes[index])
            stride = Fraction(size, output_size)
        else:
            assert scales is not None
            output_size = int(np.float32(size) * scales[index])
            stride = 1 / Fraction(float(scales[index])).limit_denominator(_MAX_SCALE_DENOMINATOR)
        if stride != 1:
            samplings[axis % len(shape)] = _make_axis_sampling(attrs, size, output_size, stride)
    # onnxruntime copies the input if no size changes, regardless of the scales.
    changes_shape = any(sampling.output_size != sampling.size for sampling in samplings.values())
    return samplings if changes_shape else {}


def _make_axis_sampling(
    attrs: Mapping[str, Any], size: int, output_size: int, stride: Fraction
) -> AxisSampling:
    """Apply the coordinate mode and the rounding mode to `stride`, the inverse of the scale."""
    mode = attrs.get("coordinate_transformation_mode", "half_pixel")
    offset = (stride - 1) / 2
    if mode == "align_corners":
        stride = Fraction(size - 1, max(output_size - 1, 1))
    if mode in ("align_corners", "asymmetric") or (
        mode == "pytorch_half_pixel" and output_size == 1
    ):
        offset = Fraction(0)
    unit = lcm(stride.denominator, offset.denominator)
    sampling = AxisSampling(size, output_size, int(stride * unit), int(offset * unit), unit)
    if is_linear(attrs):
        return sampling
    return sampling.apply_nearest_mode(attrs.get("nearest_mode", "round_prefer_floor"))
