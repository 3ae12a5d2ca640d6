"""The vision denoiser: a classical ISP filter bank with 30 trainable parameters.

The frame is decomposed into horizontal and vertical detail bands, an octave apart, as in an
undecimated wavelet transform. A lookup table maps the local strength of luma edges to each band's
gain, so detail is kept at edges and removed in flat regions. Luma and chroma (YCoCg) have separate
tables.
"""

from functools import partial

import torch
from torch import nn

from isp2npu_models.backends import TORCH_BACKEND, Backend, Signal, round_ste
from isp2npu_models.visionisp.filters import smooth_axis

_OCTAVE_COUNT = 4
_TRIANGLE_TAPS = (1, 2, 1)
_UNIT_GAIN = 256
"""A gain of 1 in fixed point."""
_INDICES_PER_LEVEL = 8
"""Gain-table entries per 8-bit level of edge strength. More are finer, but saturate sooner."""
_TRANSITION_SLOPE = 2.5
"""The slope from the flat gain to the edge gain, over the logarithm of the edge strength."""


class Denoiser(nn.Module):
    """Attenuates each detail band by a gain that depends on the local edge strength."""

    def __init__(self, variance: float = 0.06):
        """Start with edge thresholds for Gaussian noise of `variance`, on a 0..1 scale."""
        super().__init__()
        sigma = 255 * min(variance, 0.1) ** 0.5 + 1
        edges = 0.2 * sigma * _INDICES_PER_LEVEL * 0.55 ** torch.arange(_OCTAVE_COUNT)
        flat = torch.linspace(-3, 0, _OCTAVE_COUNT)
        # Rows are octaves; columns are luma and chroma.
        self.log_strength = nn.Parameter(torch.stack([edges, 2 * edges], 1).log())
        self.flat_gain = nn.Parameter(torch.stack([flat, flat - 1], 1))
        self.edge_gain = nn.Parameter(torch.zeros(_OCTAVE_COUNT, 2))
        self.coarser_share = nn.Parameter(torch.zeros(_OCTAVE_COUNT))
        self.log_contrast = nn.Parameter(torch.zeros(2))

    def forward(self, rgb: Signal, bits: int = 12, ops: Backend = TORCH_BACKEND) -> Signal:
        """Denoise `rgb`. Input and output have `bits` bits, which is 12 or more."""
        midpoint = 1 << bits - 1
        red, green, blue = (rgb[:, n : n + 1] for n in range(3))
        red_blue_mean = ops.divide(red + blue, 2)
        luma = ops.divide(red_blue_mean + green, 2) - midpoint
        chroma = ops.concatenate([ops.divide(red - blue, 2), ops.divide(green - red_blue_mean, 2)])
        with ops.name_scope("luma"):
            luma_bands, luma = _decompose_bands(ops, luma)
        with ops.name_scope("chroma"):
            chroma_bands, chroma = _decompose_bands(ops, chroma)
        for axis in (2, 3):
            coarser = None
            for octave in reversed(range(_OCTAVE_COUNT)):
                with ops.name_scope(f"octave{octave}{'yx'[axis - 2]}"):
                    edges = abs(luma_bands[octave, axis])
                    for smoothing_axis in (2, 3):
                        edges = smooth_axis(ops, edges, (1, 1, 1), smoothing_axis, 1 << octave)
                    # In heavy noise, an edge is detected better in the next coarser octave.
                    coarser_weight = round_ste(self.coarser_share[octave].sigmoid() * _UNIT_GAIN)
                    index = edges * _UNIT_GAIN if coarser is None else coarser * 2 * coarser_weight
                    if coarser is not None:
                        index = index + edges * (_UNIT_GAIN - coarser_weight)
                    index = ops.divide(index, (_UNIT_GAIN << bits - 8) // _INDICES_PER_LEVEL).clamp(
                        0, 255
                    )
                    coarser = edges
                    luma = luma + self._attenuate_band(
                        ops, luma_bands[octave, axis], index, octave, 0
                    )
                    chroma = chroma + self._attenuate_band(
                        ops, chroma_bands[octave, axis], index, octave, 1
                    )
        # Clipped noise lowers the contrast, which these gains restore.
        gains = round_ste(self.log_contrast.exp() * _UNIT_GAIN)
        luma, chroma = (
            ops.divide(luma * gains[0], _UNIT_GAIN) + midpoint,
            ops.divide(chroma * gains[1], _UNIT_GAIN),
        )
        chroma_orange, chroma_green = chroma[:, :1], chroma[:, 1:]
        red_blue_mean = luma - chroma_green
        return ops.concatenate(
            [red_blue_mean + chroma_orange, luma + chroma_green, red_blue_mean - chroma_orange]
        ).clamp(0, 2 * midpoint - 1)

    def _attenuate_band(
        self, ops: Backend, band: Signal, edges: Signal, octave: int, component: int
    ) -> Signal:
        with ops.name_scope(("luma_gain", "chroma_gain")[component]):
            return ops.divide(
                band * ops.apply_table(edges, 255, partial(self._compute_gain, octave, component)),
                _UNIT_GAIN,
            )

    def _compute_gain(self, octave: int, component: int, edges: Signal) -> Signal:
        flat, edge = (
            3 * g[octave, component].sigmoid() for g in (self.flat_gain - 1, self.edge_gain)
        )
        is_edge = (
            ((edges + 1).log() - self.log_strength[octave, component]) * _TRANSITION_SLOPE
        ).sigmoid()
        return is_edge * ((edge - flat) * _UNIT_GAIN) + flat * _UNIT_GAIN


def _decompose_bands(ops: Backend, x: Signal) -> tuple[dict[tuple[int, int], Signal], Signal]:
    """Return the detail band of each octave and axis, and the residual. Their sum is `x`."""
    bands = {}
    for octave in range(_OCTAVE_COUNT):
        for axis in (2, 3):
            low_pass = smooth_axis(ops, x, _TRIANGLE_TAPS, axis, 1 << octave)
            bands[octave, axis], x = x - low_pass, low_pass
    return bands, x
