"""The default bounds of a classifier."""

import numpy as np

import isp2npu
from helpers.evaluation_models import compile_fast, list_violated_bounds
from helpers.graph_builder import GraphBuilder, generate_feeds
from isp2npu.graph.session import Session


def test_classifier_is_bounded_by_kl_and_top1():
    def build_model(bias):
        builder = GraphBuilder((1, 3, 4, 4))
        logits = builder.Gemm(
            builder.Flatten(builder.x), builder.normal(48, 10), bias * np.arange(10.0)
        )
        return builder.model(builder.Reshape(builder.Softmax(logits), [1, 10, 1, 1]))

    model = build_model(0)
    samples = generate_feeds(model, 100)
    labels = [next(iter(outputs.values())).argmax() for outputs in map(Session(model), samples)]
    assert isp2npu.verify(model, compile_fast(model, samples).model, samples, labels).passed
    result = isp2npu.verify(model, compile_fast(build_model(0.6), samples).model, samples, labels)
    assert {flag for flag, _ in list_violated_bounds(result)} == {"--max-kl", "--max-top1-drop"}
