"""Trainable, monotonically increasing tone curves from 0..1 to 0..1."""

import math
from typing import Literal

import torch
from torch import Tensor, nn

from isp2npu_models.backends import Signal

type CurveKind = Literal["gamma", "free"]

_MIN_INPUT = 1e-9
"""Keeps the gradient of a root finite at zero."""
_SEGMENT_COUNT = 12
"""Segments of a free curve. More fit better, but make a longer ONNX subgraph."""


class GammaCurve(nn.Module):
    """The power function x ** gamma."""

    def __init__(self, gamma: float = 1.0):
        """Start at the exponent `gamma`."""
        super().__init__()
        self.log_gamma = nn.Parameter(torch.tensor(math.log(gamma)))

    def forward(self, x: Signal) -> Signal:
        """Apply the curve to `x`."""
        return x.clamp(_MIN_INPUT, 1) ** self.log_gamma.exp()

    def inverse(self, y: Signal) -> Signal:
        """Apply the inverse curve to `y`."""
        return y.clamp(_MIN_INPUT, 1) ** (-self.log_gamma).exp()


class FreeCurve(nn.Module):
    """A piecewise linear curve, with shorter segments near 0. It is monotonic by construction."""

    knots: Tensor

    def __init__(self, gamma: float = 1.0):
        """Start as an approximation of x ** `gamma`."""
        super().__init__()
        self.register_buffer("knots", torch.linspace(0, 1, _SEGMENT_COUNT + 1) ** 2)
        self.log_rises = nn.Parameter((self.knots**gamma).diff().log())

    def forward(self, x: Signal) -> Signal:
        """Apply the curve to `x`."""
        return _evaluate_piecewise_linear(x, self.knots.diff(), self.log_rises.softmax(0))

    def inverse(self, y: Signal) -> Signal:
        """Apply the inverse curve to `y`."""
        return _evaluate_piecewise_linear(y, self.log_rises.softmax(0), self.knots.diff())


def _evaluate_piecewise_linear(x: Signal, widths: Tensor, rises: Tensor) -> Signal:
    starts = widths.cumsum(0) - widths
    return sum(
        ((x - start) / width).clamp(0, 1) * rise
        for start, width, rise in zip(starts, widths, rises, strict=True)
    )


def make_curve(curve_type: CurveKind, gamma: float = 1.0) -> GammaCurve | FreeCurve:
    """Return a curve of `curve_type` that starts as x ** `gamma`."""
    return GammaCurve(gamma) if curve_type == "gamma" else FreeCurve(gamma)
