"""Weight range estimation."""

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    generate_feeds,
    make_profile,
)
from isp2npu_passes.quantize.weights import weight_scales


def test_scale_search_finds_the_grid_of_low_bit_filters(monkeypatch):
    net = GraphBuilder()
    grid_values = net.random.integers(-6, 7, (16, 1, 3, 3))
    grid_values[:, :, 1, 1] = 6
    y = net.Conv(net.conv(net.x, 3, 16), 0.1 * grid_values, group=16)
    model = net.model(net.conv(y, 16, 4))
    searched_snr = compute_compiled_snr(model, compile_model(model, "w4a8-npu"))
    monkeypatch.setattr(weight_scales, "_MAX_CANDIDATE_COUNT", 1)
    assert searched_snr > compute_compiled_snr(model, compile_model(model, "w4a8-npu")) + 3


@pytest.mark.parametrize("bias_bits", [32, 16])
def test_bias_of_near_zero_weights_is_preserved(bias_bits):
    net = GraphBuilder()
    weights = net.normal(4, 3, 3, 3) * np.reshape([1e-9, 0, 0.2, 0.2], (4, 1, 1, 1))
    model = net.model(net.Conv(net.x, weights, [1.5, -2.0, 0, 0]))
    result = compile_model(model, make_profile(arithmetic={"bias_bits": bias_bits}))
    (y,) = isp2npu.CompiledModel(result.model)(generate_feeds(model, 1)[0]).values()
    assert np.abs(y[0, :2] - np.reshape([1.5, -2.0], (2, 1, 1))).max() < 0.02


def test_narrow_accumulator_cannot_overflow():
    net = GraphBuilder((1, 64, 6, 6))
    model = net.model(net.Conv(net.x, 1 + 0.1 * net.normal(2, 64, 3, 3)))
    result = compile_model(model, make_profile(arithmetic={"accumulator_bits": 22}))
    (layer,) = isp2npu.CompiledModel(result.model).emulator.layers.values()
    assert np.abs(layer.weights.filters.astype(int)).sum((1, 2, 3)).max() * 128 < 2**21
    assert compute_compiled_snr(model, result) > 20
