"""Files written by a released version load in every later one. Never regenerate them."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import isp2npu
from isp2npu.graph.session import Session
from isp2npu_models.depth.export import read_completer

FORMAT_1 = Path(__file__).parent / "1"
FORMAT_2 = FORMAT_1.with_name("2")
"""Compiled models of format 2, and the first format of trained weights."""
FORMAT_3 = FORMAT_1.with_name("3")


def test_format_1_model_reproduces_stored_vectors(tmp_path):
    golden = np.load(FORMAT_1 / "vectors.npz")
    isp2npu.run(FORMAT_1 / "compiled.onnx", golden["samples"], vectors=tmp_path)
    for name in ("input0", "output0"):
        assert np.array_equal(np.load(tmp_path / f"{name}.npy"), golden[name])
    verification = isp2npu.verify(
        FORMAT_1 / "float.onnx", FORMAT_1 / "compiled.onnx", golden["samples"]
    )
    assert verification.outputs[0].snr > 20 and min(layer.snr for layer in verification.layers) > 15


def test_format_1_recipe_and_profile_compile(tmp_path):
    recipe = isp2npu.Recipe.load(FORMAT_1 / "recipe.toml")
    assert (recipe.mean, recipe.bgr, recipe.seed) == ((120, 115, 110), True, 3)
    result = isp2npu.compile(FORMAT_1 / "float.onnx", recipe=recipe, manifest=tmp_path / "m.json")
    assert result.passed and isp2npu.CompiledModel(result.model).metadata.profile.limits.stride == 2
    written, stored = (
        json.loads(path.read_text()) for path in (tmp_path / "m.json", FORMAT_1 / "manifest.json")
    )
    assert stored.keys() <= written.keys()
    assert stored["segments"][0]["inputs"] == written["segments"][0]["inputs"]


def test_newer_format_is_rejected_with_upgrade_advice():
    model = onnx.load(FORMAT_1 / "compiled.onnx")
    next(entry for entry in model.metadata_props if entry.key == "isp2npu.format").value = "99"
    with pytest.raises(isp2npu.InputError, match="Upgrade"):
        isp2npu.CompiledModel(model)


@pytest.mark.parametrize(("key", "value"), [("format", "two"), ("graph", "{"), ("graph", "1")])
def test_corrupt_metadata_is_an_input_error(key, value):
    model = onnx.load(FORMAT_1 / "compiled.onnx")
    next(entry for entry in model.metadata_props if entry.key == f"isp2npu.{key}").value = value
    with pytest.raises(isp2npu.InputError, match="is damaged"):
        isp2npu.CompiledModel(model)


@pytest.mark.parametrize("name", ["camera", "depth"])
def test_sensor_model_reproduces_stored_vectors(tmp_path, name):
    golden = np.load(FORMAT_2 / "vectors.npz")
    isp2npu.run(FORMAT_2 / f"{name}.onnx", golden[f"{name}/samples"], vectors=tmp_path)
    for port in ("input0", "output0"):
        assert np.array_equal(np.load(tmp_path / f"{port}.npy"), golden[f"{name}/{port}"])


@pytest.mark.parametrize("name", ["unsigned", "integer_io", "symmetric"])
def test_format_3_model_reproduces_stored_int8_vectors(tmp_path, name):
    golden = np.load(FORMAT_3 / "vectors.npz")
    isp2npu.run(FORMAT_3 / f"{name}.onnx", golden["samples"], vectors=tmp_path)
    for port in ("input0", "output0"):
        actual = np.load(tmp_path / f"{port}.npy")
        assert actual.dtype == np.int8 and np.array_equal(actual, golden[f"{name}/{port}"])


def test_front_end_weights_reproduce_stored_link_values(tmp_path):
    golden, passes = (
        np.load(FORMAT_2 / "vectors.npz"),
        f"visionisp:weights={FORMAT_2}/front.safetensors",
    )
    frames, normalization = golden["camera/samples"], {"mean": 127.5, "std": 127.5}
    result = isp2npu.compile(
        FORMAT_1 / "float.onnx", calib=np.tile(frames, (2, 1, 1, 1)), passes=passes, **normalization
    )
    assert not result.warnings
    isp2npu.run(result.model, frames, vectors=tmp_path)
    assert np.array_equal(np.load(tmp_path / "input0.npy"), golden["camera/input0"])


def test_completer_weights_fill_a_hole():
    depth = torch.full((1, 1, 32, 32), 2000.0)
    depth[..., 8:16, 8:16] = 0
    completed = read_completer(FORMAT_2 / "completer.safetensors")(
        depth, torch.full_like(depth, 90)
    )
    assert (completed - 2000).abs().max() < 40


def test_trained_depth_model_compiles_without_flags_and_reproduces_stored_vectors(tmp_path):
    # Written by release f87181e: train depth --generated 8 --steps 40 --batch 2 --no-guide.
    path, golden = FORMAT_2 / "trained_depth.onnx", np.load(FORMAT_2 / "trained_depth_vectors.npz")
    samples = golden["samples"]
    float_output = Session(onnx.load(path))({"depth": samples.astype(np.float32)})["completed"]
    np.testing.assert_allclose(float_output, golden["float_output"], rtol=1e-4)

    result = isp2npu.compile(path, calib=samples)
    assert result.passed and not result.warnings
    isp2npu.run(result.model, samples, vectors=tmp_path)
    assert np.array_equal(np.load(tmp_path / "input0.npy"), golden["input0"])
    # Rounding may differ between quantizer versions. The stored output is 0.6 units from the float
    # output on average, and the network changes the valid depth values by 18 units.
    actual = isp2npu.CompiledModel(result.model)({"depth": samples})["completed"]
    assert np.abs(actual - golden["compiled_output"]).mean() < 1.5


def test_metadata_keys_of_other_tools_are_ignored():
    model = onnx.load(FORMAT_1 / "compiled.onnx")
    expected = isp2npu.CompiledModel(model).metadata
    for key in ("format", "profile", "graph"):
        model.metadata_props.add(key=key, value="written by another tool")
    assert isp2npu.CompiledModel(model).metadata == expected
