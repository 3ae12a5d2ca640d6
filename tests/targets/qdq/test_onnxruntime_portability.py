"""A compiled model gives the emulator's results in a default onnxruntime session."""

from dataclasses import astuple

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
from onnx import numpy_helper

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
    count_operators,
    generate_feeds,
)
from helpers.quantization import (
    build_single_layer,
    compute_max_runtime_error,
    generate_extreme_samples,
    get_initializers,
)
from isp2npu.graph import op_traits, shapes
from isp2npu.graph.convert import to_model
from isp2npu.metadata import Code, Metadata
from isp2npu.support.errors import ConstraintViolationsError
from isp2npu_passes.quantize import quantizer
from isp2npu_targets.ir import QuantizedGraph, QuantizedLayer
from isp2npu_targets.operators.recurrence import Recurrence
from isp2npu_targets.qdq.writer import write_qdq


def get_activation_dtypes(model):
    """The integer type that each per-tensor DequantizeLinear reads, by the name of its output."""
    constants = get_initializers(model)
    return {
        node.output[0]: constants[node.input[2]].dtype.name
        for node in model.graph.node
        if node.op_type == "DequantizeLinear" and not node.name.endswith(("/weights", "/bias"))
    }


def describe_ports(compiled):
    return [
        [(port.name, port.code, port.axes) for port in ports]
        for segment in compiled.emulator.segments
        for ports in (segment.inputs, segment.outputs)
    ]


def build_attention(second_operand):
    """In onnxruntime, int8 becomes uint8 only between a QuantizeLinear and its only consumer."""
    net = GraphBuilder((1, 2, 16, 16))
    queries = net.Relu(net.x)
    keys = {
        "table": lambda: net.Tanh(net.Mul(net.x, 3.0)),
        "input": lambda: net.input("keys", (1, 2, 16, 16)),
        "constant": lambda: np.sign(net.normal(1, 2, 16, 16)) * 0.99,
    }[second_operand]()
    product = net.MatMul(net.Add(queries, net.x), keys)
    return net.model(net.conv(product, 2, 1, kernel=1) if second_operand == "constant" else product)


@pytest.mark.parametrize("integer_io", [False, True])
@pytest.mark.parametrize("second_operand", ["table", "input", "constant"])
@pytest.mark.parametrize("target", ["int8-npu", "int8-pow2"])
def test_matmul_of_activations_does_not_saturate(target, second_operand, integer_io):
    model = build_attention(second_operand)
    result = compile_model(model, target, integer_io=integer_io)
    assert not result.host
    assert compute_max_runtime_error(result.model, generate_extreme_samples(model)) <= 2
    (matmul,) = (node for node in result.model.graph.node if node.op_type == "MatMul")
    dtypes = get_activation_dtypes(result.model)
    assert [dtypes[name] for name in matmul.input] == ["uint8"] * 2


@pytest.mark.parametrize(
    ("target", "expected"),
    [("int8-npu", "uint8"), ("w4a8-npu", "uint8"), ("int8-pow2", "int8"), ("int16x8-npu", "int16")],
)
def test_asymmetric_activations_are_stored_as_uint8(target, expected):
    """OpenVINO gives wrong results with some int8 activations, and QNN refuses others."""
    dtypes = get_activation_dtypes(compile_model(build_classifier(), target).model)
    assert set(dtypes.values()) == {expected}


def build_residual_network():
    net = GraphBuilder(("batch", 4, "height", "width"))
    y = net.HardSwish(net.conv(net.x, 4, 8))
    y = net.Add(y, net.Relu(net.conv(y, 8, 8)))
    y = net.Concat(net.Sigmoid(net.conv(y, 8, 4)), net.Mul(net.x, net.normal(4, 1, 1)), axis=1)
    return net.model(net.conv(net.MaxPool(y, kernel_shape=[2, 2]), 8, 4))


@pytest.mark.parametrize("integer_io", [False, True])
def test_onnxruntime_runs_every_convolution_in_integers(tmp_path, integer_io):
    model = compile_model(build_residual_network(), integer_io=integer_io).model
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    optimized = count_operators(onnx.load(tmp_path / "optimized.onnx"))
    assert optimized["QLinearConv"] == count_operators(model)["Conv"] >= 4


