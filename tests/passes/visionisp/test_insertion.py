"""Compiling with the `visionisp` pass."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import isp2npu
from helpers.camera_data import (
    MEAN_STD,
    NORMALIZATION,
    build_identity_model,
    compute_psnr,
    generate_frames,
)
from helpers.graph_builder import GraphBuilder, count_operators
from isp2npu.graph.session import Session, expose_tensors
from isp2npu_models.visionisp.front_end import FrontEnd
from isp2npu_models.visionisp.options import Design
from isp2npu_models.visionisp.store import SHIPPED_WEIGHTS, StoredFrontEnd


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"bits": 4}, 8),
        ({"bits": 1, "curve": "free", "mosaic": 1}, 12),
        ({"bits": 3, "noise": 0.06, "packed": False}, 10),
        ({"bits": 8, "scale": 2.5, "extractor": "multiscale", "fusion": "grouped"}, 8),
        ({"bits": 4, "scale": 2, "restore": True, "extractor": "separable"}, 16),
        ({"bits": 6, "scale": 8, "restore": True, "features": 6}, 8),
        ({"bits": 4, "scale": 2.5, "restore": True, "scaler": "resize"}, 8),
    ],
)
def test_compiled_front_end_matches_torch_module(options, bits, tmp_path):
    torch.manual_seed(0)
    module = FrontEnd(Design.of(options)).eval().requires_grad_(False)
    for parameter in module.parameters():
        parameter += 0.01 * torch.randn_like(parameter)
    weights = {name: value.numpy() for name, value in module.state_dict().items()}
    (tmp_path / "w").write_bytes(StoredFrontEnd(module.design, weights).to_bytes())
    frame_scale = 1 if module.design.restore else module.design.scale
    size = (int(26 * frame_scale), int(34 * frame_scale))
    frames = generate_frames(12, *size).astype(np.uint8 if bits == 8 else np.uint16) << bits - 8
    spec = f"visionisp:weights={tmp_path / 'w'},sensor_bits={bits}"
    result = isp2npu.compile(
        build_identity_model((1, 3, 26, 34)), calib=frames, passes=[spec], std=1 << bits - 8
    )

    outputs = Session(expose_tensors(result.model, ["link"]))({"x": frames[:1]})
    link = module.encode(torch.tensor(np.float32(frames[:1])), size, bits).numpy()
    assert outputs["link"].dtype == np.uint8 and outputs["link"].max() < 1 << module.design.bits
    assert np.mean(outputs["link"] != link) < 0.002
    assert (
        compute_psnr(module(torch.tensor(np.float32(frames[:1])), bits).numpy(), outputs["Conv0_0"])
        > 33
    )
    compiled = isp2npu.CompiledModel(result.model)
    isp_nodes = [n for n in compiled.graph.nodes if compiled.metadata.host.get(n.name) == "isp"]
    assert all(node.outputs[0].dtype.kind in "iu" for node in isp_nodes)
    assert "Pow" not in count_operators(result.model)


@pytest.mark.parametrize("shape", [(1, 3, 24, 32), ("n", 24, 32, 3), (1, 1, 24, 32)])
def test_supports_layouts_channel_orders_and_normalization(shape):
    model, preprocessing = (
        build_identity_model(shape),
        {"mean": 100, "std": 50} if shape[1] == 1 else NORMALIZATION | {"bgr": True},
    )
    result = isp2npu.compile(model, passes=["visionisp"], samples=16, **preprocessing)
    (spec,) = isp2npu.CompiledModel(result.model).input_specs
    assert spec.dtype == np.uint8 and spec.shape[1:] == (
        (24, 32, 3) if shape[3] == 3 else (3, 24, 32)
    )
    assert isp2npu.verify(model, result.model).outputs[0].snr > 18


@pytest.mark.parametrize("spec", ["visionisp", "visionisp:bits=8,scale=2", "visionisp:noise=0.06"])
def test_nhwc_model_splits_like_nchw_model(spec):
    images, links, results = generate_frames(1, 96, 128), [], []
    for shape, axes in (((1, 3, 24, 32), (0, 1, 2, 3)), ((1, 24, 32, 3), (0, 2, 3, 1))):
        result = isp2npu.compile(
            build_identity_model(shape), passes=[spec], samples=12, split=True, **NORMALIZATION
        )
        isp_model = onnx.load_from_string(result.artifacts[".isp.onnx"])
        (input_spec,) = isp2npu.CompiledModel(result.model).input_specs
        height, width = (size for size in input_spec.shape[1:] if size != 3)
        links.append(Session(isp_model)({"x": images[..., :height, :width].transpose(axes)}))
        results.append(result)
    assert list(links[1]) == ["link"] and np.array_equal(links[0]["link"], links[1]["link"])
    assert sorted(results[1].host.values()) == sorted(results[0].host.values())


def test_supports_uint8_backbone():
    net = GraphBuilder((1, 3, 16, 16), dtype=np.uint8)
    model = net.model(net.conv(net.Cast(net.x, to=onnx.TensorProto.FLOAT), 3, 4))
    assert isp2npu.compile(model, passes=["visionisp"], samples=16).check.outputs[0].snr > 15


def test_reports_costs_and_writes_split_files_and_manifest(shell):
    command = (
        f"compile model.onnx --calib images {MEAN_STD} --pass visionisp:bits=4,scale=2 -o o.onnx"
    )
    summary = json.loads(shell(f"{command} --split --manifest m.json --json").stdout)
    costs = {row["figure"]: row["for one frame"] for row in summary["tables"]["Front end"]}
    assert (costs["link bytes before"], costs["link bytes after"]) == (3072, 384)
    assert costs["multiplications in the ISP"] > 16 * 16 * 7 * 7 * 3 * 30

    feed = {"x": generate_frames(1, 32, 32)}
    link = Session(onnx.load("o.isp.onnx"))(feed)
    for actual, expected in zip(
        *(Session(onnx.load(p))(f).values() for p, f in (("o.npu.onnx", link), ("o.onnx", feed))),
        strict=True,
    ):
        assert np.array_equal(actual, expected)
    np.save("frames.npy", feed["x"])
    shell("run o.onnx frames.npy --vectors golden")
    assert np.array_equal(np.load("golden/input0.npy") + 8, link["link"].transpose(0, 2, 3, 1))

    isp = json.loads(Path("m.json").read_text())["isp"]
    assert isp["links"] == {"link": 4} and len(isp["tables"]["vltm/curve/table"]) == 256
    assert {np.shape(weights) for weights in isp["filters"].values()} >= {
        (3, 3, 1, 1),
        (30, 3, 7, 7),
    }
    assert isp["steps"][-1]["output"] == "link"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            f"{MEAN_STD} --pass visionisp:bits=5,scale=3",
            "train visionisp MODEL --data IMAGES --pass visionisp:bits=5,scale=3 ",
        ),
        ("--pass visionisp", "--mean and --std"),
        (f"{MEAN_STD} --pass visionisp:restore=true", "scale above 1"),
        (f"{MEAN_STD} --pass visionisp:weights=model.onnx", "safetensors"),
        (
            f"{MEAN_STD} --pass visionisp:"
            f"weights={SHIPPED_WEIGHTS.as_posix()}/bits2.safetensors,bits=4",
            "was trained as",
        ),
        (f"{MEAN_STD} --split", "needs a pass"),
    ],
)
def test_invalid_options_are_explained(shell, flags, message):
    assert message in shell(f"compile model.onnx --calib images {flags}", 2).stderr


def test_backbone_updates_apply_only_to_matching_backbone(tmp_path):
    model, design = build_identity_model(), Design.of({"bits": 8})
    change = {"1/Conv0_0": np.float32(np.eye(3)[:, :, None, None])}
    for norm, gain in ((3**0.5, 2), (1.0, 1)):
        (tmp_path / "w").write_bytes(
            StoredFrontEnd(design, {}, change, {"1/Conv0_0": norm}).to_bytes()
        )
        frames, spec = generate_frames(8, 24, 32), f"visionisp:weights={tmp_path / 'w'}"
        result = isp2npu.compile(model, calib=frames, passes=[spec], std=1)
        assert (
            compute_psnr(
                isp2npu.CompiledModel(result.model)({"x": frames[:1]})["Conv0_0"] / gain, frames[:1]
            )
            > 40
        )
        assert any("another backbone" in command for command in result.warnings) == (gain == 1)
