"""Expansion of onnxruntime's contrib operators."""

import pytest

import isp2npu
from helpers.graph_builder import GraphBuilder, count_operators, run_passes_through
from helpers.operator_models import CONTRIB, build_operator_model, declare_output


def add_fused_conv(net, x, has_residual=False, **attrs):
    inputs = [x, net.normal(4, 4, 1, 1), net.normal(4), *[x] * has_residual]
    return net.FusedConv(*inputs, **attrs, **CONTRIB)


def add_fused_gemm(net, x, **attrs):
    rows = net.FusedGemm(
        net.Reshape(x, [32, 8]), net.normal(8, 8), net.normal(8), **attrs, **CONTRIB
    )
    return net.Reshape(rows, [1, 4, 8, 8])


CONTRIB_CASES = {
    "conv_residual": (4, lambda net, x: add_fused_conv(net, x, True, activation="Relu")),
    "conv_clip": (
        4,
        lambda net, x: add_fused_conv(net, x, activation="Clip", activation_params=[0.0, 1.0]),
    ),
    "conv_hard_sigmoid": (
        4,
        lambda net, x: add_fused_conv(
            net, x, activation="HardSigmoid", activation_params=[0.3, 0.4]
        ),
    ),
    "gemm": (
        8,
        lambda net, x: add_fused_gemm(
            net, x, activation="LeakyRelu", activation_alpha=0.3, transB=1
        ),
    ),
    "matmul": (8, lambda net, x: net.FusedMatMul(x, net.Relu(x), alpha=0.5, transB=1, **CONTRIB)),
    "matmul_batch": (
        8,
        lambda net, x: net.FusedMatMul(
            net.Transpose(x, perm=[2, 0, 1, 3]), x, transBatchA=1, transA=1, **CONTRIB
        ),
    ),
    "gelu": (0, lambda net, x: net.Gelu(x, **CONTRIB)),
    "bias_gelu": (0, lambda net, x: net.BiasGelu(x, net.normal(8), **CONTRIB)),
    "fast_gelu": (0, lambda net, x: net.FastGelu(x, net.normal(8), **CONTRIB)),
    "quick_gelu": (0, lambda net, x: net.QuickGelu(x, **CONTRIB)),
}


@pytest.mark.parametrize("case_name", CONTRIB_CASES)
def test_contrib_operator_runs_on_the_accelerator_and_is_counted(case_name):
    macs_per_element, add_operator = CONTRIB_CASES[case_name]
    model = build_operator_model(add_operator, 13)
    assert not run_passes_through(model, "place")[1].host
    assert isp2npu.inspect(model).before.multiplications == 256 * (3 + macs_per_element + 4)


def test_skip_layer_norm_keeps_its_sum_output():
    net = GraphBuilder((1, 5, 8))
    normalized, _, _, total = net.SkipLayerNormalization(
        net.x, net.Relu(net.x), *net.normal(3, 8), outputs=4, **CONTRIB
    )
    graph, _ = run_passes_through(
        declare_output(net.model(net.Mul(normalized, total)), 3), "canonicalize"
    )
    assert count_operators(graph) == {"Relu": 1, "Add": 2, "LayerNormalization": 1, "Mul": 1}
