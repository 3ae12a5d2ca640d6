"""COCO mean average precision."""

import numpy as np
import pytest

from isp2npu.evaluation.detection.average_precision import compute_map


def test_map_counts_missed_objects_and_ignores_crowd_regions():
    ground_truth = [
        np.array([[0, 0, 0, 10, 10, 0], [0, 20, 20, 30, 30, 0], [0, 50, 50, 90, 90, 1]])
    ]
    detections = [np.array([[0, 60, 60, 70, 70, 0.9], [0, 0, 0, 10, 10, 0.8]])]
    assert compute_map(ground_truth, detections) == pytest.approx((50.5, 50.5), abs=0.1)
