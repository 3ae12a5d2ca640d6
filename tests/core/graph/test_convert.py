"""Conversion between protos and graphs."""

import pytest
from onnx import TensorProto, helper

import isp2npu
from helpers.graph_builder import GraphBuilder, compile_model, compute_compiled_snr, generate_feeds


def test_subgraphs_keep_their_captured_tensors():
    net = GraphBuilder()
    y, gain = net.Identity(net.conv(net.x, 3, 3)), net.constant(net.normal(3, 1, 1))

    def make_branch(op):
        result = helper.make_tensor_value_info(f"{op}_out", TensorProto.FLOAT, [1, 3, 16, 16])
        return helper.make_graph([helper.make_node(op, [y, gain], [result.name])], op, [], [result])

    condition = net.Greater(net.ReduceMax(net.x, keepdims=0), -5.0)
    selected = net.If(condition, then_branch=make_branch("Mul"), else_branch=make_branch("Add"))
    model = net.model(net.Mul(net.conv(selected, 3, 3), gain))
    result = compile_model(model)
    assert "has no If" in " ".join(result.host.values())
    assert compute_compiled_snr(model, result) > 30


@pytest.mark.parametrize("integer_io", [False, True])
def test_unused_scalar_and_passthrough_inputs_compile(integer_io):
    net = GraphBuilder()
    net.input("unused", (1, 4))
    model = net.model(net.Mul(net.conv(net.x, 3, 4), net.input("gain", ())), net.x)
    result = compile_model(model, integer_io=integer_io)
    assert isp2npu.verify(model, result.model, generate_feeds(model, 4), min_snr=25).passed
