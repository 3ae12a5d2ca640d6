"""The whole quantizer on random graphs, on each profile and on degenerate models."""

import numpy as np
import onnx
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    build_imbalanced_block,
    compile_model,
    compute_compiled_snr,
    compute_snr,
    generate_feeds,
    make_profile,
)
from helpers.quantization import build_wide_input_block, find_rule_violations, get_initializers
from helpers.random_graphs import BLOCK_BUILDERS, build_random_model
from isp2npu.executor import evaluate_function
from isp2npu.graph.session import Session
from isp2npu_passes.quantize import quantizer
from isp2npu_targets.qdq.writer import write_qdq


@pytest.mark.parametrize("seed", range(2 * len(BLOCK_BUILDERS)))
def test_random_graphs_obey_the_8_bit_rule_and_match_across_engines(seed):
    model = build_random_model(seed)
    result, samples = compile_model(model), generate_feeds(model, 4)
    onnx.checker.check_model(result.model, full_check=True)
    assert not result.host and not find_rule_violations(result)
    assert compute_compiled_snr(model, result, samples) > 18
    unoptimized = Session(result.model, optimize=False)
    assert compute_snr(unoptimized, result.model, samples) > 28
    assert compute_snr(unoptimized, isp2npu.CompiledModel(result.model), samples) > 28


@pytest.mark.parametrize("seed", range(100, 100 + len(BLOCK_BUILDERS)))
def test_range_transforms_preserve_random_graphs_at_16_bits(seed):
    model = build_random_model(seed)
    assert compute_compiled_snr(model, compile_model(model, "int16x8-npu")) > 33


def test_shared_weights_are_quantized_for_each_input_scale():
    net = GraphBuilder()
    weights, bias = net.constant(net.normal(3, 3, 3, 3)), net.constant(net.normal(3))
    model = net.model(net.Conv(net.Relu(net.Conv(net.x, weights, bias)), weights, bias))
    assert compute_compiled_snr(model, compile_model(model)) > 30


def test_relu_clamps_under_symmetric_activations():
    net = GraphBuilder()
    model = net.model(net.Relu(net.conv(net.x, 3, 4)))
    result, feed = compile_model(model, "int8-pow2"), generate_feeds(model, 1)[0]
    for engine in (Session(result.model), isp2npu.CompiledModel(result.model)):
        assert next(iter(engine(feed).values())).min() == 0


def test_empty_slice_compiles():
    net = GraphBuilder()
    y = net.conv(net.x, 3, 4)
    model = net.model(net.conv(net.Concat(y, net.Slice(y, [0], [0], [1]), axis=1), 4, 2))
    assert compute_compiled_snr(model, compile_model(model)) > 30


def test_dead_relu_layer_compiles():
    net = GraphBuilder()
    dead = net.Relu(net.Conv(net.x, net.normal(3, 3, 1, 1), np.full(3, -100.0)))
    model = net.model(net.Add(net.conv(dead, 3, 3), net.x))
    assert compute_compiled_snr(model, compile_model(model)) > 35


def test_model_with_several_inputs_compiles():
    net = GraphBuilder()
    embedding = net.Unsqueeze(net.MatMul(net.input("v", (1, 5)), net.normal(5, 4)), [2, 3])
    model = net.model(net.conv(net.Add(net.conv(net.x, 3, 4), embedding), 4, 2))
    assert compute_compiled_snr(model, compile_model(model)) > 28


@pytest.mark.parametrize(
    ("target", "min_snr"), [("int8-pow2", 15), ("w4a8-npu", 15), ("int16x8-npu", 33)]
)
def test_quantization_parameters_conform_to_the_profile(target, min_snr):
    model = build_classifier()
    result = compile_model(model, target, calib=generate_feeds(model, 100))
    assert compute_compiled_snr(model, result) > min_snr
    constants = get_initializers(result.model)
    nodes = [node for node in result.model.graph.node if node.op_type == "DequantizeLinear"]
    scales, zero_points = ([constants[node.input[n]] for node in nodes] for n in (1, 2))
    dtypes = {zero_point.dtype.name for zero_point in zero_points}
    if target == "int8-pow2":
        assert all(scale.size == 1 and np.log2(scale) % 1 == 0 for scale in scales)
        assert not any(zero_point.any() for zero_point in zero_points)
    else:
        assert {"w4a8-npu": "int4", "int16x8-npu": "int16"}[target] in dtypes


def test_output_bytes_do_not_depend_on_the_thread_count():
    model = build_imbalanced_block(lambda net, x: net.HardSwish(x), excite=True)
    samples = generate_feeds(model, 60)
    first, second = (compile_model(model, calib=samples, threads=n).model for n in (1, 2))
    assert first.SerializeToString() == second.SerializeToString()


def test_integer_io_gives_an_int8_interface():
    model = build_classifier()
    result = compile_model(model, integer_io=True)
    interface = (*result.model.graph.input, *result.model.graph.output)
    assert [value.type.tensor_type.elem_type for value in interface] == [onnx.TensorProto.INT8] * 2
    assert [value.name for value in interface] == ["x", model.graph.output[0].name]
    verification = isp2npu.verify(model, result.model, generate_feeds(model, 8))
    assert verification.outputs[0].snr > 25 and verification.outputs[0].onnxruntime_snr > 35


@pytest.mark.parametrize(
    "arithmetic", [{"max_shift": 16}, {"max_shift": 20}, {"multiplier_bits": 8}]
)
def test_low_precision_rescale_is_accurate_in_onnxruntime_and_emulator(arithmetic):
    net = GraphBuilder()
    model = net.model(net.conv(net.Add(net.conv(net.x, 3, 4), net.conv(net.x, 3, 4)), 4, 2))
    assert (
        compute_compiled_snr(model, compile_model(model, make_profile(arithmetic=arithmetic))) > 30
    )


def test_unrepresentable_rescale_is_rejected():
    net = GraphBuilder()
    with pytest.raises(isp2npu.InputError, match="cannot represent the scale ratio"):
        compile_model(
            net.model(net.Mul(net.conv(net.x, 3, 3), net.x)),
            make_profile(arithmetic={"max_shift": 5}),
        )


def test_verify_reports_the_layer_with_the_largest_error():
    net = GraphBuilder()
    y = net.Relu(net.conv(net.x, 3, 4))
    # A small difference of two large tensors loses most of its precision.
    difference = net.Sub(net.Add(y, net.conv(y, 4, 4, gains=0.02)), y)
    model = net.model(net.conv(difference, 4, 2))
    verification = isp2npu.verify(model, compile_model(model).model, generate_feeds(model, 4))
    assert verification.worst_layers(1)[0].name == "Sub4"


def test_table_functions_reproduce_the_quantized_tables(monkeypatch):
    graphs = []

    def record_graph(graph, quantized_graph, **options):
        graphs.append(quantized_graph)
        return write_qdq(graph, quantized_graph, **options)

    monkeypatch.setattr(quantizer, "write_qdq", record_graph)
    compile_model(build_wide_input_block())
    tables = [layer for layer in graphs[0].layers if layer.table is not None]
    assert len(tables) > 1 and any(layer.table_function.gain != 1 for layer in tables)
    for layer in tables:
        function = layer.table_function
        inputs = function.input_params.dequantize(np.arange(256).astype(np.int8))
        outputs = evaluate_function(function.function, inputs) * function.gain
        np.testing.assert_array_equal(function.output_params.quantize(outputs), layer.table)
