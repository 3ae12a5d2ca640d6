"""Normalization of model protos."""

from onnx import TensorProto, helper

from helpers.graph_builder import GraphBuilder, compile_model, compute_snr, generate_feeds


def test_local_function_is_inlined_and_custom_operator_runs_on_the_host():
    net = GraphBuilder()
    y = net.Twice(net.Trilu(net.conv(net.x, 3, 4), domain="com.microsoft"), domain="local")
    model = net.model(net.conv(y, 4, 2))
    body = [helper.make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        helper.make_function("local", "Twice", ["a"], ["b"], body, model.opset_import[:1])
    )
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.FLOAT
    result = compile_model(model)
    assert list(result.host.values()) == ["int8-npu has no com.microsoft.Trilu"]
    assert compute_snr(model, result.model, generate_feeds(model, 4, seed=5)) > 28
