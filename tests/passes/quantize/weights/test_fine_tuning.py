"""Fine-tuning of the scales and biases of 4-bit weights."""

import numpy as np

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    count_operators,
    generate_feeds,
    make_profile,
)
from isp2npu.graph.recurrence import make_scan_node
from isp2npu_passes.quantize.weights import fine_tuning


def build_residual_model(seed):
    """Only some directions of the residual stream reach the output, and only through Relus.

    Layer-wise quantization weights each channel's error separately, so it cannot exploit that.
    """
    net = GraphBuilder((1, 3, 8, 8), seed=seed)
    y = net.Relu(net.conv(net.x, 3, 8, 1))
    for _ in range(3):
        y = net.Add(y, net.Relu(net.conv(y, 8, 8, 1)))
    return net.model(net.conv(y, 8, 1, 1))


def measure_snr(model):
    """Compile at maximum effort, and measure on samples that the compiler has not seen."""
    result = compile_model(model, "w4a8-npu", effort="max", calib=generate_feeds(model, 200))
    return compute_compiled_snr(model, result, generate_feeds(model, 64, seed=2))


def test_fine_tuning_improves_snr_over_layerwise_quantization(monkeypatch):
    models = [build_residual_model(seed) for seed in range(6)]
    tuned_snr = np.array([measure_snr(model) for model in models])
    monkeypatch.setattr(fine_tuning, "_MAX_STEP_COUNT", 0)
    gains = tuned_snr - [measure_snr(model) for model in models]
    assert gains.mean() > 0.8 and gains.min() > 0


def test_fine_tuning_supports_recurrences(monkeypatch):
    monkeypatch.setattr(fine_tuning, "_MAX_STEP_COUNT", 2)
    net = GraphBuilder((1, 3, 8, 8), opset=21)
    coefficients = [net.constant(np.full((4, 1), value)) for value in (0.6, 0.3, 0.1)]
    features = net.conv(net.x, 3, 4)
    net.nodes += make_scan_node("iir", features, coefficients, "filtered")
    model = net.model(net.conv("filtered", 4, 2))
    operators = list(isp2npu.Target.load("fir-iir-core").operators)
    target = make_profile(operators=operators, weights={"bits": 4})
    result = compile_model(model, target, effort="max")
    assert count_operators(result.model)["Scan"] == 1 and not result.host
    assert any("fine-tuning" in note for note in result.notes)
    assert compute_compiled_snr(model, result) > 15
