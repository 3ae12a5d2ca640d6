"""Equalization scales are applied by the host on both sides of a host round trip."""

import numpy as np
import pytest

from helpers.graph_builder import GraphBuilder, compile_model, compute_compiled_snr, generate_feeds

CHANNEL_GAINS = np.geomspace(0.1, 100, 16)


def build_unequal_input_and_output(builder):
    """Every channel contributes equally, and the host operator does not mix channels."""
    features = builder.MatMul(builder.x, builder.normal(8, 16) * CHANNEL_GAINS)
    sums = builder.CumSum(features, 1)
    return builder.MatMul(sums, builder.normal(16, 4) / CHANNEL_GAINS[:, None])


def build_unequal_output(builder):
    """Every channel contributes equally, and the normalization's weights make them unequal."""
    features = builder.MatMul(builder.x, builder.normal(8, 16))
    bias = builder.normal(16) * CHANNEL_GAINS / 10
    normalized = builder.LayerNormalization(features, CHANNEL_GAINS, bias)
    return builder.MatMul(normalized, builder.normal(16, 4) / CHANNEL_GAINS[:, None])


def build_unequal_normalization_input(builder):
    """The mean that LayerNormalization subtracts is far larger than the small channels.

    The output therefore hardly depends on them, and equalization can gain only about 9 dB.
    """
    features = builder.MatMul(builder.x, builder.normal(8, 16) * CHANNEL_GAINS)
    normalized = builder.LayerNormalization(features, 1 / CHANNEL_GAINS, builder.normal(16) / 100)
    hidden = builder.MatMul(normalized, builder.normal(16, 16))
    hidden = builder.Tanh(builder.Add(hidden, builder.normal(16) / 10))
    return builder.MatMul(hidden, builder.normal(16, 4))


@pytest.mark.parametrize(
    ("build_output", "host_operator", "min_snr", "min_gain"),
    [
        (build_unequal_input_and_output, "CumSum", 27, 20),
        (build_unequal_output, "LayerNormalization", 33, 25),
        (build_unequal_normalization_input, "LayerNormalization", 31, 7),
    ],
)
def test_boundary_scaling_preserves_small_channels(build_output, host_operator, min_snr, min_gain):
    builder = GraphBuilder((1, 9, 8))
    model = builder.model(build_output(builder))
    result = compile_model(model)
    host_operators = [node.op_type for node in result.model.graph.node if node.name in result.host]
    assert set(host_operators) == {host_operator, "Mul"} and result.after.host_round_trips == 1
    # Each sample has only 36 outputs, so with few samples one clipped value would decide the SNR.
    samples = generate_feeds(model, 200, seed=2)
    baseline = compile_model(model, passes=["quantize:factors=false"])
    snr = compute_compiled_snr(model, result, samples)
    assert snr > min_snr
    assert snr - compute_compiled_snr(model, baseline, samples) > min_gain
