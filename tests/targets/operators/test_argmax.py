"""ArgMax on the accelerator, which also exercises the support for index outputs."""

import json

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import GraphBuilder, compile_model, generate_feeds, make_profile
from helpers.tosa_reference import assert_matches_reference_model, load_target_without_vela
from isp2npu.evaluation.cost import compute_cost
from isp2npu.graph.op_traits import DEFAULT_PROFILE_OPS
from isp2npu.graph.session import Session
from isp2npu.runtime.manifest import build_manifest, get_vector_file_names
from isp2npu.support.errors import ConstraintViolationsError

OPERATORS = sorted(DEFAULT_PROFILE_OPS | {"ArgMax"})
TARGET = make_profile(operators=OPERATORS)


def build_segmentation_head(class_count=5):
    net = GraphBuilder((1, 3, 8, 12))
    return net, net.conv(net.Relu(net.conv(net.x, 3, 8)), 8, class_count, kernel=1)


def build_segmentation_model(class_count=5, **attrs):
    net, logits = build_segmentation_head(class_count)
    return net.model(net.ArgMax(logits, **({"axis": 1, "keepdims": 0} | attrs)))


def assert_matches_onnxruntime(model, result):
    compiled, session = (
        isp2npu.CompiledModel(result.model),
        Session(result.model, default_kernels=True),
    )
    for feed in map(compiled.quantize_inputs, generate_feeds(model, 4, seed=3)):
        actual = compiled.emulator.run(feed)
        for name, expected in session(feed).items():
            if expected.dtype == np.int64:
                np.testing.assert_array_equal(actual[name], expected, strict=True)


def compile_for_tosa(model):
    pytest.importorskip("tosa_tools")
    target = load_target_without_vela("ethos-u85", operators=OPERATORS)
    return assert_matches_reference_model(model, target, effort="fast")


@pytest.mark.parametrize(("axis", "keepdims"), [(1, 0), (1, 1), (-1, 0), (2, 1)])
def test_indices_are_identical_in_all_engines(axis, keepdims):
    model = build_segmentation_model(axis=axis, keepdims=keepdims)
    result = compile_for_tosa(model)
    assert not result.host
    assert [node.op_type for node in result.model.graph.node[-2:]] == ["DequantizeLinear", "ArgMax"]
    assert_matches_onnxruntime(model, result)
    assert isp2npu.verify(model, result.model, generate_feeds(model, seed=4)).passed


@pytest.mark.parametrize(("shape", "keepdims"), [([5, 96], 1), ([5, 96], 0), ([480], 0)])
def test_default_axis_of_a_matrix_or_vector(shape, keepdims):
    net, logits = build_segmentation_head()
    model = net.model(net.ArgMax(net.Reshape(logits, shape), keepdims=keepdims))
    result = compile_for_tosa(model)
    assert not result.host
    assert_matches_onnxruntime(model, result)


def test_equalization_at_a_host_round_trip_preserves_the_indices():
    net = GraphBuilder((1, 3, 8, 12))
    gains = np.geomspace(0.01, 10, 8)
    logits = net.conv(net.x, 3, 8, gains=gains)
    weights = net.normal(4, 8, 1, 1) / gains[:, None, None]
    model = net.model(net.ArgMax(logits, axis=1), net.Conv(net.CumSum(logits, 3), weights))
    result = compile_model(model, TARGET, effort="fast")
    name, feed = model.graph.output[0].name, generate_feeds(model, 1, seed=3)[0]
    assert not any(node_name.startswith("ArgMax") for node_name in result.host)
    actual, expected = isp2npu.CompiledModel(result.model)(feed)[name], Session(model)(feed)[name]
    assert (actual == expected).mean() > 0.9


def test_ties_select_the_first_index():
    net, logits = build_segmentation_head()
    model = net.model(net.ArgMax(net.Tile(logits, [1, 2, 1, 1]), axis=1))
    result = compile_for_tosa(model)
    assert not result.host
    assert_matches_onnxruntime(model, result)
    (indices,) = isp2npu.CompiledModel(result.model)(generate_feeds(model, 1)[0]).values()
    assert 0 < indices.max() < 5


