"""No weights can saturate the int16 sums of onnxruntime's x86 kernels."""

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
    compute_snr,
    generate_feeds,
    make_profile,
)
from helpers.quantization import (
    build_single_layer,
    build_wide_input_block,
    compute_max_runtime_error,
    generate_extreme_samples,
    run_default_session,
)
from isp2npu_passes.quantize.weights import fine_tuning


def compute_max_pair_sums(model):
    """For each weighted layer, the largest |w0 + w1| of two weights that `pmaddubsw` combines."""
    sums = []
    for layer in isp2npu.CompiledModel(model).emulator.layers.values():
        if layer.weights is not None:
            filters = layer.weights.filters
            rows = filters.transpose(0, 2, 3, 1).reshape(len(filters), -1).astype(int)
            sums.append(np.abs(rows[:, :-1:2] + rows[:, 1::2]).max())
    return sums


def generate_sparse_samples(model):
    """The input's range is -1..1, but adjacent values are never large together."""
    samples = [{"x": feed["x"] / 2} for feed in generate_feeds(model)]
    samples[0]["x"].flat[[0, -1]] = -1, 1
    samples[1]["x"].flat[[0, -1]] = 1, -1
    return samples


LAYERS = {
    "symmetric kernel": build_single_layer("Conv", 8, (16, 8, 3, 3)),
    "pointwise": build_single_layer("Conv", 6, (5, 6, 1, 1)),
    "odd channel count": build_single_layer("Conv", 3, (8, 3, 3, 3), pads=[1] * 4),
    "pairs that span blocks": build_single_layer("Conv", 75, (4, 75, 3, 3)),
    "grouped": build_single_layer("Conv", 6, (4, 3, 3, 2), group=2),
    "channel multiplier": build_single_layer("Conv", 4, (8, 1, 3, 3), group=4),
    "depthwise": build_single_layer("Conv", 16, (16, 1, 3, 3), group=16),
    "unaligned depthwise": build_single_layer("Conv", 11, (11, 1, 3, 3), group=11),
    "transposed": build_single_layer("ConvTranspose", 8, (8, 8, 2, 2), strides=[2, 2]),
    "gemm": build_single_layer("Gemm", 701, (10, 701), transB=1),
    "matmul": build_single_layer("MatMul", 32, (32, 16)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_no_layer_saturates_on_extreme_inputs(name):
    model = LAYERS[name]
    result = compile_model(model, calib=generate_sparse_samples(model))
    assert compute_max_runtime_error(result.model, generate_extreme_samples(model)) <= 1
    # This holds on processors with VNNI too, where the session cannot show saturation.
    (max_pair_sum,) = compute_max_pair_sums(result.model)
    if "depthwise" in name or name == "transposed":
        assert max_pair_sum > 200
    else:
        assert 120 < max_pair_sum <= 128


@pytest.mark.parametrize("refit", ["true", "false"])
@pytest.mark.parametrize(
    "target",
    [
        "int8-npu",
        "int8-pow2",
        make_profile(weights={"per_channel": False}),
        make_profile(weights={"power_of_two": True}),
    ],
    ids=["per-channel", "int8-pow2", "per-tensor", "per-channel power of two"],
)
def test_no_profile_saturates(target, refit):
    model = LAYERS["odd channel count"]
    result = compile_model(model, target, passes=f"quantize:refit={refit}")
    assert compute_max_pair_sums(result.model)[0] <= 128
    assert compute_max_runtime_error(result.model, generate_extreme_samples(model)) <= 1
    assert (
        compute_snr(model, isp2npu.CompiledModel(result.model), generate_feeds(model, 4, seed=2))
        > 30
    )


def test_positive_weights_use_the_full_pair_sum_range():
    net = GraphBuilder((1, 3, 8, 8))
    model = net.model(net.Conv(net.x, np.abs(net.normal(4, 3, 3, 3)) + 3))
    result, (feed,) = compile_model(model), generate_feeds(model, 1)
    (layer,) = isp2npu.CompiledModel(result.model).emulator.layers.values()
    by_tap = layer.weights.filters.transpose(0, 2, 3, 1).reshape(4, -1)[:, :-1].astype(int)
    assert 120 < by_tap.reshape(4, -1, 2).sum(2).max() < 140
    assert compute_snr(model, lambda x: run_default_session(result.model, x), [feed]) > 35


def test_pair_sums_stay_bounded_after_fine_tuning(monkeypatch):
    monkeypatch.setattr(fine_tuning, "_MAX_STEP_COUNT", 2)
    result = compile_model(build_classifier(), "w4a8-npu", effort="max")
    assert any("fine-tuning scales and biases" in note for note in result.notes)
    assert 120 < max(compute_max_pair_sums(result.model)) <= 128


def test_pair_sums_stay_bounded_after_horizontal_fusion():
    result = compile_model(build_wide_input_block())
    assert any("split into groups" in note for note in result.notes)
    first, last = compute_max_pair_sums(result.model)
    assert first <= 128 and last <= 128
