"""Operators of old opsets."""

import numpy as np
import pytest
from onnx import TensorProto

from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    count_operators,
    run_passes_through,
)
from helpers.operator_models import build_operator_model


@pytest.mark.parametrize(("op", "opset"), [("Upsample", 9), ("Resize", 10)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_legacy_resize_preserves_coordinates(op, opset, mode):
    net = GraphBuilder(opset=opset)
    run_passes_through(
        net.model(getattr(net, op)(net.x, [1, 1, 3.0, 2.0], mode=mode)), "canonicalize"
    )


def test_legacy_softmax_preserves_axes():
    net = GraphBuilder(opset=11)
    run_passes_through(net.model(net.Softmax(net.x, axis=1)), "canonicalize")


def test_removed_operators_are_replaced():
    net = GraphBuilder(opset=7)
    y = net.Crop(net.ImageScaler(net.x, scale=0.5, bias=[1.0, 2.0, 3.0]), border=[1, 2, 0, 3])
    model = net.model(net.Affine(net.conv(y, 3, 4), alpha=2.0, beta=-1.0))
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    assert compute_compiled_snr(model, compile_model(model)) > 30


@pytest.mark.parametrize("scales", [[0.6, 0.6], [1.5, 0.6], [1.5, 2.5]])
@pytest.mark.parametrize("is_computed", [False, True])
def test_opset_10_nearest_resize_rounds_per_axis(scales, is_computed):
    def add_resize(net, x):
        return net.Resize(x, net.Mul([1, 1, *scales], 1.0) if is_computed else [1, 1, *scales])

    graph, _ = run_passes_through(
        build_operator_model(add_resize, 10, (1, 3, 10, 10)), "canonicalize"
    )
    assert count_operators(graph)["Resize"] == len({scale < 1 for scale in scales})


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
@pytest.mark.parametrize("scale", [2.0, 1.5, 0.5])
def test_tf_half_pixel_resize_runs_on_the_accelerator(rounding, scale):
    attrs = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": rounding}
    model = build_operator_model(
        lambda net, x: net.Resize(x, np.zeros(0), [1, 1, scale, scale], **attrs), 11
    )
    assert not run_passes_through(model, "place")[1].host


def test_non_spatial_batch_norm_with_per_element_parameters_is_exact():
    parameters = np.random.default_rng(0).uniform(0.5, 1.5, (4, 4, 8, 8))
    model = build_operator_model(
        lambda net, x: net.BatchNormalization(x, *parameters, spatial=0), 8
    )
    assert not run_passes_through(model, "place")[1].host
