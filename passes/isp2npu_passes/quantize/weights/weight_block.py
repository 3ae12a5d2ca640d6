"""One block of a layer's least-squares problem, with its Hessian.

A long filter is divided into blocks of adjacent input channels, and correlations between blocks are
ignored. With this block-diagonal Hessian, the cost is linear in the length of the filter.
"""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.noise_model import UNIFORM_VARIANCE_DIVISOR
from isp2npu_passes.quantize.weights.linear_algebra import correlate_columns

_VALIDATION_FRACTION = 0.25
"""The fraction of rows, taken from the last samples, that validates the reconstruction. A larger
one detects overfitting more reliably, and leaves fewer rows for the Hessian."""
_BASE_DAMPING = 0.002
"""Relative to the mean input power. It keeps the Cholesky factorization stable however many rows
there are; a larger one makes GPTQ more like rounding to nearest."""


@dataclass
class WeightBlock:
    """The float weights and the sampled inputs of some adjacent input channels of a layer."""

    weights: Tensor
    fit_inputs: Tensor
    """The quantized input patches that the weights are fitted to, with their mean subtracted."""
    validation_inputs: Tensor
    """The same for the rows that are excluded from the fit."""
    hessian: Tensor
    """`fit_inputs.mT @ fit_inputs`: the Hessian of the squared output error, up to a constant."""
    partners: Array
    """For each weight, the other index of its pair (see `overflow_fix`), or -1."""

    @classmethod
    def from_inputs(
        cls, inputs: Tensor, weights: Tensor, partners: Array | None = None
    ) -> WeightBlock:
        """Split the rows of the zero-mean `inputs` for validation, and compute the Hessian."""
        fit_count = inputs.shape[1] - int(inputs.shape[1] * _VALIDATION_FRACTION)
        fit_inputs = inputs[:, :fit_count]
        hessian = correlate_columns(fit_inputs, fit_inputs)
        partners = np.full(weights.shape[1], -1) if partners is None else partners
        return cls(weights, fit_inputs, inputs[:, fit_count:], hessian, partners)

    def compute_damped_hessian(self, damping: float, unknown_count: int) -> Tensor:
        """Return the Hessian with a ridge term on its diagonal.

        Args:
            damping: The ridge relative to the mean input power, at one unknown per row.
            unknown_count: The number of weights that are solved for. The ridge grows with it.
        """
        row_count, hessian = self.fit_inputs.shape[1], self.hessian.clone()
        powers = hessian.diagonal(dim1=1, dim2=2)
        # The power of the rounding noise keeps the ridge positive for constant inputs.
        mean_power = powers.mean(1, True) + row_count / UNIFORM_VARIANCE_DIVISOR
        powers += (_BASE_DAMPING + damping * unknown_count / row_count) * mean_power
        return hessian
