"""Streaming error statistics of a tensor against its reference, in constant memory."""

from dataclasses import dataclass
from math import log10

import numpy as np

from isp2npu.support.typing import Array

DB_LIMIT = 200.0
"""Ratios are clamped to plus or minus this many dB, so that identical tensors have a finite SNR,
which JSON can represent."""

_NON_FINITE_ERROR = 1e100
"""Replaces an error that is NaN or infinite. Its square is still finite in float64."""


@dataclass
class ErrorAccumulator:
    """Accumulates the signal-to-noise ratio (SNR, also called SQNR) and the maximum error.

    The signal is the variance of the reference rather than its power, so a constant offset does not
    raise the SNR. Variances are merged with the pairwise update of Chan, Golub and LeVeque.

    Attributes:
        count: The number of finite reference values.
        mean: Their mean.
        squared_deviation: The sum of their squared deviations from `mean`.
        squared_error: The sum of the squared errors.
        max_abs_error: The maximum absolute error.
        shape_mismatch_count: The number of samples skipped because the two shapes differed.
    """

    count: int = 0
    mean: float = 0.0
    squared_deviation: float = 0.0
    squared_error: float = 0.0
    max_abs_error: float = 0.0
    shape_mismatch_count: int = 0

    def add(self, reference: Array, actual: Array) -> None:
        """Add one sample. Elements at which `reference` is not finite are ignored."""
        if reference.shape != actual.shape:
            self.shape_mismatch_count += 1
            return
        expected = reference.astype(np.float64).reshape(-1)
        errors = actual.reshape(-1) - expected
        is_finite = np.isfinite(expected)
        if not is_finite.all():
            expected, errors = expected[is_finite], errors[is_finite]
        if not expected.size:
            return
        np.nan_to_num(
            errors,
            copy=False,
            nan=_NON_FINITE_ERROR,
            posinf=_NON_FINITE_ERROR,
            neginf=_NON_FINITE_ERROR,
        )
        mean, total_count = float(expected.mean()), self.count + expected.size
        expected -= mean
        self.squared_deviation += float(np.einsum("i,i", expected, expected))
        self.squared_deviation += (mean - self.mean) ** 2 * self.count * expected.size / total_count
        self.mean += (mean - self.mean) * expected.size / total_count
        self.count = total_count
        self.squared_error += float(np.einsum("i,i", errors, errors))
        self.max_abs_error = max(self.max_abs_error, float(errors.max()), -float(errors.min()))

    @property
    def relative_noise(self) -> float:
        """Mean squared error over the reference's variance, or over its power if it is constant."""
        signal = self.squared_deviation or self.mean**2 * self.count
        max_ratio = 10 ** (DB_LIMIT / 10)
        if not signal:
            return max_ratio if self.squared_error else 1 / max_ratio
        return min(max(self.squared_error / signal, 1 / max_ratio), max_ratio)

    @property
    def snr(self) -> float:
        """The signal-to-noise ratio in dB."""
        return -10 * log10(self.relative_noise)


def count_classes(scores: Array, batch_size: int) -> int:
    """Return the number of classes, or 0 if `scores` is not one row of floats per sample."""
    sizes = [size for size in scores.shape[1:] if size != 1]
    is_row = len(sizes) == 1 and len(scores) == batch_size and scores.dtype.kind == "f"
    return sizes[0] if is_row else 0
