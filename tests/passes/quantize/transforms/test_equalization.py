"""Cross-layer equalization."""

import numpy as np
import pytest

from helpers.graph_builder import (
    GraphBuilder,
    build_imbalanced_block,
    compile_model,
    compute_compiled_snr,
)


@pytest.mark.parametrize(
    "activation", [lambda net, x: net.Relu(x), lambda net, x: net.LeakyRelu(x)]
)
@pytest.mark.parametrize("excite", [False, True])
def test_equalization_improves_snr_of_unequal_channels(activation, excite):
    model = build_imbalanced_block(activation, excite)
    baseline_snr = compute_compiled_snr(
        model, compile_model(model, passes=["quantize:factors=false"])
    )
    assert compute_compiled_snr(model, compile_model(model)) > max(baseline_snr + 8, 27)


def test_equalization_preserves_the_relu6_bound():
    model = build_imbalanced_block(lambda net, x: net.Clip(x, 0.0, 6.0))
    assert compute_compiled_snr(model, compile_model(model)) > 28


def test_transposed_weights_are_scaled_along_their_output_axis():
    net = GraphBuilder()
    gains = np.reshape([100, 1, 0.01, 1], (4, 1, 1))
    y = net.Relu(net.ConvTranspose(net.x, net.normal(3, 4, 2, 2) * gains, strides=[2, 2]))
    model = net.model(net.Transpose(net.Conv(y, net.normal(2, 4, 1, 1) / gains), perm=[0, 2, 3, 1]))
    assert compute_compiled_snr(model, compile_model(model)) > 32
