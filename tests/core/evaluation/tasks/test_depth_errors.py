"""Depth metrics."""

import numpy as np
import pytest

from isp2npu.evaluation.tasks.depth import DepthErrors


def test_depth_metrics_match_analytic_values():
    errors = DepthErrors()
    errors.add(np.array([500, 4000, 0]), np.array([510, 3970, 99]), np.array([True, True, False]))
    overall, near, far = errors.compute_scores()
    assert (overall.mae, overall.rmse, overall.relative) == pytest.approx((20, 500**0.5, 1.375))
    assert (near.range, near.mae, far.range, far.psnr) == (
        "0 to 1000",
        10,
        "4000 to 8000",
        pytest.approx(66.79, abs=0.01),
    )
