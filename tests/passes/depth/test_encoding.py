"""Compiling with `depth-tonemap` and `split16`."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import isp2npu
from helpers.depth_data import (
    ALL_RAW_VALUES,
    add_smoothing_layers,
    generate_depth_frames,
    write_scenes,
)
from helpers.graph_builder import GraphBuilder, count_operators
from isp2npu.graph.session import Session, expose_tensors
from isp2npu_passes.depth import encoding as depth_encoding

METRES = {"mean": 0, "std": 1000}


TONEMAP = "depth-tonemap:steps=0"


def compute_relative_error(model, result, frames):
    return isp2npu.verify(model, result.model, frames).depth[0].relative


@pytest.mark.parametrize(
    ("spec", "bound"),
    [
        ("split16:steps=0", 0),
        (TONEMAP, 0.04),
        (f"{TONEMAP},curve=free,channels=2", 0.08),
        (f"{TONEMAP},channels=1", 0.3),
    ],
)
def test_all_raw_values_survive_and_tables_are_monotonic(spec, bound):
    net = GraphBuilder(("n", 1, "h", "w"))
    model = net.model(net.Conv(net.x, np.ones((1, 1, 1, 1))))
    result = isp2npu.compile(model, calib=generate_depth_frames(), passes=[spec], **METRES)
    outputs = Session(expose_tensors(result.model, ["link"]))({"x": ALL_RAW_VALUES})
    link, values = outputs["link"].reshape(-1, 65536).astype(int), np.arange(65536)
    assert not link[:, [0, -1]].any() and link[:, 1:-1].any(0).all()
    assert "Pow" not in count_operators(result.model)
    if not bound:
        assert np.array_equal(link[0, :-1] * 256 + link[1, :-1], values[:-1])
        return
    assert (np.diff(link[:, :-1]) >= 0).all()
    decoded = (
        isp2npu.CompiledModel(result.model)({"x": ALL_RAW_VALUES})["Conv0_0"].reshape(-1) * 1000
    )
    assert (np.abs(decoded - values) / (values + 1000))[:-1].max() < bound


def test_tone_maps_reduce_error_fivefold():
    net = GraphBuilder(("n", 1, "h", "w"))
    model, calibration = net.model(add_smoothing_layers(net, net.x)), generate_depth_frames()
    calibration[:, :, 0, 0] = 65535
    plain = isp2npu.compile(model, calib=np.float32(calibration / 1000), **METRES)
    tuned = isp2npu.compile(model, calib=calibration, passes=["depth-tonemap:steps=30"], **METRES)
    test_frames = np.float32(generate_depth_frames(4, 1) / 1000)
    assert 5 * compute_relative_error(model, tuned, test_frames) < compute_relative_error(
        model, plain, test_frames
    )
    assert compute_relative_error(model, tuned, generate_depth_frames(4, 1) * 6) < 5


@pytest.mark.parametrize("spec", [TONEMAP, "split16:steps=0", f"{TONEMAP},normalise=true"])
@pytest.mark.parametrize("target", ["int8-npu", "int8-pow2"])
def test_skip_connection_keeps_16_bits(spec, target):
    net = GraphBuilder(("n", 1, "h", "w"))
    model = net.model(net.Add(net.conv(net.Relu(net.conv(net.x, 1, 8)), 8, 1, gains=0.004), net.x))
    result = isp2npu.compile(
        model, target, calib=generate_depth_frames(), passes=[spec], mean=500, std=1000
    )
    assert compute_relative_error(model, result, generate_depth_frames(4, 1)) < 0.05
    for constant in (0, 1, 2000, 65535):
        frame = {"x": np.full((1, 1, 9, 7), constant, np.uint16)}
        assert np.isfinite(*isp2npu.CompiledModel(result.model)(frame).values()).all()


def test_first_layer_uses_low_byte():
    net = GraphBuilder((1, 1, 16, 16))
    model = net.model(net.Conv(net.x, np.array([[[[-1.0, 1.0]]]])))
    frames = (7000 + np.random.default_rng(0).integers(0, 150, (24, 1, 16, 16))).astype(np.uint16)
    result = isp2npu.compile(model, calib=frames, passes=["split16:bits=14,steps=0"], **METRES)
    assert len(set(frames.ravel() >> 8)) == 1 and result.check.outputs[0].snr > 30


def test_supports_depth_channel_in_nhwc_input(shell):
    net = GraphBuilder((1, 32, 48, 4))
    model = net.model(add_smoothing_layers(net, net.Transpose(net.x, perm=[0, 3, 1, 2]), 4, 3))
    write_scenes("scenes", 12)
    preprocessing = {"mean": (128, 128, 128, 0), "std": (64, 64, 64, 1000)}
    result = isp2npu.compile(
        model, "fir-iir-core", calib="scenes", passes=[TONEMAP], effort="fast", **preprocessing
    )
    assert [row["channel"] for row in result.tables["Tone map"]][:4] == [
        "in 0",
        "in 1",
        "in 2",
        "out 0",
    ]
    assert compute_relative_error(model, result, "scenes") < 2
    with pytest.raises(isp2npu.InputError, match="channels=3 at most"):
        isp2npu.compile(
            model, "fir-iir-core", calib="scenes", passes=[f"{TONEMAP},channels=4"], **preprocessing
        )


@pytest.mark.parametrize("passes", ["", "--pass visionisp"])
def test_supports_guide_input(shell, passes):
    net = GraphBuilder((1, 1, 32, 48))
    concatenated = net.Concat(net.input("rgb", (1, 3, 32, 48)), net.x, axis=1)
    onnx.save(net.model(add_smoothing_layers(net, concatenated, 4, 3)), "guided.onnx")
    write_scenes("scenes", 12, truth=True)
    flags = f"--std x=1000 --mean rgb=128 --std rgb=64 --pass {TONEMAP} {passes}"
    shell(f"compile guided.onnx --calib scenes {flags} -o o.onnx")
    scores = json.loads(shell("verify guided.onnx o.onnx --data scenes --json").stdout)["depth"]
    overall = {(s["of"], s["against"]): s for s in scores if s["range"] == "all"}
    assert overall["compiled", "float"]["relative"] < 1
    assert overall["compiled", "truth"]["mae"] == pytest.approx(
        overall["float", "truth"]["mae"], rel=0.1
    )
    Path("scenes/image/3.bmp").unlink()
    assert "no file called '3'" in shell("verify guided.onnx o.onnx --data scenes", 2).stderr


def test_supports_depth_only_at_input_or_output():
    net = GraphBuilder((1, 3, 24, 24))
    monocular = net.model(net.Softplus(net.conv(net.Relu(net.conv(net.x, 3, 32)), 32, 1)))
    result = isp2npu.compile(monocular, passes=[TONEMAP], samples=24, mean=128, std=64)
    compiled = isp2npu.CompiledModel(result.model)
    assert compiled.input_specs[0].dtype == np.float32 and result.check.outputs[0].snr > 30
    (values,) = compiled({"x": np.float32(net.normal(1, 3, 24, 24))}).values()
    assert len(np.unique(values)) > 256

    net = GraphBuilder((1, 1, 32, 48))
    scores = net.model(net.Flatten(net.GlobalAveragePool(net.Relu(net.conv(net.x, 1, 8)))))
    assert (
        isp2npu.compile(scores, calib=generate_depth_frames(), passes=[TONEMAP], **METRES)
        .check.outputs[0]
        .snr
        > 30
    )


@pytest.mark.parametrize(
    ("damaged_steps", "message"), [({1}, "ran as 'depth-tonemap:steps=0'"), ({0, 1}, "left out")]
)
def test_tone_map_backs_off_when_worse_than_plain(monkeypatch, damaged_steps, message):
    def damage_weights(graph, _teacher, _encodings, _batches, steps, _context):
        if steps in damaged_steps:
            graph.nodes[0].inputs[1].values = graph.nodes[0].inputs[1].values * np.float32(1.3)
        return []

    monkeypatch.setattr(depth_encoding, "fine_tune", damage_weights)
    net = GraphBuilder((1, 3, 24, 24))
    model = net.model(net.Softplus(net.conv(net.Relu(net.conv(net.x, 3, 32)), 32, 1)))
    plain, result = (
        isp2npu.compile(model, passes=passes, samples=24, mean=128, std=64)
        for passes in ([], ["depth-tonemap:steps=1"])
    )
    assert result.check.outputs[0].snr >= plain.check.outputs[0].snr
    assert message in result.warnings[-1]
    assert ("depth-tonemap" in result.passes) == (0 not in damaged_steps)


@pytest.mark.parametrize("spec", ["depth-tonemap:steps=4", "split16:steps=4"])
@pytest.mark.parametrize(("pattern", "channels"), [("raw_*", 3), ("thermal*", 1)])
def test_real_raw_and_thermal_frames(real_data, spec, pattern, channels):
    net, paths = GraphBuilder((1, channels, "h", "w")), sorted(real_data.glob(f"hdr/{pattern}"))
    model = net.model(net.conv(net.Relu(net.conv(net.x, channels, 16)), 16, channels))
    result = isp2npu.compile(model, calib=paths, passes=[spec], std=16384)
    # With so few frames, the validation frame may lie outside the others' range.
    scores = [isp2npu.verify(model, result.model, [path]).outputs[0].snr for path in paths]
    assert sorted(scores)[1] > 27
