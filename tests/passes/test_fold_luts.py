"""Fusion of elementwise functions into lookup tables."""

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    count_operators,
    run_passes_through,
)

DECOMPOSITIONS = {
    "silu": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "hard-swish": lambda net, x: net.Div(net.Mul(x, net.Clip(net.Add(x, 3.0), 0.0, 6.0)), 6.0),
    "gelu": lambda net, x: net.Mul(net.Mul(x, net.Add(net.Erf(net.Div(x, 2**0.5)), 1.0)), 0.5),
    "mish": lambda net, x: net.Mul(x, net.Tanh(net.Softplus(x))),
}


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_decomposed_activation_becomes_one_named_table(name):
    net = GraphBuilder()
    model = net.model(net.conv(DECOMPOSITIONS[name](net, net.conv(net.x, 3, 4)), 4, 2))
    graph, _ = run_passes_through(model, "fold-luts")
    assert count_operators(graph) == {"Conv": 2, "Table": 1}
    assert graph.nodes[1].attrs["curve"].name == name


def test_similar_function_is_not_identified_as_silu():
    net = GraphBuilder()
    graph, _ = run_passes_through(
        net.model(net.Mul(net.x, net.Sigmoid(net.Mul(net.x, 1.01)))), "fold-luts"
    )
    assert graph.nodes[0].attrs["curve"].name == "Mul, Sigmoid, Mul"


def test_gamma_compiles_to_a_256_entry_table():
    net = GraphBuilder()
    model = net.model(net.Sub(net.Pow(net.Add(net.Mul(net.x, 0.5), 0.5), 1 / 2.2), 0.25))
    result = compile_model(model)
    assert count_operators(result.model) == {
        "QuantizeLinear": 1,
        "Cast": 1,
        "Gather": 1,
        "DequantizeLinear": 1,
    }
    (layer,) = isp2npu.CompiledModel(result.model).emulator.layers.values()
    assert (
        layer.table.shape == (256,) and (np.diff(np.roll(layer.table, 128).astype(int)) >= 0).all()
    )
    assert compute_compiled_snr(model, result) > 35


def test_per_channel_gamma_runs_on_the_accelerator():
    net = GraphBuilder()
    model = net.model(
        net.conv(net.Pow(net.Abs(net.x), np.reshape([0.45, 1.2, 2.2], (3, 1, 1))), 3, 4)
    )
    result = compile_model(model)
    assert not result.host and "Pow" not in count_operators(result.model)
    assert compute_compiled_snr(model, result) > 30


def test_intermediate_with_external_consumer_gets_a_separate_table():
    net = GraphBuilder()
    intermediate = net.Tanh(net.x)
    graph, _ = run_passes_through(
        net.model(net.conv(intermediate, 3, 2), net.Exp(intermediate)), "fold-luts"
    )
    assert count_operators(graph) == {"Table": 2, "Conv": 1}


def test_piecewise_function_becomes_one_table():
    net = GraphBuilder()
    model = net.model(
        net.Where(net.Greater(net.x, 0.1), net.Sqrt(net.Abs(net.x)), net.Mul(net.x, 3.0))
    )
    assert count_operators(run_passes_through(model, "fold-luts")[0]) == {"Table": 1}


def test_binary_function_and_single_relu_are_not_folded():
    net = GraphBuilder()
    model = net.model(net.Mul(net.Relu(net.conv(net.x, 3, 3)), net.x))
    assert "Table" not in count_operators(run_passes_through(model, "fold-luts")[0])
