"""Encodings of 16-bit samples as bytes, and their inverses: tone maps and the byte split."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from isp2npu_models.backends import Backend, Signal
from isp2npu_models.curves import CurveKind, make_curve

MAX_RAW_VALUE = 65535
_KNEE_WIDTH_FRACTION = 1 / 6
"""Past a knee, each factor of e takes this fraction of the range below the knee."""
_RESULT_BITS = 22
"""The fixed-point precision of a recombined value. float32 holds 24 bits exactly."""


def zero_missing_values(x: Signal, missing: int | None) -> Signal:
    """Replace the raw value `missing` by 0, which always means no measurement."""
    return x if missing is None else x * abs(x - missing).clamp(0, 1)


def normalize_depth(
    ops: Backend, x: Signal, target_level: int, level: Signal = None
) -> tuple[Signal, Signal]:
    """Scale `x` so that its 98th percentile is `target_level`. Valid samples stay nonzero.

    Returns:
        The scaled frame, and the level that it was divided by. That is `level` if given, else the
        percentile, or a higher level if the farthest sample would overflow 16 bits.
    """
    with ops.name_scope("normalise"):
        if level is None:
            percentile, max_sample = ops.compute_percentile(x, 50)
            level = percentile + (
                ops.divide(max_sample * target_level, MAX_RAW_VALUE) + 1 - percentile
            ).clamp(0)
        scaled = ops.divide(x * target_level + ops.divide(level, 2), level)
        return scaled + (x.clamp(0, 1) - scaled).clamp(0), level


@dataclass(frozen=True)
class Knee:
    """A companding curve: the identity up to `threshold`, and logarithmic above it.

    A range that is sized for ordinary frames then still holds every value that the sensor can
    report. A `threshold` of None gives the identity.
    """

    threshold: float | None

    def compress(self, x: Signal) -> Signal:
        """Apply the curve to `x`."""
        if self.threshold is None:
            return x
        width = self.threshold * _KNEE_WIDTH_FRACTION
        return (
            x.clamp(None, self.threshold) + ((x - self.threshold).relu() / width + 1).log() * width
        )

    def expand(self, x: Signal) -> Signal:
        """Apply the inverse curve to `x`."""
        if self.threshold is None:
            return x
        width = self.threshold * _KNEE_WIDTH_FRACTION
        return (
            x.clamp(None, self.threshold)
            + (((x - self.threshold).relu() / width).exp() - 1) * width
        )

    def compress_scalar(self, value: float) -> float:
        """Apply the curve to one number, in float64."""
        return float(self.compress(torch.tensor(float(value), dtype=torch.float64)))


class ToneMaps(nn.Module):
    """Encodes a value as several bytes, each a trainable curve over a window of its range.

    Decoding adds the results of the inverse curves. If the windows are adjacent, each result is the
    part of the value inside its window. If they are identical, each result is an equal fraction of
    it, and the sum averages their rounding errors.
    """

    def __init__(
        self,
        windows: Sequence[tuple[float, float]],
        knee: Knee,
        curve_type: CurveKind = "gamma",
        gammas: Sequence[float] | None = None,
    ):
        """Create one curve for each of `windows`, which are ranges of `knee`'s output."""
        super().__init__()
        self.windows, self.knee = list(windows), knee
        self.curves = nn.ModuleList(
            make_curve(curve_type, g) for g in gammas or [1.0] * len(windows)
        )

    def __len__(self) -> int:
        """Return the number of bytes."""
        return len(self.windows)

    def encode_channel(self, index: int, x: Signal) -> Signal:
        """Return channel `index` of the encoding of `x`, in 0..255 and not yet rounded."""
        low, high = self.windows[index]
        y = self.curves[index](((self.knee.compress(x) - low) / (high - low)).clamp(0, 1)) * 255
        # In the first channel, 0 is reserved for missing samples.
        return y if index else y + (x.clamp(0, 1) - y).relu()

    def decode_channel(self, index: int, byte: Signal) -> Signal:
        """Return what channel `index` adds to the lower end of the first window."""
        low, high = self.windows[index]
        value = self.curves[index].inverse(byte / 255) * (high - low) + low  # type: ignore[operator]
        start = float(self.knee.expand(torch.tensor(low)))
        return (self.knee.expand(value) - start).relu() / self.windows.count((low, high))

    def encode(self, ops: Backend, x: Signal, max_value: int = MAX_RAW_VALUE) -> list[Signal]:
        """Return one byte per channel, from lookup tables over 0..`max_value`."""
        channels = []
        for index in range(len(self)):
            with ops.name_scope(f"tone{index}"):
                channels.append(ops.apply_table(x, max_value, partial(self.encode_channel, index)))
        return channels

    def decode(self, ops: Backend, channels: Sequence[Signal]) -> Signal:
        """Recombine the bytes `channels` into a float, through tables of fixed-point values."""
        lowest = self.windows[0][0]
        span = float(self.knee.expand(torch.tensor(self.windows[-1][1]))) - lowest
        fixed_point_scale, parts = 2.0 ** (math.ceil(math.log2(span)) - _RESULT_BITS), []

        def decode_to_fixed_point(index: int, byte: Signal) -> Signal:
            return self.decode_channel(index, byte) / fixed_point_scale

        for index, byte in enumerate(channels):
            with ops.name_scope(f"inverse{index}"):
                parts.append(ops.apply_table(byte, 255, partial(decode_to_fixed_point, index)))
        return ops.to_float(sum(parts)) * fixed_point_scale + lowest

    def get_channel_scales(self) -> Tensor:
        """Return each channel's quantization scale while its curve is linear."""
        return torch.tensor([(high - low) / 255 for low, high in self.windows])


class ByteSplit(nn.Module):
    """Encodes a 16-bit value exactly, as its high and its low byte."""

    def __len__(self) -> int:
        """Return the number of bytes."""
        return 2

    def encode(self, ops: Backend, x: Signal, max_value: int = MAX_RAW_VALUE) -> list[Signal]:
        """Return the high and the low byte of `x`. `max_value` is unused."""
        with ops.name_scope("split"):
            high = ops.divide(x, 256)
            return [high, x - high * 256]

    def decode(self, ops: Backend, channels: Sequence[Signal]) -> Signal:
        """Recombine the high and the low byte into a float."""
        return ops.to_float(channels[0] * 256 + channels[1])

    def get_channel_scales(self) -> Tensor:
        """Return the quantization scale of each byte."""
        return torch.tensor([256.0, 1.0])
