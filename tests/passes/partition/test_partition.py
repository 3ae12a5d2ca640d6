"""Graph partitioning: which nodes run on the host, and the accuracy of the result."""

from functools import partial

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    compute_snr,
    generate_feeds,
    make_profile,
    run_passes_through,
)
from isp2npu.graph.session import Session
from isp2npu_passes.partition.boundary_cleanup import assign_subgraphs_without_macs
from isp2npu_passes.partition.host_reasons import HostReason


def list_host_operators(result):
    return sorted(node.op_type for node in result.model.graph.node if node.name in result.host)


def run_channels(session, channels, feed):
    (output,) = session(feed).values()
    return {"y": output[:, channels]}


def test_concatenated_scores_and_boxes_keep_their_precision():
    builder = GraphBuilder()
    boxes, scores = (
        builder.conv(builder.x, 3, 4, gains=300.0),
        builder.Sigmoid(builder.conv(builder.x, 3, 2)),
    )
    model = builder.model(builder.Concat(boxes, scores, axis=1))
    result = compile_model(model)
    assert list_host_operators(result) == ["Concat", "Sigmoid"]
    for channels in (slice(4), slice(4, None)):
        run_functions = [
            partial(run_channels, Session(variant), channels) for variant in (model, result.model)
        ]
        assert compute_snr(*run_functions, generate_feeds(model, 4, seed=3)) > 33


def test_output_concat_runs_on_host_without_a_learned_layer():
    builder = GraphBuilder()
    model = builder.model(
        builder.Concat(builder.Sigmoid(builder.x), builder.Mul(builder.x, 640.0), axis=1)
    )
    assert "Concat" in list_host_operators(compile_model(model))


def test_box_decoding_with_an_expectation_convolution_runs_on_host():
    builder = GraphBuilder((1, 3, 8, 8))
    bins = builder.Transpose(
        builder.Reshape(builder.conv(builder.x, 3, 32), [1, 4, 8, 64]), perm=[0, 2, 1, 3]
    )
    expectation = builder.Conv(builder.Softmax(bins, axis=1), np.arange(8.0).reshape(1, 8, 1, 1))
    boxes = builder.Mul(
        builder.Add(builder.Reshape(expectation, [1, 4, 64]), 8 * builder.normal(1, 4, 64)), 8.0
    )
    model = builder.model(boxes)
    result = compile_model(model)
    assert list_host_operators(result) == ["Add", "Conv", "Mul", "Reshape", "Softmax"]
    assert result.after.host_round_trips == 0 and compute_compiled_snr(model, result) > 50


def test_softmax_upstream_of_a_learned_layer_stays_on_accelerator():
    builder = GraphBuilder()
    model = builder.model(
        builder.conv(builder.Softmax(builder.conv(builder.x, 3, 4), axis=1), 4, 2)
    )
    result = compile_model(model)
    assert not result.host and compute_compiled_snr(model, result) > 28


def test_unsupported_operator_is_reported_with_its_round_trip():
    builder = GraphBuilder()
    features = builder.conv(builder.x, 3, 4)
    model = builder.model(
        builder.Add(builder.conv(builder.LRN(features, size=3, alpha=0.5), 4, 4), features)
    )
    result = compile_model(model)
    assert result.host == {"LRN1": "int8-npu has no LRN"}
    assert result.after.host_round_trips == 1 and compute_compiled_snr(model, result) > 30
    first_segment, second_segment = isp2npu.CompiledModel(result.model).emulator.segments
    assert first_segment.outputs[0].tensor in [port.tensor for port in second_segment.inputs]


def test_operator_missing_from_profile_runs_on_host():
    builder = GraphBuilder()
    model = builder.model(builder.conv(builder.Tanh(builder.conv(builder.x, 3, 4)), 4, 2))
    result = compile_model(model, make_profile(operators=["Conv"]))
    assert result.host == {"Tanh1": "chip has no Table"}
    assert compute_compiled_snr(model, result) > 30


def test_data_dependent_sizes_run_on_the_host():
    builder = GraphBuilder((1, 3, 4, 4))
    boxes = builder.Reshape(builder.conv(builder.x, 3, 4), [1, 16, 4])
    scores = builder.Reshape(builder.conv(builder.x, 3, 1), [1, 1, 16])
    model = builder.model(builder.NonMaxSuppression(boxes, scores, [5], [0.5], [0.3]), scores)
    result = compile_model(model)
    assert list_host_operators(result) == ["NonMaxSuppression"]
    feed = generate_feeds(model, 1)[0]
    output_name = model.graph.output[0].name
    assert np.array_equal(
        isp2npu.CompiledModel(result.model)(feed)[output_name],
        Session(result.model)(feed)[output_name],
    )


def test_model_without_accelerator_nodes_compiles_with_a_warning():
    builder = GraphBuilder()
    model = builder.model(builder.LRN(builder.x, size=3))
    result = compile_model(model)
    assert (
        "No part of this model" in result.warnings[0] and compute_compiled_snr(model, result) > 100
    )


@pytest.mark.parametrize("mask", [-1e4, np.finfo(np.float32).min, -np.inf])
def test_masked_softmax_runs_on_host(mask):
    builder = GraphBuilder((1, 6, 8))
    keys = builder.Transpose(builder.MatMul(builder.x, builder.normal(8, 8) / 3), perm=[0, 2, 1])
    masked = builder.Add(builder.MatMul(builder.x, keys), np.triu(np.full((6, 6), mask), 1))
    model = builder.model(builder.MatMul(builder.Softmax(masked), builder.x))
    result = compile_model(model)
    assert (
        list_host_operators(result) == ["Add", "Softmax"]
        and compute_compiled_snr(model, result) > 30
    )


@pytest.mark.parametrize("is_graph_output", [False, True])
def test_onnxruntime_loads_host_data_movement_at_the_boundary(is_graph_output):
    builder = GraphBuilder()
    y = builder.Reshape(builder.conv(builder.x, 3, 4), [1, 4, 8, 32])
    model = builder.model(y if is_graph_output else builder.conv(y, 4, 2))
    result = compile_model(model, make_profile(operators=["Conv"]))
    assert result.passed and compute_compiled_snr(model, result) > 30


def test_residual_stream_consumed_by_normalizations_stays_in_float():
    builder = GraphBuilder((1, 6, 16))
    stream = builder.Mul(builder.x, np.array([300.0, 1, 1, 1, 1, 1])[:, None])
    for _ in range(2):
        normalized = builder.LayerNormalization(stream, np.ones(16))
        stream = builder.Add(stream, builder.MatMul(normalized, builder.normal(16, 16) / 4))
    model = builder.model(
        builder.MatMul(builder.LayerNormalization(stream, np.ones(16)), builder.normal(16, 4))
    )
    result = compile_model(model)
    assert list(result.host.values()).count(HostReason.RESIDUAL_STREAM) == 2
    assert compute_compiled_snr(model, result) > 30


@pytest.mark.parametrize(
    ("reason", "moves_neighbour"),
    [(HostReason.NON_FLOAT_DATA, False), (HostReason.NON_FLOAT_DATA.value, True), ("isp", False)],
)
def test_partitioning_depends_on_the_reason_member_and_not_its_text(reason, moves_neighbour):
    builder = GraphBuilder()
    model = builder.model(builder.MaxPool(builder.LRN(builder.x, size=3), kernel_shape=[2, 2]))
    graph, _ = run_passes_through(model, "legalize")
    host = {"LRN0": reason}
    assign_subgraphs_without_macs(graph, host)
    assert ("MaxPool1" in host) == moves_neighbour
