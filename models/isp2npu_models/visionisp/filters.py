"""The fixed-point filters that the ISP blocks are built from."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from isp2npu_models.backends import Backend, Signal, round_ste

BYTE_MIDPOINT = 128
BIAS_SCALE = 64
"""The pixel value that a bias parameter of 1 stands for, so that it trains at the weights' rate."""

_MAX_SHIFT = 12
"""The most fractional bits of a coefficient. More are finer, but widen the accumulator."""


def smooth_axis(
    ops: Backend, x: Signal, taps: Sequence[int], axis: int, spacing: int = 1
) -> Signal:
    """Return the mean of neighbours `spacing` apart along `axis`, weighted by `taps`."""
    radius = len(taps) // 2 * spacing
    margins = (radius, radius, 0, 0) if axis == 2 else (0, 0, radius, radius)
    padded, leading_axes = ops.pad_edge(x, *margins), [slice(None)] * axis
    shifted = (slice(n * spacing, n * spacing - 2 * radius or None) for n in range(len(taps)))
    parts = [padded[(*leading_axes, part)] for part in shifted]
    terms = [part * tap if tap > 1 else part for part, tap in zip(parts, taps, strict=True)]
    return ops.divide(sum(terms[1:], terms[0]), sum(taps))


def to_bytes(ops: Backend, x: Signal, bits: int) -> Signal:
    """Round the signal `x` from `bits` bits to 8."""
    return x if bits == 8 else ops.divide(x + (1 << bits - 9), 1 << bits - 8).clamp(0, 255)


class FixedPointConv(nn.Module):
    """A convolution from bytes to bytes, with 8-bit coefficients and one shift."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: int,
        groups: int = 1,
        zero_point: int = BYTE_MIDPOINT,
    ):
        """Create zero weights, and a bias at the byte range's midpoint."""
        super().__init__()
        self.groups, self.zero_point = groups, zero_point
        self.weight = nn.Parameter(torch.zeros(out_channels, in_channels // groups, kernel, kernel))
        self.bias = nn.Parameter(torch.full((out_channels,), BYTE_MIDPOINT / BIAS_SCALE))

    def accumulate(
        self, ops: Backend, x: Signal, strides: Sequence[int], bias: Tensor
    ) -> tuple[Signal, int]:
        """Return the accumulator and its number of fractional bits. `bias` is in pixel values."""
        max_weight = max(self.weight.detach().abs().max().item(), 1e-9)
        shift = min(max(math.floor(math.log2(127 / max_weight)), 0), _MAX_SHIFT)
        weights = round_ste(self.weight * (1 << shift)).clamp(-127, 127)
        sums = ops.convolve_integer(x, weights, self.zero_point, strides, self.groups)
        return sums + round_ste(bias * (1 << shift))[:, None, None], shift

    def forward(self, ops: Backend, x: Signal, strides: Sequence[int] = (1, 1)) -> Signal:
        """Filter the bytes `x`, rounding and saturating the result to bytes."""
        sums, shift = self.accumulate(ops, x, strides, self.bias * BIAS_SCALE + 0.5)
        return reduce_bit_depth(ops, sums, 8 + shift, 8)


def reduce_bit_depth(ops: Backend, x: Signal, in_bits: int, out_bits: int) -> Signal:
    """Saturate `x` at `in_bits` bits, and shift it right to `out_bits`."""
    return ops.divide(x.clamp(0, (1 << in_bits) - 1), 1 << in_bits - out_bits)
