"""Matching of compiled and float detections, and its bounds at one confidence threshold."""

from dataclasses import dataclass
from math import sqrt

import numpy as np

from isp2npu.evaluation.detection.boxes import compute_iou
from isp2npu.evaluation.detection.decoders import Candidates
from isp2npu.evaluation.results import ThresholdScore
from isp2npu.evaluation.verdict import Z_SCORE, BoundChecker, compute_rate_allowance
from isp2npu.support.typing import Array

MAX_DETECTION_LOSS = 10.0
"""The default bound, in percent of the detections at a threshold."""

_MIN_MATCH_IOU = 0.7
"""Boxes match at this IoU. A higher value counts smaller displacements as missed detections."""
_MIN_MATCH_SCORE_RATIO = 0.25
"""Candidates below this fraction of a detection's score are skipped, which saves time."""
_NOISE_MARGIN = 0.1
"""Rounding noise moves a single score by up to this much, in either direction."""
_BIAS_MARGIN = 0.02
"""The tolerated systematic decrease of all scores."""


def match_scores(detections: Array, candidates: Candidates) -> Array:
    """Return for each detection the best score of an overlapping candidate of its class, or 0.

    Candidates are taken before NMS, because a near tie between two of them can change its result.

    Args:
        detections: One model's detections, as `select_detections` returns them.
        candidates: The other model's boxes and scores for the same image.
    """
    boxes, scores = candidates
    best_scores = np.zeros(len(detections))
    for index, row in enumerate(detections):
        if row[0] < scores.shape[1]:
            class_scores = scores[:, int(row[0])]
            indices = np.flatnonzero(class_scores > row[5] * _MIN_MATCH_SCORE_RATIO)
            is_match = compute_iou(row[None, 1:5], boxes[indices])[0] >= _MIN_MATCH_IOU
            best_scores[index] = class_scores[indices[is_match]].max(initial=0)
    return best_scores


@dataclass(frozen=True)
class Matches:
    """The score of each detection of one model, and that of its counterpart in the other."""

    scores: Array
    counterpart_scores: Array

    def count_detections(self, threshold: float) -> int:
        """Count the detections at or above `threshold`."""
        return int((self.scores >= threshold).sum())

    def count_unmatched(self, threshold: float, counterpart_threshold: float) -> int:
        """Count detections at `threshold` whose counterpart is under `counterpart_threshold`."""
        is_unmatched = self.counterpart_scores < counterpart_threshold
        return int(((self.scores >= threshold) & is_unmatched).sum())


def check_threshold(
    verdict: BoundChecker, threshold: float, expected: Matches, actual: Matches
) -> None:
    """Bound the missed and the spurious detections at `threshold`, and the net loss.

    Args:
        verdict: Receives the counts and the bound checks.
        threshold: The confidence threshold.
        expected: The float model's detections, matched in the compiled model.
        actual: The compiled model's detections, matched in the float model.
    """
    float_count, compiled_count = (
        matches.count_detections(threshold) for matches in (expected, actual)
    )
    missed_count, spurious_count = (
        matches.count_unmatched(threshold, threshold - _NOISE_MARGIN)
        for matches in (expected, actual)
    )
    verdict.result.thresholds.append(
        ThresholdScore(threshold, float_count, compiled_count, missed_count, spurious_count)
    )

    def check_loss(
        metric: str, loss_count: int, total_count: int, extra_allowance: float = 0.0
    ) -> None:
        if total_count:
            allowance = max(
                compute_rate_allowance(MAX_DETECTION_LOSS, total_count), extra_allowance
            )
            subject, loss = f"Detections at {threshold}", 100 * loss_count / total_count
            verdict.check_bound(
                "max_detection_loss", subject, metric, loss, MAX_DETECTION_LOSS, allowance
            )

    check_loss("missed %", missed_count, float_count)
    check_loss("spurious %", spurious_count, compiled_count)
    # Noise moves scores both ways, but saturation only lowers them (McNemar's test).
    lower_threshold = threshold - _BIAS_MARGIN
    decreased_count = expected.count_unmatched(threshold, lower_threshold)
    increased_count = actual.count_unmatched(lower_threshold, threshold)
    sampling_error = 100 * Z_SCORE * sqrt(decreased_count + increased_count) / max(float_count, 1)
    check_loss("net loss %", max(decreased_count - increased_count, 0), float_count, sampling_error)
