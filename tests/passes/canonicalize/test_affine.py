"""Folding of affine maps into weights."""

import onnx
import pytest

from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    count_operators,
    run_passes_through,
)


def add_batch_norm(net, x, channels):
    return net.BatchNormalization(
        x, *(net.normal(channels) for _ in range(3)), 0.5 + net.normal(channels) ** 2
    )


@pytest.mark.parametrize(
    "opset", [7, 9, 11, 13, 18, 21, 23, min(onnx.defs.onnx_opset_version(), 28)]
)
def test_batch_norm_and_pad_fold_at_every_opset(opset):
    net = GraphBuilder(opset=opset)
    pads = [0, 0, 1, 2, 0, 0, 0, 1]
    padded = net.Pad(net.x, pads=pads) if opset < 11 else net.Pad(net.x, pads)
    model = net.model(net.Relu(add_batch_norm(net, net.Conv(padded, net.normal(4, 3, 3, 3)), 4)))
    graph, _ = run_passes_through(model, "canonicalize")
    assert count_operators(graph) == {"Conv": 1, "Relu": 1}
    assert compute_compiled_snr(model, compile_model(model)) > 33


def test_offset_is_not_folded_through_padding():
    net = GraphBuilder()
    normalized = net.Div(net.Sub(net.x, net.normal(3, 1, 1)), 1 + net.normal(3, 1, 1) ** 2)
    model = net.model(net.conv(normalized, 3, 4))
    assert count_operators(run_passes_through(model, "canonicalize")[0]) == {"Sub": 1, "Conv": 1}
    result = compile_model(model)
    assert not result.host and compute_compiled_snr(model, result) > 30
