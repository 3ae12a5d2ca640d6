"""Agreement and IoU of class indices, which do not depend on how the classes are numbered."""

from collections import Counter
from typing import override

import numpy as np

from isp2npu.evaluation.quantities import Quantity
from isp2npu.evaluation.tasks.classification import SOFTMAX_SUM_TOLERANCE
from isp2npu.evaluation.tasks.evaluator import Evaluator
from isp2npu.evaluation.tasks.masks import MAX_TRIALS_PER_SAMPLE, MIN_IOU
from isp2npu.evaluation.verdict import BoundChecker, compute_rate_allowance
from isp2npu.support.typing import Array, Feed

MIN_AGREEMENT = 88.0
"""The default bound in percent. Changed decisions are mostly near ties, so this corresponds to a
loss of about 3 points of accuracy."""

_MIN_TRIAL_COUNT = 8
"""With fewer independent observations, the evaluator requests more samples."""


def find_class_axis(probabilities: Array) -> int | None:
    """Return the axis along which `probabilities` sum to 1, if there is one."""
    axes = (axis for axis in range(1, probabilities.ndim) if probabilities.shape[axis] > 1)
    for axis in axes:
        if np.allclose(probabilities.sum(axis), 1, atol=SOFTMAX_SUM_TOLERANCE):
            return axis
    return None


class ClassMapEvaluator(Evaluator):
    """Evaluates class indices, such as a segmentation map."""

    def __init__(self, quantity: Quantity, class_axis: int | None = None):
        """Create an evaluator without samples.

        Args:
            quantity: The output of an ArgMax, a comparison or a Softmax.
            class_axis: The axis of a Softmax, or None if `quantity` already holds indices.
        """
        self._quantity, self._class_axis = quantity, class_axis
        self._expected_counts: Counter[float] = Counter()
        self._actual_counts: Counter[float] = Counter()
        self._matched_counts: Counter[float] = Counter()
        self._trial_count = self._foreground_trial_count = 0
        self._is_map = False

    @override
    def add(self, feed: Feed, expected: Feed, actual: Feed) -> None:
        reference, classes = self._extract_classes(expected), self._extract_classes(actual)
        if reference.shape != classes.shape or not reference.size:
            return
        expected_counts, actual_counts = _count_classes(reference), _count_classes(classes)
        self._expected_counts += expected_counts
        self._actual_counts += actual_counts
        if self._quantity.is_selection:
            self._matched_counts += expected_counts & actual_counts
        else:
            self._matched_counts += _count_classes(reference[reference == classes])
            self._is_map = reference.size > len(np.atleast_1d(reference))
        foreground_size = reference.size - min(
            max(counts.values()) for counts in (expected_counts, actual_counts)
        )
        self._trial_count += min(reference.size, MAX_TRIALS_PER_SAMPLE)
        self._foreground_trial_count += min(foreground_size, MAX_TRIALS_PER_SAMPLE)

    @property
    @override
    def needs_samples(self) -> bool:
        count = self._foreground_trial_count if self._is_map else self._trial_count
        return count < _MIN_TRIAL_COUNT

    @override
    def is_informative(self, feed: Feed, expected: Feed) -> bool:
        return not self._is_map or len(np.unique(self._extract_classes(expected))) > 1

    @property
    @override
    def is_active(self) -> bool | None:
        return len(self._expected_counts) > 1 if self._is_map else None

    @override
    def finish(self, verdict: BoundChecker) -> None:
        if not self._trial_count:
            return
        label, iou = self._quantity.label, self._compute_iou()
        agreement = 100 * self._matched_counts.total() / self._expected_counts.total()
        # The last rows of a selection are near ties among the background.
        default = None if self._quantity.is_selection else MIN_AGREEMENT
        allowance = compute_rate_allowance(MIN_AGREEMENT, self._trial_count)
        verdict.check_bound("min_agreement", label, "agreement", agreement, default, allowance)
        if iou is not None:
            allowance = compute_rate_allowance(MIN_IOU, max(self._foreground_trial_count, 1))
            verdict.check_bound("min_iou", label, "IoU", iou, MIN_IOU, allowance)
        for score in verdict.result.outputs:
            if score.name == self._quantity.output and self._quantity.span is None:
                score.agreement, score.iou = agreement, iou

    def _compute_iou(self) -> float | None:
        """Return the IoU in percent, pooled over all classes but the most frequent one."""
        ((background, _),) = self._expected_counts.most_common(1)
        expected_size, actual_size, intersection = (
            counts.total() - counts[background]
            for counts in (self._expected_counts, self._actual_counts, self._matched_counts)
        )
        union = expected_size + actual_size - intersection
        return 100 * intersection / union if self._is_map and union else None

    def _extract_classes(self, outputs: Feed) -> Array:
        values = self._quantity.extract(outputs)
        return values if self._class_axis is None else values.argmax(self._class_axis)


def _count_classes(classes: Array) -> Counter[float]:
    values, counts = np.unique(classes, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))
