"""MSE range estimation of activations."""

import numpy as np

import isp2npu
from helpers.graph_builder import GraphBuilder, compile_model
from helpers.quantization import get_output_params
from isp2npu_passes.quantize.activations.range_estimation import compute_activation_params
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.tensor_statistics import TensorStatistics


def test_table_input_is_clipped_where_its_function_is_constant():
    net = GraphBuilder()
    model = net.model(net.HardSwish(net.Conv(net.x, 10 * np.ones((1, 3, 1, 1)), [-20.0])))
    params = get_output_params(compile_model(model))["Conv0"]
    assert -3.3 < params.dequantize(np.array(-128)) < -2.7


def test_outlier_channel_with_low_sensitivity_is_not_clipped():
    """Transformers have such outliers, and normalization hides their magnitude from gradients."""
    random, target = np.random.default_rng(0), isp2npu.Target.load("int8-npu")
    values = random.normal(size=(512, 16)).astype(np.float32)
    maxima = np.full((64, 16), 4, np.float32)
    maxima[:, 0] = random.normal(200, 3, 64)
    sensitivity = np.append(1e-3, np.ones(15))
    statistics = TensorStatistics(
        original_name="x",
        axis=1,
        channels=np.arange(16),
        equalization_scales=np.ones(16),
        sample_min=np.full_like(maxima, -4),
        sample_max=maxima,
        mean=np.zeros(16),
        sampled_values=values,
        sampled_rows=[],
        position_count=200,
        rounding_sensitivity=sensitivity,
        clipping_sensitivity=sensitivity,
    )
    layer = FloatLayer("identity", "Identity", {}, ["x"], "y", [])
    float_graph = FloatGraph([layer], set(), {"y"}, set(), {}, {}, statistics={"x": statistics})
    params = compute_activation_params(float_graph, target, {})["x"]
    assert params.dequantize(np.array(127)) > 150
