"""The IoU of a mask, heatmap or score tensor with the float model's, at common thresholds."""

from typing import override

import numpy as np

from isp2npu.evaluation.quantities import Quantity
from isp2npu.evaluation.tasks.tensors import MIN_SNR, TensorEvaluator
from isp2npu.evaluation.verdict import BoundChecker, compute_rate_allowance
from isp2npu.support.typing import Array, Feed

THRESHOLDS = (0.25, 0.5, 0.8)
"""The scores at which applications commonly accept a detection or a pixel."""
MIN_IOU = 80.0
"""The default bound in percent: about 10% false negatives and 10% false positives."""
MAX_TRIALS_PER_SAMPLE = 8
"""The errors of neighbouring pixels are correlated, so one sample counts as at most this many
independent observations."""

_THRESHOLD_MARGIN = 0.05
"""A value that stays this close to a threshold has not crossed it."""
_MIN_DENSE_MEAN = 0.02
"""A map with this mean is not empty, even if no value reaches a threshold, as with disparity."""
_MIN_ACTIVE_SAMPLES = 4
"""With fewer samples that have foreground, the evaluator requests more."""


def has_foreground(probabilities: Array) -> bool:
    """Return whether a map holds anything but near-zero background."""
    return bool(probabilities.size) and bool(
        probabilities.max() >= THRESHOLDS[0] or probabilities.mean() >= _MIN_DENSE_MEAN
    )


class MaskEvaluator(TensorEvaluator):
    """Evaluates independent probabilities, such as the sparse output of a Sigmoid."""

    def __init__(self, quantity: Quantity):
        """Create an evaluator of `quantity`, with the SNR bound of a tensor."""
        super().__init__(quantity, MIN_SNR)
        self._active_count = 0
        self._counts = {threshold: np.zeros(3, np.int64) for threshold in THRESHOLDS}
        """For each threshold: the errors, the size of the union, and independent observations."""

    @override
    def add(self, feed: Feed, expected: Feed, actual: Feed) -> None:
        super().add(feed, expected, actual)
        reference, values = self._quantity.extract(expected), self._quantity.extract(actual)
        if reference.shape != values.shape:
            return
        self._active_count += has_foreground(reference)
        larger, smaller = np.maximum(reference, values), np.minimum(reference, values)
        for threshold, counts in self._counts.items():
            union = larger >= threshold
            union_size = int(union.sum())
            error_count = int((union & (smaller < threshold - _THRESHOLD_MARGIN)).sum())
            counts += (error_count, union_size, min(union_size, MAX_TRIALS_PER_SAMPLE))

    @property
    @override
    def needs_samples(self) -> bool:
        return self._active_count < min(self._sample_count, _MIN_ACTIVE_SAMPLES)

    @override
    def is_informative(self, feed: Feed, expected: Feed) -> bool:
        return has_foreground(self._quantity.extract(expected))

    @property
    @override
    def is_active(self) -> bool:
        return self._active_count > 0

    @override
    def finish(self, verdict: BoundChecker) -> None:
        self.check_snr(verdict, self._active_count)
        for threshold, counts in self._counts.items():
            error_count, union_size, trial_count = counts.tolist()
            if union_size:
                iou = 100 * (1 - error_count / union_size)
                allowance = compute_rate_allowance(MIN_IOU, trial_count)
                metric = f"IoU at {threshold}"
                verdict.check_bound(
                    "min_iou", self._quantity.label, metric, iou, MIN_IOU, allowance
                )
