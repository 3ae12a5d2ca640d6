"""Checks that a default onnxruntime session agrees with the emulator.

The two round a few values differently, and a deep network amplifies that until their rounding
errors are independent. Their difference then has twice the power of the quantization noise. So it
is measured relative to that noise, and not against a fixed SNR.
"""

from dataclasses import dataclass, field
from math import log10

import numpy as np

from isp2npu.evaluation.metrics import DB_LIMIT, ErrorAccumulator
from isp2npu.evaluation.quantities import Quantity, QuantityType
from isp2npu.evaluation.verdict import BoundChecker
from isp2npu.support.typing import Array, Feed

MAX_RUNTIME_NOISE = 6.0
"""The default bound, in dB above the quantization noise. Independent rounding errors give 3."""

_NEGLIGIBLE_SNR = 60.0
"""In dB. A tensor's quantization noise counts as at least this far below its signal."""
_NEGLIGIBLE_PROBABILITY = 0.01
"""The quantization noise of probabilities counts as at least one error of this size."""
_CONFIDENCE = 0.995
"""Of the F-test. A higher level fails fewer correct models, and misses more small faults."""
_DEGREES_PER_DENSE_SAMPLE = 16
_DEGREES_PER_SPARSE_SAMPLE = 2
"""The maximum degrees of freedom per sample. The errors within a sample are correlated, especially
if a single object causes all of them."""
_MAX_ERROR = 1e30
"""Keeps the fourth power of an error finite."""


@dataclass
class _NoiseStatistics:
    """Error statistics, with the fourth moment that gives the effective number of errors."""

    error: ErrorAccumulator = field(default_factory=ErrorAccumulator)
    fourth_moment: float = 0.0

    def add(self, reference: Array, actual: Array, value_type: QuantityType) -> None:
        if reference.shape == actual.shape:
            if value_type is QuantityType.INDEX:
                reference, actual = np.zeros(reference.shape), reference != actual
            errors = (actual - reference.astype(np.float64))[np.isfinite(reference)]
            squares = np.square(np.fmin(np.abs(errors), _MAX_ERROR))
            self.fourth_moment += float(np.einsum("i,i", squares, squares))
        self.error.add(reference, actual)

    def count_degrees_of_freedom(self, max_count: int) -> float:
        """Return the Welch-Satterthwaite estimate, clipped to between 1 and `max_count`."""
        power = min(self.error.squared_error, _MAX_ERROR**2)
        return float(np.clip(power**2 / (self.fourth_moment or np.inf), 1, max_count))


class RuntimeAgreement:
    """Compares onnxruntime with the emulator on one quantity."""

    def __init__(self, quantity: Quantity):
        """Create an empty comparison of `quantity`."""
        self._quantity = quantity
        self._quantization, self._runtime = _NoiseStatistics(), _NoiseStatistics()
        self._sample_count = 0

    def add(self, expected: Feed, emulated: Feed, executed: Feed) -> None:
        """Add a sample's outputs from the float model, the emulator and onnxruntime."""
        extract, value_type = self._quantity.extract, self._quantity.value_type
        self._quantization.add(extract(expected), extract(emulated), value_type)
        self._runtime.add(extract(emulated), extract(executed), value_type)
        self._sample_count += 1

    def finish(self, verdict: BoundChecker) -> None:
        """Apply the bound `max_runtime_noise`."""
        quantity = self._quantity
        runtime, quantization = self._runtime.error, self._quantization.error
        if not runtime.count:
            if (
                quantization.count
                and not quantization.shape_mismatch_count
                and not quantity.is_selection
            ):
                verdict.result.failures.append(
                    f"{quantity.label} has another shape in onnxruntime than in the emulator."
                )
            return
        # The floor keeps an almost exact model from failing on a negligible disagreement.
        signal_power = runtime.squared_error / runtime.relative_noise
        noise_floor = {
            QuantityType.TENSOR: signal_power / 10 ** (_NEGLIGIBLE_SNR / 10),
            QuantityType.PROBABILITY: _NEGLIGIBLE_PROBABILITY**2,
            QuantityType.INDEX: 1.0,
        }[quantity.value_type]
        ratio = (
            runtime.squared_error / max(quantization.squared_error, noise_floor)
            if runtime.squared_error
            else 0.0
        )
        noise_db = min(10 * log10(ratio), DB_LIMIT) if ratio else -DB_LIMIT
        bound, allowance = verdict.bounds.max_runtime_noise, 0.0
        if bound is None:
            bound = MAX_RUNTIME_NOISE
            allowance = self._compute_allowance() if noise_db > bound else 0.0
        metric = "onnxruntime's excess noise in dB"
        verdict.record_bound_check(
            "max_runtime_noise", quantity.label, metric, noise_db, bound, allowance
        )

    def _compute_allowance(self) -> float:
        """Return the sampling error of a ratio of two noise powers, in dB (an F-test)."""
        from scipy.special import fdtri

        is_dense = (
            self._quantity.value_type is QuantityType.TENSOR and not self._quantity.is_selection
        )
        per_sample = _DEGREES_PER_DENSE_SAMPLE if is_dense else _DEGREES_PER_SPARSE_SAMPLE
        degrees = (
            noise.count_degrees_of_freedom(per_sample * self._sample_count)
            for noise in (self._runtime, self._quantization)
        )
        return 10 * log10(fdtri(*degrees, _CONFIDENCE))
