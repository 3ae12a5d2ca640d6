"""Squeeze without axes."""

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    generate_feeds,
)
from helpers.operator_models import declare_output
from isp2npu.graph.session import Session


def build_squeeze_model(add_head):
    net = GraphBuilder(("batch", 3, 8, 8))
    features = net.Squeeze(net.GlobalMaxPool(net.conv(net.x, 3, 5)))
    return declare_output(net.model(add_head(net, features)), 2)


@pytest.mark.parametrize(
    "add_head",
    [
        lambda net, x: net.MatMul(x, net.normal(5, 5)),
        lambda net, x: net.MatMul(x, net.normal(5, 1)),
        lambda net, x: net.Relu(x),
    ],
    ids=["matmul", "single_output", "relu"],
)
def test_squeeze_without_axes_matches_source_at_every_batch_size(add_head):
    model = build_squeeze_model(add_head)
    result = compile_model(model, effort="fast", threads=1)
    samples = generate_feeds(model, 24, seed=2)
    batches = [{"x": np.concatenate([feed["x"] for feed in samples[i::8]])} for i in range(8)]
    assert (
        compute_compiled_snr(model, result, samples) > 18
        and compute_compiled_snr(model, result, batches) > 18
    )


def test_squeeze_that_needs_batch_size_1_rejects_other_batch_sizes():
    model = build_squeeze_model(lambda net, x: net.Gemm(net.Unsqueeze(x, [0]), net.normal(5, 5)))
    result = compile_model(model, effort="fast", threads=1)
    assert compute_compiled_snr(model, result) > 18
    with pytest.raises(isp2npu.InputError, match="cannot run"):
        Session(result.model)({"x": np.zeros((3, 3, 8, 8), np.float32)})
