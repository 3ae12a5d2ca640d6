"""Vision local tone mapping (VLTM): a tone curve and a detail gain, both on luma only."""

import torch
from torch import nn

from isp2npu_models.backends import TORCH_BACKEND, Backend, Signal, round_ste
from isp2npu_models.curves import CurveKind, make_curve
from isp2npu_models.visionisp.filters import smooth_axis

OUTPUT_BITS = 12

_LUMA_WEIGHTS = (77, 150, 29)
"""BT.601's weights of red, green and blue, with 8 fractional bits."""
_BOX_TAPS = (1,) * 5
_UNIT_GAIN = 64
"""A detail gain of 1 in fixed point."""


def compute_luma(ops: Backend, rgb: Signal) -> Signal:
    """Return the luma of `rgb`, at the same bit depth."""
    with ops.name_scope("luma"):
        return ops.divide(
            sum(rgb[:, n : n + 1] * gain for n, gain in enumerate(_LUMA_WEIGHTS)) + 128, 256
        )


def shift_bit_depth(ops: Backend, x: Signal, in_bits: int, out_bits: int) -> Signal:
    """Convert `x` from `in_bits` to `out_bits` bits by a shift."""
    return (
        x * (1 << out_bits - in_bits)
        if out_bits >= in_bits
        else ops.divide(x, 1 << in_bits - out_bits)
    )


class Vltm(nn.Module):
    """Maps luma through a curve, and scales its difference from a 5 x 5 box filter."""

    def __init__(self, curve: CurveKind = "gamma"):
        """Start as the identity, with a tone curve of the type `curve`."""
        super().__init__()
        self.curve = make_curve(curve)
        self.detail = nn.Parameter(torch.ones(()))

    def forward(self, rgb: Signal, bits: int = 8, ops: Backend = TORCH_BACKEND) -> Signal:
        """Tone-map `rgb` of `bits` bits, and return RGB of OUTPUT_BITS bits."""
        luma, full_scale = compute_luma(ops, rgb), 1 << OUTPUT_BITS
        with ops.name_scope("curve"):
            mapped = ops.apply_table(
                luma, (1 << bits) - 1, lambda y: self.curve(y / (1 << bits)) * full_scale
            )
        with ops.name_scope("box"):
            low_pass = smooth_axis(ops, smooth_axis(ops, mapped, _BOX_TAPS, 3), _BOX_TAPS, 2)
        with ops.name_scope("detail"):
            boosted = low_pass + ops.divide(
                (mapped - low_pass) * round_ste(self.detail * _UNIT_GAIN), _UNIT_GAIN
            )
        return (shift_bit_depth(ops, rgb - luma, bits, OUTPUT_BITS) + boosted).clamp(
            0, full_scale - 1
        )
