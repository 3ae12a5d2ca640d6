"""One IIR section in torch, in ONNX and in integers."""

import numpy as np
import onnx
import pytest
import torch
from scipy.signal import lfilter

from helpers.graph_builder import (
    GraphBuilder,
    compute_snr,
    count_operators,
    generate_feeds,
)
from isp2npu.executor import apply_recurrence
from isp2npu.graph.convert import to_model
from isp2npu.graph.load import load_graph
from isp2npu.graph.recurrence import make_scan_node
from isp2npu.graph.session import Fragment, Session
from isp2npu.metadata import Code
from isp2npu_targets.operators.recurrence import Recurrence

POLES = np.array([[0.9], [-0.7], [0.0], [0.99], [-0.99]], np.float32)
SECTION = POLES, 0.6 * (1 - np.abs(POLES)), 0.3 * (1 - np.abs(POLES))


def filter_with_scipy(x):
    filters = zip(*(part[:, 0] for part in SECTION), strict=True)
    return np.stack(
        [lfilter([b0, b1], [1, -a], x[:, n], 1) for n, (a, b0, b1) in enumerate(filters)], 1
    )


def filter_with_onnxruntime(x, constants):
    names = [f"k{n}" for n in range(len(constants))]
    tensors = map(onnx.numpy_helper.from_array, constants, names, strict=True)
    opsets = [onnx.helper.make_opsetid("", 21)]
    return Fragment(make_scan_node("iir", "x", names, "y"), tensors, ["y"], opsets)({"x": x})["y"]


def test_every_recurrence_implementation_matches_scipy():
    quantized = np.random.default_rng(0).integers(-128, 128, (2, 5, 77, 6)).astype(np.int8)
    input_params, output_params = Code(scale=0.5, zero_point=-30), Code(scale=0.6, zero_point=-25)
    x, recurrence = (
        input_params.dequantize(quantized),
        Recurrence.from_coefficients(*SECTION, input_params, output_params),
    )
    assert np.allclose(
        apply_recurrence(*map(torch.tensor, (x, *SECTION))), filter_with_scipy(x), atol=1e-3
    )
    assert np.allclose(filter_with_onnxruntime(x, SECTION), filter_with_scipy(x), atol=1e-3)
    assert (
        np.abs(output_params.dequantize(recurrence(quantized)) - filter_with_scipy(x)).max()
        < 1.1 * output_params.scale
    )
    assert np.array_equal(
        filter_with_onnxruntime(quantized, list(vars(recurrence).values())), recurrence(quantized)
    )


@pytest.mark.parametrize("pattern", [[127], [127, -128]])
def test_integer_state_has_no_overflow_or_limit_cycle(pattern):
    params, fine_params = Code(scale=1, zero_point=-128), Code(scale=0.02, zero_point=0)
    quantized = np.full((1, 5, 3000, 1), -128, np.int8)
    quantized[:, :, :1500, 0] = np.resize(pattern, 1500)
    actual = params.dequantize(Recurrence.from_coefficients(*SECTION, params, params)(quantized))
    assert np.abs(actual - filter_with_scipy(params.dequantize(quantized)).clip(0, 255)).max() < 1.5
    assert not Recurrence.from_coefficients(*SECTION, params, fine_params)(quantized)[
        :, :, -100:
    ].any()


def test_scan_with_a_different_body_is_not_loaded_as_a_recurrence():
    builder = GraphBuilder((1, 5, 9, 4), opset=21)
    builder.nodes += make_scan_node("iir", builder.x, list(map(builder.constant, SECTION)), "y")
    model = builder.model("y")
    assert count_operators(load_graph(model)) == {"Recurrence": 1}
    next(a.g for a in model.graph.node[-1].attribute if a.name == "body").node[1].op_type = "Sub"
    graph = load_graph(model)
    assert (
        count_operators(graph)["Scan"]
        and compute_snr(Session(model), to_model(graph), generate_feeds(model, 1)) > 90
    )
