"""The bounds on detections at one threshold."""

import numpy as np
import pytest

from isp2npu.config.bounds import Bounds
from isp2npu.evaluation.detection.thresholds import Matches, check_threshold
from isp2npu.evaluation.results import Verification
from isp2npu.evaluation.verdict import BoundChecker


@pytest.mark.parametrize(
    ("float_scores", "compiled_scores", "expected_pass"),
    [
        ([0.51] * 100, [0.49] * 100, True),
        ([0.53, 0.47] * 100, [0.47, 0.53] * 100, True),
        ([0.6, 0.9], [0.3, 0.9], True),
        ([0.6, 0.9] * 50, [0.3, 0.9] * 50, False),
        ([0.1, 0.9] * 50, [0.6, 0.9] * 50, False),
    ],
    ids=["at_threshold", "noise", "one_of_two", "missed", "spurious"],
)
def test_threshold_tolerates_noise_and_small_samples(float_scores, compiled_scores, expected_pass):
    verdict = BoundChecker(Bounds(), Verification(1, "emulator", []))
    scores = np.array([float_scores, compiled_scores])
    check_threshold(verdict, 0.5, Matches(*scores), Matches(*scores[::-1]))
    assert verdict.result.passed == expected_pass
