"""Folding of explicit padding, and padding on which runtimes disagree."""

import pytest

from helpers.graph_builder import (
    GraphBuilder,
    compute_snr,
    count_operators,
    generate_feeds,
    run_passes_through,
)
from helpers.operator_models import build_operator_model
from isp2npu.graph.convert import to_model

DYNAMIC_SHAPE = (1, 3, "height", "width")


def assert_exact_at_sizes(model, graph, sizes):
    for size in sizes:
        assert compute_snr(model, to_model(graph), generate_feeds(model, 1, side=size)) > 90, size


def test_nonzero_padding_is_not_folded():
    net = GraphBuilder()
    model = net.model(net.conv(net.Pad(net.x, [0, 0, 1, 1] * 2, 0.5), 3, 4))
    assert count_operators(run_passes_through(model, "canonicalize")[0])["Pad"] == 1


@pytest.mark.parametrize(("kernel", "stride", "pad"), [(3, 2, 1), (2, 2, 1), (3, 3, 2), (4, 3, 0)])
def test_ceil_mode_pool_is_exact_at_every_size(kernel, stride, pad):
    attrs = {"kernel_shape": [kernel] * 2, "strides": [stride] * 2, "pads": [pad] * 4}
    model = build_operator_model(
        lambda net, x: net.AveragePool(x, ceil_mode=1, count_include_pad=1, **attrs),
        shape=DYNAMIC_SHAPE,
    )
    graph, _ = run_passes_through(model, "canonicalize")
    (pool,) = (node for node in graph.nodes if node.op == "AveragePool")
    assert not pool.attrs.get("count_include_pad")
    assert_exact_at_sizes(model, graph, range(5, 12))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("op", ["Conv", "AveragePool"])
def test_negative_same_padding_is_exact_at_every_size(op, auto_pad):
    def add_window(net, x):
        weights = [net.normal(4, 4, 1, 2)] if op == "Conv" else []
        return getattr(net, op)(x, *weights, kernel_shape=[1, 2], strides=[6, 6], auto_pad=auto_pad)

    model = build_operator_model(add_window, shape=DYNAMIC_SHAPE)
    assert_exact_at_sizes(model, run_passes_through(model, "canonicalize")[0], range(7, 14))
