"""The SNR of a quantity that has no more specific metric."""

from math import sqrt
from typing import override

import numpy as np

from isp2npu.evaluation.metrics import ErrorAccumulator
from isp2npu.evaluation.quantities import Quantity
from isp2npu.evaluation.results import QuantityScore
from isp2npu.evaluation.tasks.evaluator import Evaluator
from isp2npu.evaluation.verdict import BoundChecker
from isp2npu.support.typing import Feed

MIN_SNR = 10.0
"""In dB, for scores, offsets and features, in which few values affect the result. The error
has a tenth of the output's variance, and the correlation with the float output is 0.95."""
MIN_IMAGE_SNR = 15.0
"""In dB, for images and other maps of a few channels, in which every value is the result."""
MIN_LOGIT_SNR = 6.0
"""In dB. KL is the metric of logits, and ignores the many improbable classes."""
MIN_SNR_FLOOR = 3.0
"""In dB. Below this the output is mostly noise, so no sampling error lowers a bound further."""

_SAMPLING_ERROR_DB = 6.0
"""The allowance for one sample. SNR varies by 2 to 3 dB between images."""
_MIN_VALUE_COUNT = 64
"""With fewer values, the evaluator requests more samples."""
_ACTIVE_VARIANCE_RATIO = 4.0
"""A sample with this many times the variance of those so far shows that they had no foreground."""


class TensorEvaluator(Evaluator):
    """Evaluates a quantity by its SNR."""

    def __init__(self, quantity: Quantity, min_snr: float | None):
        """Bound the SNR of `quantity` by `min_snr` dB, or only report it if that is None."""
        self._quantity, self._min_snr = quantity, min_snr
        self._error = ErrorAccumulator()
        self._sample_count = 0

    @override
    def add(self, feed: Feed, expected: Feed, actual: Feed) -> None:
        self._error.add(self._quantity.extract(expected), self._quantity.extract(actual))
        self._sample_count += 1

    @property
    @override
    def needs_samples(self) -> bool:
        error = self._error
        if self._min_snr is None:
            return False
        is_sufficient = error.count >= _MIN_VALUE_COUNT and error.squared_deviation > 0
        return error.snr < self._min_snr or not is_sufficient

    @override
    def is_informative(self, feed: Feed, expected: Feed) -> bool:
        error, values = self._error, self._quantity.extract(expected)
        if error.count < _MIN_VALUE_COUNT or not values.size:
            return bool(values.size)
        variance = error.squared_deviation / error.count
        return bool(values.var(dtype=np.float64) > _ACTIVE_VARIANCE_RATIO * variance)

    @override
    def finish(self, verdict: BoundChecker) -> None:
        self.check_snr(verdict, self._sample_count)

    def check_snr(self, verdict: BoundChecker, sample_count: int) -> None:
        """Report the SNR, and bound it with the sampling error of a nonzero `sample_count`."""
        quantity, error, user_bound = self._quantity, self._error, verdict.bounds.min_snr
        if not error.count:
            return
        if quantity.span is not None:
            verdict.result.quantities.append(QuantityScore(quantity.label, error.snr))
        if self._min_snr is None or not sample_count or not verdict.bounds.uses_task_defaults:
            return
        # The user's bound applies to entire outputs. For a slice it only lowers the default.
        if user_bound is None or quantity.span is not None:
            bound = min(self._min_snr, user_bound or self._min_snr)
            headroom = max(bound - MIN_SNR_FLOOR, 0)
            allowance = min(_SAMPLING_ERROR_DB / sqrt(sample_count), headroom)
            verdict.record_bound_check(
                "min_snr", quantity.label, "SNR", error.snr, bound, allowance
            )
