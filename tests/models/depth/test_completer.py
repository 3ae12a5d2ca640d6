"""The depth completer, its export and its training."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import isp2npu
from helpers.depth_data import (
    ALL_RAW_VALUES,
    generate_depth_frames,
    write_scenes,
)
from isp2npu.graph.session import Session, expose_tensors
from isp2npu_models.backends import TORCH_BACKEND
from isp2npu_models.depth.completer import CompleterConfig, DepthCompleter
from isp2npu_models.depth.export import read_completer, to_onnx


@pytest.mark.parametrize(
    ("design", "bound"),
    [
        ({}, 0.03),
        ({"channels": 1, "curve": "free"}, 0.04),
        ({"encoding": "split16"}, 0.001),
        ({"encoding": "linear"}, 0.03),
        ({"encoding": "float"}, 0.001),
    ],
)
def test_all_raw_values_survive_encoding(design, bound):
    completer = DepthCompleter(CompleterConfig(guide=False, **design)).eval().requires_grad_(False)
    depth = torch.tensor(np.float32(ALL_RAW_VALUES))
    values, level = completer.encode(depth, TORCH_BACKEND, torch.tensor(4096.0))
    decoded = completer.decode(values - 128, level, TORCH_BACKEND)
    assert ((decoded - depth).abs() / (depth + 1000)).flatten()[64:-1].max() < bound
    assert values[0, :, 0, 0].max() < 0.01 and values[0, 0].flatten()[1:-1].min() >= 1


def test_exported_network_matches_torch():
    completer, depth = read_completer(), generate_depth_frames(2, size=(37, 53))
    depth[1, 0, :9], guide = 65535, np.full(depth.shape, 90, np.float32)
    outputs = Session(expose_tensors(to_onnx(completer), ["frame_level"]))(
        {"depth": np.float32(depth), "guide": guide}
    )
    for frame, level in zip(depth, outputs["frame_level"].ravel(), strict=True):
        assert level == pytest.approx(
            np.percentile(frame[(frame > 0) & (frame < 65535)], 98), rel=0.01
        )
    with torch.no_grad():
        expected = completer(torch.tensor(np.float32(depth)), torch.tensor(guide)).numpy()
    assert np.mean(np.abs(outputs["completed"] - expected) / expected) < 1e-3


@pytest.mark.parametrize("encoding", ["tonemap", "split16"])
def test_trained_network_compiles_without_flags(shell, encoding):
    write_scenes("scenes", 10, truth=encoding == "split16")
    shell(f"train depth --data scenes --encoding {encoding} --steps 3 --batch 2 -o net.safetensors")
    shell("compile net.onnx --target fir-iir-core --calib scenes -o o.onnx --min-snr 25 --strict")
    compiled = isp2npu.CompiledModel("o.onnx")
    empty = {
        "depth": np.zeros((1, 1, 21, 30), np.uint16),
        "guide": np.zeros((1, 1, 21, 30), np.float32),
    }
    assert np.isfinite(compiled(empty)["completed"]).all() and len(compiled.emulator.segments) == 1


def test_demo_completes_depth_without_download(shell):
    scores = json.loads(shell("demo depth --json").stdout)["verify"]["depth"]
    assert (
        next(s for s in scores if (s["of"], s["against"]) == ("compiled", "truth"))["relative"] < 3
    )
    assert Image.open("isp2npu-demo/completer.png").width >= 900
