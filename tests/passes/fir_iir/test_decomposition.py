"""The `fir-iir` pass: spatial SVD, IIR cascades and rank allocation."""

import numpy as np
import pytest
from scipy.signal import lfilter

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
    compute_compiled_snr,
    compute_snr,
    count_operators,
    generate_feeds,
)
from isp2npu.graph.convert import to_model
from isp2npu.graph.load import load_graph
from isp2npu.pipeline import scheduler
from isp2npu.support.errors import ConstraintViolationsError
from isp2npu_passes.fir_iir.summary import TITLE


def decompose_model(model, spec, target="int8-npu", side=12):
    samples = generate_feeds(model, 16, side=side)
    context = isp2npu.Context(isp2npu.Target.load(target), isp2npu.Recipe(), samples)
    graph = load_graph(model, samples[0])
    scheduler.run_passes(
        scheduler.schedule_passes([spec], scheduler.MANDATORY_PASSES[:1]), graph, context
    )
    return to_model(graph), context.tables[TITLE]


@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"strides": [2, 3], "pads": [0, 1, 3, 2]},
        {"dilations": [2, 1], "group": 2},
        {"group": 4, "auto_pad": "SAME_UPPER", "strides": [2, 2]},
        {"op": "ConvTranspose", "strides": [2, 2], "pads": [1, 2, 1, 0], "output_padding": [1, 0]},
    ],
)
def test_separable_kernel_is_decomposed_exactly(attrs):
    builder, attrs = GraphBuilder(("n", 4, "h", "w")), dict(attrs)
    in_channels = 4 // attrs.get("group", 1)
    weights = np.einsum(
        "oi,y,x->oiyx", builder.normal(4, in_channels), builder.normal(5), builder.normal(7)
    )
    model = builder.model(
        getattr(builder, attrs.pop("op", "Conv"))(builder.x, weights, builder.normal(4), **attrs)
    )
    result, rows = decompose_model(model, "fir-iir", side=20)
    assert compute_snr(model, result, generate_feeds(model, 2, seed=5, side=23)) > 90
    assert rows[0]["multiplications after"] < rows[0]["multiplications before"]


@pytest.mark.parametrize(
    "attrs", [{"pads": [30, 1, 0, 1]}, {"pads": [15, 1, 15, 1], "strides": [2, 1]}, {}]
)
def test_recursive_kernel_is_decomposed_exactly(attrs):
    builder = GraphBuilder(("n", 2, "h", "w"))
    response = lfilter([1, 0.5], [1, -0.55], np.eye(31)[0])[::-1]
    weights = np.einsum("o,y,ix->oiyx", builder.normal(3), response, builder.normal(2, 3))
    model = builder.model(builder.Conv(builder.x, weights, builder.normal(3), **attrs))
    result, rows = decompose_model(model, "fir-iir", "fir-iir-core", side=40)
    assert rows[0]["form"] == "horizontal, 1 IIR section, rank 1"
    assert compute_snr(model, result, generate_feeds(model, 2, seed=5, side=45)) > 80


def test_centred_blur_becomes_an_iir_cascade_with_smaller_line_buffers():
    builder, gaussian = GraphBuilder((1, 3, 48, 24)), np.exp(-np.square(np.arange(-10, 11) / 5))
    weights = (
        np.tile(np.outer(gaussian, gaussian[6:-6]) + 1e-3 * builder.normal(21, 9), (3, 1, 1, 1))
        / 50
    )
    model = builder.model(
        builder.Add(builder.Conv(builder.x, weights, group=3, pads=[10, 4, 10, 4]), builder.x)
    )
    result = compile_model(model, "fir-iir-core", effort="fast")
    layer, delay_lines, _ = result.tables[TITLE]
    assert layer["line-buffer bytes before"] == 20 * 3 * 24 >= 3 * layer["line-buffer bytes after"]
    assert (
        delay_lines["line-buffer bytes before"] == 10 * 3 * 24
        and delay_lines["line-buffer bytes after"]
    )
    assert (
        count_operators(result.model)["Scan"]
        and not result.host
        and compute_compiled_snr(model, result) > 28
    )


def build_convolution_stack(depth=4):
    builder = GraphBuilder((1, 3, 12, 12))
    y = builder.conv(builder.x, 3, 12)
    for _ in range(depth):
        y = builder.conv(builder.Relu(y), 12, 12)
    return builder.model(builder.conv(y, 12, 3, 1))


def test_data_aware_fit_is_more_accurate_than_plain_svd_within_the_mac_budget():
    model, specs = build_convolution_stack(), ("steps=0,fit=weights", "steps=0", "steps=150")
    results = [decompose_model(model, f"fir-iir:macs=0.5,{spec}") for spec in specs]
    for _, rows in results:
        assert 0.4 < rows[-1]["multiplications after"] / rows[-1]["multiplications before"] <= 0.5
    plain_svd_snr, data_aware_snr, fine_tuned_snr = (
        compute_snr(model, result, generate_feeds(model, 8, seed=5)) for result, _ in results
    )
    assert plain_svd_snr + 1 < data_aware_snr < fine_tuned_snr


def test_full_rank_layer_is_unchanged_unless_target_requires_separable_kernels():
    model = build_convolution_stack(2)
    assert "unchanged" in decompose_model(model, "fir-iir")[1][0]["form"]
    result = compile_model(model, "fir-iir-core", effort="fast")
    layers = isp2npu.CompiledModel(result.model).emulator.layers.values()
    assert all(min(layer.weights.filters.shape[2:]) == 1 for layer in layers if layer.weights)
    assert result.tables[TITLE][-1]["SNR dB"] >= 30 and compute_compiled_snr(model, result) > 25
    with pytest.raises(isp2npu.InputError, match="Raise macs"):
        decompose_model(model, "fir-iir:macs=0.001")


def test_all_boundary_channel_violations_are_reported():
    with pytest.raises(ConstraintViolationsError) as raised:
        compile_model(build_classifier((1, 3, 16, 16)), "fir-iir-core")
    assert "leave the accelerator, not 16" in str(raised.value)
    builder = GraphBuilder((1, 8, 8, 8))
    with pytest.raises(ConstraintViolationsError) as raised:
        compile_model(builder.model(builder.conv(builder.x, 8, 7)), "fir-iir-core")
    assert len(raised.value.lines) == 2
