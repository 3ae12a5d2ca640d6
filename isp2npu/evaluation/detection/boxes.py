"""Box overlap and non-maximum suppression (NMS)."""

import numpy as np

from isp2npu.support.typing import Array

MIN_SCORE = 0.005
"""The confidence threshold for mAP. A lower one raises recall slightly, and slows NMS."""

_NMS_IOU_THRESHOLD = 0.65
"""A lower threshold removes more duplicates, and more neighbouring objects."""
_MAX_CANDIDATES = 2000
"""The highest-scoring candidates that enter NMS. This bounds its time."""
_MAX_DETECTIONS = 100
"""Detections per image, as in the COCO evaluation."""
_MIN_UNION_AREA = 1e-9


def compute_iou(first: Array, second: Array) -> Array:
    """Compute the intersection over union of every pair of boxes.

    Args:
        first: Boxes [m, 4], as left, top, right and bottom.
        second: Boxes [n, 4].

    Returns:
        An array [m, n].
    """
    top_left = np.maximum(first[:, None, :2], second[:, :2])
    bottom_right = np.minimum(first[:, None, 2:], second[:, 2:])
    intersection = (bottom_right - top_left).clip(0).prod(2)
    first_areas, second_areas = ((boxes[:, 2:] - boxes[:, :2]).prod(1) for boxes in (first, second))
    union = first_areas[:, None] + second_areas - intersection
    return intersection / np.maximum(union, _MIN_UNION_AREA)


def select_detections(boxes: Array, scores: Array, min_score: float = MIN_SCORE) -> Array:
    """Apply greedy non-maximum suppression within each class.

    Args:
        boxes: Candidate boxes [n, 4].
        scores: Their scores [n, classes].
        min_score: Scores at or below this are discarded.

    Returns:
        Rows of class, left, top, right, bottom and score, by descending score.
    """
    box_indices, classes = np.nonzero(scores > min_score)
    candidate_scores = scores[box_indices, classes]
    order = np.argsort(-candidate_scores, kind="stable")[:_MAX_CANDIDATES]
    candidates = np.column_stack([classes, boxes[box_indices], candidate_scores])[order]
    detections: list[Array] = []
    while len(candidates) and len(detections) < _MAX_DETECTIONS:
        best, candidates = candidates[0], candidates[1:]
        detections.append(best)
        ious = compute_iou(best[None, 1:5], candidates[:, 1:5])[0]
        candidates = candidates[(candidates[:, 0] != best[0]) | (ious < _NMS_IOU_THRESHOLD)]
    return np.reshape(detections, (-1, 6))
