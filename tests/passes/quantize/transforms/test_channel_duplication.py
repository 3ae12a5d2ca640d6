"""Channel duplication with dither."""

import numpy as np
import pytest

from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    make_profile,
)
from helpers.quantization import compute_min_layer_snr, find_rule_violations
from helpers.random_graphs import BLOCK_BUILDERS, build_random_model
from isp2npu_passes.quantize.transforms import channel_duplication


def build_sensitive_channel_model():
    """After a costly layer, a cheap one whose first channel has a large constant offset."""
    net = GraphBuilder((1, 3, 16, 16))
    y = net.Relu(net.conv(net.Relu(net.conv(net.x, 3, 64)), 64, 64))
    y = net.conv(net.AveragePool(y, kernel_shape=[2, 2], strides=[2, 2]), 64, 12, kernel=1)
    y = net.Conv(y, np.ones((12, 1, 1, 1)), np.append(20.0, np.zeros(11)), group=12)
    weights = net.normal(4, 12, 1, 1)
    return net.model(net.Conv(y, weights, -20 * weights[:, 0, 0, 0]))


def test_duplication_improves_snr_within_its_mac_budget():
    model = build_sensitive_channel_model()
    result, baseline = compile_model(model), compile_model(model, passes=["quantize:copies=false"])
    assert compute_compiled_snr(model, result) > compute_compiled_snr(model, baseline) + 5
    assert 1 < result.after.multiplications / baseline.after.multiplications < 1.08
    assert not find_rule_violations(result)
    assert compute_min_layer_snr(model, result) > 12


@pytest.mark.parametrize("target", ["w4a8-npu", "int16x8-npu"])
def test_no_duplication_if_weights_have_fewer_bits_than_activations(target):
    result = compile_model(build_sensitive_channel_model(), target)
    assert result.after.multiplications == result.before.multiplications


def test_duplication_respects_the_channel_limit_and_a_mac_budget(monkeypatch):
    monkeypatch.setattr(channel_duplication, "_MAX_COST_INCREASE", 10)
    monkeypatch.setattr(channel_duplication, "_MIN_GAIN_PER_COST", 0)
    model = build_sensitive_channel_model()
    limited = compile_model(model, make_profile(limits={"channels": 80}))
    weight_shapes = [tensor.dims for tensor in limited.model.graph.initializer]
    assert max(max(shape) for shape in weight_shapes if len(shape) == 4) == 80
    result = compile_model(model, passes=["fir-iir:macs=0.5,steps=0"])
    assert result.after.multiplications <= 0.5 * result.before.multiplications


@pytest.mark.parametrize("seed", range(200, 200 + 2 * len(BLOCK_BUILDERS)))
def test_duplicating_every_eligible_channel_preserves_accuracy(seed, monkeypatch):
    model = build_random_model(seed)
    baseline_snr = compute_compiled_snr(
        model, compile_model(model, passes=["quantize:copies=false"])
    )
    monkeypatch.setattr(channel_duplication, "_MAX_COST_INCREASE", 100)
    monkeypatch.setattr(channel_duplication, "_MIN_GAIN_PER_COST", 0)
    assert compute_compiled_snr(model, compile_model(model)) > baseline_snr - 2