def test_host_reads_the_indices_without_a_conversion():
    net, logits = build_segmentation_head()
    indices = net.ArgMax(logits, axis=1, keepdims=0)
    class_map = net.Cast(net.Unsqueeze(indices, [1]), to=1)
    model = net.model(net.conv(class_map, 1, 2))
    result = compile_for_tosa(model)
    first_segment, _ = isp2npu.CompiledModel(result.model).emulator.segments
    assert [port.name for port in first_segment.outputs] == [indices]
    Session(result.model, default_kernels=True)(generate_feeds(model, 1)[0])


@pytest.mark.parametrize("returns_logits", [False, True])
def test_integer_io_manifest_and_vectors(returns_logits):
    net, logits = build_segmentation_head()
    model = net.model(net.ArgMax(logits, axis=1), *[logits] * returns_logits)
    result = compile_model(model, TARGET, effort="fast", integer_io=True)
    assert not any("--integer-io" in warning for warning in result.warnings)
    assert_matches_onnxruntime(model, result)
    compiled = isp2npu.CompiledModel(result.model)
    (segment,) = json.loads(json.dumps(build_manifest(compiled)))["segments"]
    assert [port["dtype"] for port in segment["outputs"]] == ["int32", *["int8"] * returns_logits]
    assert segment["outputs"][0]["shape"] == [1, 8, 12, 1]
    port = get_vector_file_names(compiled)["output0.npy"]
    assert port.of(compiled.emulator.run(compiled.example_feed)).dtype == np.int32


def test_cost_counts_int32_indices():
    net = GraphBuilder((1, 1, 8, 12))
    model = net.model(net.ArgMax(net.conv(net.x, 1, 2), axis=1))
    compiled = isp2npu.CompiledModel(compile_model(model, TARGET, effort="fast").model)
    cost = compute_cost(compiled.graph, compiled.metadata.input_shapes, compiled.metadata.host)
    assert (cost.peak_activation_bytes, cost.host_round_trips) == (8 * 12 * (2 + 4), 0)


@pytest.mark.parametrize("target_name", ["int16x8-npu", "int8-pow2", "w4a8-npu"])
def test_other_number_formats(target_name):
    net, logits = build_segmentation_head()
    indices = net.ArgMax(logits, axis=1, keepdims=0)
    model = net.model(indices, logits)
    target = load_target_without_vela(target_name, operators=OPERATORS, emit={})
    result = compile_model(model, target)
    assert not result.host
    # onnxruntime rounds a convolution's ties to even, so each engine has its own logits.
    for engine in (
        isp2npu.CompiledModel(result.model),
        Session(result.model, default_kernels=True),
    ):
        for outputs in map(engine, generate_feeds(model, 4, seed=3)):
            np.testing.assert_array_equal(outputs[indices], outputs[logits].argmax(1), strict=True)


def test_builtin_profiles_keep_argmax_on_the_host():
    assert not any("ArgMax" in target.operators for target in isp2npu.targets())
    result = compile_model(build_segmentation_model(), effort="fast")
    assert list(result.host.values()) == ["int8-npu has no ArgMax"]


def test_select_last_index_stays_on_the_host():
    result = compile_model(build_segmentation_model(select_last_index=1), TARGET, effort="fast")
    (reason,) = result.host.values()
    assert "select_last_index" in reason
    compiled = isp2npu.CompiledModel(result.model)
    compiled.metadata.host.clear()
    with pytest.raises(ConstraintViolationsError, match="select_last_index"):
        compiled(generate_feeds(result.model, 1)[0])


def test_argmax_of_a_float_tensor_stays_on_the_host():
    net, logits = build_segmentation_head()
    model = net.model(net.ArgMax(net.x, axis=1), net.ArgMax(net.Softmax(logits, axis=1), axis=1))
    result = compile_model(model, TARGET, effort="fast")
    assert {node.name for node in model.graph.node if node.op_type == "ArgMax"} <= set(result.host)


@pytest.mark.parametrize("keepdims", [0, 1])
def test_vela_compiles_argmax_for_ethos_u85(keepdims):
    pytest.importorskip("tosa_tools")
    pytest.importorskip("ethosu.vela")
    target = isp2npu.Target.load("ethos-u85").model_copy(update={"operators": tuple(OPERATORS)})
    result = compile_model(build_segmentation_model(21, keepdims=keepdims), target, effort="fast")
    assert not result.host and not result.check.failures
    assert [metrics["cycles"] > 0 for metrics in result.vendor.values()] == [True]
