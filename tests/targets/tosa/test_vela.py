"""Vela accepts the emitted files, and its results are reported."""

import csv
import subprocess
import sys
from collections import Counter

import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
    generate_feeds,
)
from helpers.tosa_reference import (
    assert_matches_reference_model,
)
from isp2npu_targets.tosa import vela

pytest.importorskip("tosa_tools")


def assert_vela_accepts(model, target_name):
    """Assert that Vela runs the entire model on the NPU, and that TOSA matches the emulator."""
    pytest.importorskip("ethosu.vela")
    result = assert_matches_reference_model(
        model, target_name, calib=generate_feeds(model, 4), effort="fast"
    )
    assert not result.host
    assert [metrics["cycles"] > 0 for metrics in result.vendor.values()] == [True], (
        result.check.failures
    )
    return result


def count_vela_operations(flatbuffer, configuration, directory):
    (directory / "model.tosa").write_bytes(flatbuffer)
    options = ["--accelerator-config", configuration, "--verbose-performance", "--output-dir", "."]
    command = [sys.executable, "-m", "ethosu.vela", *options, "model.tosa"]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    (report_path,) = directory.glob("*per-layer.csv")
    rows = csv.DictReader(report_path.read_text().splitlines())
    return Counter(row["NNG Operator"] for row in rows)


@pytest.mark.parametrize("target_name", ["ethos-u55", "ethos-u85"])
def test_vela_reports_cycles_and_sram(target_name):
    pytest.importorskip("ethosu.vela")
    result = compile_model(build_classifier(), target_name)
    (metrics,) = result.vendor.values()
    assert metrics["cycles"] > 0 and metrics["sram_bytes"] > 0 and not result.warnings


@pytest.mark.parametrize("target_name", ["ethos-u55", "ethos-u85"])
def test_each_add_is_one_vela_operation(target_name, tmp_path):
    builder = GraphBuilder((1, 8, 12, 10))
    residual = builder.Relu(builder.Add(builder.conv(builder.x, 8, 8), builder.x))
    equal_scales = builder.Add(
        residual, builder.MaxPool(residual, kernel_shape=[3, 3], pads=[1] * 4)
    )
    result = assert_vela_accepts(builder.model(builder.Sub(builder.x, equal_scales)), target_name)
    configuration = isp2npu.Target.load(target_name).emit["tosa"]["vela"]
    counts = count_vela_operations(result.artifacts[".tosa"], configuration, tmp_path)
    assert counts == {"Conv2D": 1, "MaxPool": 1, "Add": 2, "Sub": 1}


@pytest.mark.parametrize("target_name", ["ethos-u55", "ethos-u85"])
def test_vela_accepts_prelu_and_variadic_operators(target_name):
    builder = GraphBuilder((1, 4, 6, 5))
    a, b, c = (builder.conv(builder.x, 4, 4, 1) for _ in range(3))
    model = builder.model(
        builder.PRelu(a, [[[-0.5]], [[0.0]], [[0.25]], [[1.5]]]),
        builder.PRelu(b, 0.3 * builder.normal(4, 6, 5)),
        builder.Max(a, b, c),
        builder.Min(a, b, c, builder.normal(4, 1, 1)),
        builder.Sum(a, b, c),
    )
    assert_vela_accepts(model, target_name)


@pytest.mark.parametrize("target_name", ["ethos-u55", "ethos-u85"])
def test_vela_accepts_feature_maps_of_more_than_65536_pixels(target_name):
    builder = GraphBuilder(
        (1, 1, 257, 263)
    )  # Both are prime, so the global mean cannot be factored.
    y = builder.conv(builder.x, 1, 8, 1)
    enlarged = builder.DepthToSpace(y, blocksize=2, mode="CRD")
    rows = builder.Reshape(y, [1, 8, -1])
    model = builder.model(
        builder.DepthToSpace(y, blocksize=2),
        builder.SpaceToDepth(builder.conv(enlarged, 2, 1, 1), blocksize=2),
        builder.Transpose(builder.Reshape(y, [1, 2, 4, 257, 263]), perm=[0, 2, 1, 3, 4]),
        builder.GlobalAveragePool(y),
        builder.ReduceMean(rows, axes=[2]),
        builder.MatMul(builder.normal(2, 8), rows),
        builder.MatMul(
            builder.Reshape(builder.x, [1, 1, -1]), builder.Reshape(builder.x, [1, -1, 1])
        ),
    )
    assert_vela_accepts(model, target_name)


