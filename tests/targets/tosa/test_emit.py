"""Emitted TOSA is bit-identical to the emulator in the TOSA reference model."""

import json

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
    generate_feeds,
    make_profile,
)
from helpers.random_graphs import BLOCK_BUILDERS, build_random_model
from helpers.tosa_reference import (
    assert_matches_reference_model,
    load_target_without_vela,
    run_reference_model,
)
from isp2npu_targets import tosa
from isp2npu_targets.operators.tosa_graph.builder import TosaBuilder

pytest.importorskip("tosa_tools")


@pytest.mark.parametrize("seed", range(4 * len(BLOCK_BUILDERS)))
@pytest.mark.parametrize("target_name", ["ethos-u55", "ethos-u85"])
def test_random_graphs_match_the_reference_model(target_name, seed):
    assert_matches_reference_model(build_random_model(seed), load_target_without_vela(target_name))


@pytest.mark.parametrize("seed", range(50, 50 + len(BLOCK_BUILDERS)))
def test_ties_match_the_reference_model(seed):
    """Power-of-two scales put many sums exactly between two integers."""
    assert_matches_reference_model(build_random_model(seed), load_target_without_vela("int8-pow2"))


@pytest.mark.parametrize("seed", range(70, 74))
def test_double_rounding_matches_the_reference_model(seed):
    assert_matches_reference_model(
        build_random_model(seed),
        load_target_without_vela("ethos-u85", arithmetic={"rounding": "double"}),
    )


def test_large_global_mean_matches_the_reference_model():
    builder = GraphBuilder((1, 2, 70, 67))
    assert_matches_reference_model(
        builder.model(builder.GlobalAveragePool(builder.Relu(builder.conv(builder.x, 2, 3)))),
        load_target_without_vela("ethos-u55"),
    )


def test_golden_vectors_match_each_segment_in_the_manifest(tmp_path):
    builder = GraphBuilder(("n", 3, 10, 12))
    features = builder.conv(builder.x, 3, 4)
    model = builder.model(builder.Add(builder.conv(builder.LRN(features, size=3), 4, 4), features))
    output = tmp_path / "m.v1.onnx"
    compile_model(
        model, load_target_without_vela("ethos-u85"), output=output, manifest=tmp_path / "m.json"
    )
    isp2npu.run(output, generate_feeds(model, 1), vectors=tmp_path)
    segments = json.loads((tmp_path / "m.json").read_text())["segments"]
    assert len(segments) == 2 and segments[0]["inputs"][0]["shape"] == [1, 10, 12, 3]
    for index, segment in enumerate(segments):
        inputs, outputs = (
            [np.load(tmp_path / port["vectors"]) for port in segment[direction]]
            for direction in ("inputs", "outputs")
        )
        flatbuffer = (tmp_path / f"m.v1.{index}.tosa").read_bytes()
        assert run_reference_model(flatbuffer, inputs) == [output.tobytes() for output in outputs]


def test_channels_last_model_has_no_transposes(monkeypatch):
    emitted_ops, serialize_operator = [], TosaBuilder._serialize_operator

    def record_operator(self, op, *arguments):
        emitted_ops.append(op)
        serialize_operator(self, op, *arguments)

    monkeypatch.setattr(TosaBuilder, "_serialize_operator", record_operator)
    builder = GraphBuilder((1, 12, 12, 3))
    y = builder.conv(builder.Transpose(builder.x, perm=[0, 3, 1, 2]), 3, 8)
    y = builder.conv(builder.Mul(y, builder.Sigmoid(builder.GlobalAveragePool(y))), 8, 6)
    assert_matches_reference_model(
        builder.model(builder.Transpose(builder.Reshape(y, [1, 6, 144]), perm=[0, 2, 1])),
        load_target_without_vela("ethos-u85"),
    )
    assert "CONV2D" in emitted_ops and "TRANSPOSE" not in emitted_ops


@pytest.mark.parametrize("rounding", ["half-up", "double"])
def test_default_add_shift_gives_gain_of_2_to_the_20(rounding):
    builder = GraphBuilder()
    y = builder.conv(builder.x, 3, 3)
    model = builder.model(builder.Add(y, builder.MaxPool(y, kernel_shape=[3, 3], pads=[1] * 4)))
    result = assert_matches_reference_model(
        model, load_target_without_vela("ethos-u55", arithmetic={"rounding": rounding})
    )
    assert isp2npu.CompiledModel(result.model).emulator.operators["Add2"].gains == (1 << 20,) * 2


def test_resize_error_names_the_missing_profile_limits():
    builder = GraphBuilder((1, 2, 40, 40))
    model = builder.model(
        builder.conv(builder.Resize(builder.x, None, None, [1, 2, 2, 2], mode="linear"), 2, 2)
    )
    with pytest.raises(isp2npu.InputError, match="resize_downscale = 16"):
        compile_model(model, load_target_without_vela("ethos-u85", limits={}))


def test_missing_tosa_tools_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(tosa, "find_spec", lambda module_name: None)
    with pytest.raises(isp2npu.InputError, match=r"pip install '\.\[tosa\]'"):
        compile_model(build_classifier(), "ethos-u55")


def test_unsupported_rounding_is_rejected():
    with pytest.raises(isp2npu.InputError, match="TOSA output needs"):
        compile_model(
            build_classifier(),
            make_profile(arithmetic={"rounding": "half-even"}, emit={"tosa": {}}),
        )


def test_fixed_batch_is_emitted_with_batch_size_1():
    result = compile_model(build_classifier((2, 3, 16, 16)), load_target_without_vela("ethos-u55"))
    (scores,) = run_reference_model(result.artifacts[".tosa"], [np.zeros((1, 16, 16, 3), np.int8)])
    assert len(scores) == 10
