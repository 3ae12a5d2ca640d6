"""Agreement and IoU of class maps."""

import numpy as np
import pytest

import isp2npu
from helpers.evaluation_models import compile_fast, list_violated_bounds
from helpers.graph_builder import GraphBuilder, generate_feeds


def test_class_map_metrics_do_not_depend_on_class_order():
    def build_model(order, bias=0.0):
        builder = GraphBuilder((1, 3, 16, 16))
        logits = builder.Conv(
            builder.x, builder.normal(9, 3, 3, 3)[order], (bias * np.arange(9.0))[order]
        )
        return builder.model(builder.ArgMax(logits, axis=1, keepdims=0))

    scores = []
    for order in (np.arange(9), np.array([4, 0, 8, 1, 7, 2, 6, 3, 5])):
        model = build_model(order)
        samples = generate_feeds(model)
        result = isp2npu.verify(model, compile_fast(model, samples).model, samples)
        assert result.passed
        scores.append((result.outputs[0].agreement, result.outputs[0].iou))
    assert scores[0] == pytest.approx(scores[1], abs=1) and min(scores[0]) > 95
    result = isp2npu.verify(model, compile_fast(build_model(order, 0.6), samples).model, samples)
    assert {flag for flag, _ in list_violated_bounds(result)} == {"--min-agreement", "--min-iou"}