@pytest.mark.parametrize("target_name", ["ethos-u55", "ethos-u85"])
def test_vela_accepts_every_operator_of_the_profile(target_name):
    builder = GraphBuilder((1, 4, 8, 6))
    y = builder.conv(builder.x, 4, 4, 1)
    rearranged = builder.DepthToSpace(y, blocksize=2), builder.Reshape(y, [1, 1, 16, 12])
    outputs = [
        builder.Mul(builder.Sub(builder.Add(y, builder.x), builder.Tanh(y)), y),
        builder.Min(builder.Max(y, builder.x), builder.normal(4, 1, 1)),
        builder.PRelu(y, 0.3 * builder.normal(4, 1, 1)),
        builder.Relu(builder.AveragePool(y, kernel_shape=[3, 3], pads=[1] * 4)),
        builder.Clip(builder.MaxPool(y, kernel_shape=[2, 2]), -0.3, 0.4),
        builder.ConvTranspose(y, builder.normal(4, 2, 2, 2), strides=[2, 2]),
        builder.Gemm(builder.Flatten(builder.GlobalAveragePool(y)), builder.normal(4, 3)),
        builder.MatMul(y, builder.Transpose(builder.x, perm=[0, 1, 3, 2])),
        builder.conv(builder.Concat(*rearranged, axis=1), 2, 2, 1),
        builder.Expand(builder.GlobalMaxPool(y), [1, 4, 3, 3]),
        builder.Tile(
            builder.Gather(builder.SpaceToDepth(y, blocksize=2), [2, 0, 0], axis=1), [1, 1, 2, 1]
        ),
        builder.Pad(builder.Slice(y, [1], [7], [2], [2]), [0, 0, 1, 2] * 2),
        builder.Unsqueeze(builder.ReduceMax(y, axes=[1]), [1]),
        builder.Squeeze(builder.ReduceMean(y, axes=[2]), [2]),
        builder.ReduceSum(y, [3]),
        builder.Resize(y, None, [1, 1, 2.0, 2.0]),
        builder.Identity(y),
    ]
    profile_operators = set(isp2npu.Target.load(target_name).operators)
    if "Softmax" in profile_operators:
        outputs.append(builder.conv(builder.Softmax(y, axis=1), 4, 2, 1))
    assert profile_operators - {node.op_type for node in builder.nodes} == {
        "Table"
    }  # Tanh is the table.
    assert_vela_accepts(builder.model(*outputs), target_name)


def test_vela_crash_reports_the_exit_status(monkeypatch):
    crashed = subprocess.CompletedProcess([], -11, "Warning: No system configuration\n", "")
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: crashed)
    with pytest.raises(vela.VelaError, match="exit status -11"):
        vela.run_vela(b"", "ethos-u55-128")


@pytest.mark.parametrize("target_name", ["ethos-u55", "ethos-u85"])
def test_vela_accepts_resizes_outside_the_range_of_tosa(target_name):
    builder = GraphBuilder((1, 2, 59, 50))
    y = builder.conv(builder.x, 2, 2, 1)
    pixel = builder.GlobalMaxPool(y)
    corners = {"coordinate_transformation_mode": "align_corners"}
    resized = [
        builder.Resize(y, None, None, [1, 2, 3, 3], mode="linear"),
        builder.Resize(y, None, [1, 1, 1 / 15, 0.1], mode="linear"),  # Only its border is outside.
        builder.Resize(pixel, None, None, [1, 2, 5, 5], mode="linear", **corners),
        builder.Resize(pixel, None, None, [1, 2, 300, 2], mode="nearest"),
    ]
    assert_vela_accepts(builder.model(*(builder.conv(x, 2, 2, 1) for x in resized)), target_name)