def build_shape_consumers():
    """The host reads the shapes of the input and of an output."""
    net = GraphBuilder((1, 4, "height", "width"))
    y = net.Tanh(net.conv(net.x, 4, 4))
    flat = net.Reshape(net.conv(y, 4, 4), [1, 4, -1])
    return net.model(y, net.Reshape(flat, net.Shape(y)))


def build_host_round_trip():
    net = GraphBuilder((1, 4, 8, 8))
    y = net.Transpose(net.conv(net.x, 4, 4), perm=[0, 1, 3, 2])
    y = net.Transpose(net.CumSum(y, np.int64(2)), perm=[0, 1, 3, 2])
    return net.model(net.conv(net.Pad(y, [0, 0, 1, 1] * 2, 0.5), 4, 4))


@pytest.mark.parametrize("integer_io", [False, True])
@pytest.mark.parametrize(
    ("build_model", "operator"),
    [
        (build_residual_network, "Gather"),
        (build_shape_consumers, "Shape"),
        (build_host_round_trip, "CumSum"),
    ],
)
def test_uint8_storage_changes_no_result(monkeypatch, build_model, operator, integer_io):
    model, results = build_model(), []
    for unsigned in (True, False):
        monkeypatch.setattr(
            quantizer,
            "write_qdq",
            lambda *args, forced=unsigned, **options: write_qdq(
                *args, **options | {"unsigned": forced}
            ),
        )
        results.append(compile_model(model, integer_io=integer_io).model)
    assert count_operators(results[0])[operator]
    onnx.checker.check_model(results[0], full_check=True)
    assert results[0].graph.input == results[1].graph.input
    assert results[0].graph.output == results[1].graph.output
    actual, expected = map(isp2npu.CompiledModel, results)
    assert describe_ports(actual) == describe_ports(expected)
    for feed in generate_feeds(model, 3, seed=2):
        np.testing.assert_equal(actual(feed), expected(feed))
        assert compute_max_runtime_error(results[0], [feed]) <= 3


@pytest.mark.parametrize("integer_io", [False, True])
def test_recurrences_and_tables_are_exact_with_uint8_storage(integer_io):
    params = Code(scale=1 / 128, zero_point=-20)
    recurrence = Recurrence.from_coefficients(
        *np.float32([0.6, 0.3, 0.1]).reshape(3, 1, 1), params, params
    )
    table = np.random.default_rng(0).permutation(256).astype(np.int8)
    operands = list(astuple(recurrence))
    layers = [
        QuantizedLayer("first", op_traits.RECURRENCE, {}, ["x"], "a", operands),
        QuantizedLayer("table", op_traits.TABLE, {}, ["a"], "b", table=table),
        QuantizedLayer("last", op_traits.RECURRENCE, {}, ["b"], "y", operands),
    ]
    shape = (1, 1, 16, 16)
    x, y = (gs.Variable(name, np.float32, shape) for name in "xy")
    graph = gs.Graph([gs.Node("Identity", "float", {}, [x], [y])], [x], [y], opset=21)
    quantized_graph = QuantizedGraph(layers, dict.fromkeys("xaby", params))
    boundary = write_qdq(graph, quantized_graph, integer_io=integer_io, unsigned=True)
    shapes.infer_shapes(graph)
    model = to_model(graph)
    Metadata(
        profile=isp2npu.Target.load("fir-iir-core"),
        recipe=isp2npu.Recipe(),
        input_shapes={"x": shape},
        host={},
        origins={},
        integer_io=boundary,
    ).write(model)

    values = table.reshape(shape)
    expected = params.dequantize(recurrence(table[recurrence(values)]))
    feed = {"x": params.dequantize(values)}
    assert count_operators(model)["Scan"] == 2 and "uint8" in get_activation_dtypes(model).values()
    np.testing.assert_array_equal(isp2npu.CompiledModel(model)(feed)["y"], expected)
    assert compute_max_runtime_error(model, [feed]) == 0


def test_type_conversion_that_changes_the_scale_is_rejected():
    float_model = build_single_layer("Conv", 6, (5, 6, 1, 1))
    model = compile_model(float_model, integer_io=True).model
    (quantize,) = (node for node in model.graph.node if node.output == [model.graph.output[0].name])
    (scale,) = (tensor for tensor in model.graph.initializer if tensor.name == quantize.input[1])
    scale.CopyFrom(numpy_helper.from_array(np.float32(0.3), scale.name))
    with pytest.raises(ConstraintViolationsError, match="different quantization parameters"):
        isp2npu.run(model, generate_feeds(float_model, 1))
