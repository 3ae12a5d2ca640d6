"""Depth metrics and their default bound."""

import numpy as np
import pytest

import isp2npu
from helpers.evaluation_models import compile_fast, list_violated_bounds
from helpers.graph_builder import GraphBuilder
from isp2npu.evaluation.tasks.depth import DepthErrors


def test_depth_metrics_use_the_range_of_the_output():
    errors = DepthErrors(peak=1.0)
    depths = np.array([0.1, 0.3, 1.5])
    errors.add(depths, depths + 0.015, depths > 0)
    scores = errors.compute_scores()
    assert [score.range for score in scores] == ["all", "0 to 0.125", "0.25 to 0.5", "from 0.5"]
    assert scores[0].psnr == pytest.approx(40)


def test_depth_is_bounded_by_its_relative_error():
    def build_model(gain):
        builder = GraphBuilder((1, 1, 16, 16))
        return builder.model(builder.Conv(builder.x, np.full((1, 1, 1, 1), gain)))

    frames = np.random.default_rng(0).integers(1000, 9000, (16, 1, 16, 16)).astype(np.uint16)
    for gain, expected_flags in ((1.0, set()), (1.1, {"--max-depth-error"})):
        compiled = compile_fast(build_model(gain), frames, std=1000, passes=["split16:steps=0"])
        result = isp2npu.verify(build_model(1.0), compiled.model, frames)
        assert {flag for flag, _ in list_violated_bounds(result)} == expected_flags
