"""The manual's commands and code blocks run, and its generated tables are up to date."""

import re
import runpy
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import isp2npu
from helpers.depth_data import add_smoothing_layers, write_scenes
from helpers.graph_builder import GraphBuilder
from isp2npu.config.effort import EFFORT_BUDGETS
from isp2npu.config.preprocessing import Preprocessing
from isp2npu.data.reader import SampleReader
from isp2npu.evaluation.detection.boxes import select_detections
from isp2npu.evaluation.detection.decoders import yolox
from isp2npu.graph.session import Session
from isp2npu.graph.source import get_input_specs

DOCS = Path(__file__).parents[1] / "docs"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.S)


def run_commands(shell, page):
    lines = [line for block in read_code_blocks(page, "sh") for line in block.splitlines()]
    # Only the number of training steps differs from the page.
    commands = (
        re.sub(r"--steps \d+", "--steps 4", line.removeprefix("isp2npu ")) for line in lines
    )
    return [shell(line).stdout for line in commands]


def test_generated_profile_tables_are_up_to_date():
    generator = runpy.run_path(str(DOCS / "generate.py"))
    assert generator["render_page"]() == generator["PAGE"].read_text(encoding="utf-8")


def test_each_profile_field_is_either_documented_or_assumed():
    for target in isp2npu.targets():
        documented = [field for entry in target.documented for field in entry.fields]
        assert sorted([*documented, *target.assumed]) == sorted(target.get_hardware_fields())


def test_profile_guide_examples_run(shell):
    Path("my-chip.toml").write_text(read_code_blocks("profiles.md", "toml")[0])
    assert (
        "Compiled for my-chip"
        in shell("compile model.onnx --calib x.npy --target my-chip.toml").stdout
    )


def test_pass_guide_examples_run(shell):
    Path("cap.py").write_text(read_code_blocks("passes.md", "python")[0])
    run_commands(shell, "passes.md")
    assert isp2npu.inspect(next(Path("steps").glob("02-*"))).operators["Clip"] == 1


def test_reference_examples_run(shell, capsys):
    exec(read_code_blocks("reference.md", "python")[0], {})
    assert " True " in capsys.readouterr().out
    Path("recipe.toml").write_text(read_code_blocks("reference.md", "toml")[0])
    assert "Compiled for int8-pow2" in run_commands(shell, "reference.md")[0]
    assert Path("golden/output0.npy").exists()
    Path("recipe.toml").write_text(read_code_blocks("reference.md", "toml")[1])
    line = "compile model.onnx --calib x.npy --target mixed-npu --recipe recipe.toml"
    assert "the recipe sets host = true" in shell(line).stdout


def test_classifier_guide_examples_run(shell):
    shutil.copytree("images", "val")
    Path("labels.txt").write_text("".join(f"{index:02}.png {index % 10}\n" for index in range(24)))
    outputs = run_commands(shell, "classifier.md")
    assert "float top-1" in outputs[2] and "tensors have 16 bits" in outputs[3]
    assert Path("report.html").exists() and Path("golden/input0.npy").exists()


def test_detector_guide_examples_run(shell):
    builder = GraphBuilder((1, 3, 32, 32))
    levels = [
        builder.conv(
            builder.Div(builder.x, 255.0), 3, 7, stride, strides=[stride] * 2, pads=[0] * 4
        )
        for stride in (8, 16, 32)
    ]
    rows = builder.Transpose(
        builder.Concat(*(builder.Reshape(level, [1, 7, -1]) for level in levels), axis=2),
        perm=[0, 2, 1],
    )
    boxes, scores = builder.Split(rows, [4, 3], axis=2, outputs=2)
    model = builder.model(builder.Concat(boxes, builder.Sigmoid(scores), axis=2))
    model.graph.output[0].name = model.graph.node[-1].output[0] = "output"
    onnx.save(model, "detector.onnx")
    shutil.copytree("images", "val")
    Path("labels").mkdir()
    # The labels are the float model's detections, since a float mAP of 0 fails.
    preprocessing = Preprocessing(mean=0, std=1, bgr=True, resize="letterbox")
    for index, feed in enumerate(
        SampleReader(get_input_specs(model), preprocessing).read_samples("val")
    ):
        detections = select_detections(*yolox(Session(model)(feed), (32, 32)))
        top_left, bottom_right = (
            detections[:, start : start + 2].clip(0, [32, 27]) / [32, 27] for start in (1, 3)
        )
        sizes = bottom_right - top_left
        labels = np.column_stack([detections[:, 0], top_left + sizes / 2, sizes])[sizes.min(1) > 0]
        np.savetxt(f"labels/{index:02}.txt", labels, "%g")
    Path("head.py").write_text(read_code_blocks("detector.md", "python")[0])
    outputs = run_commands(shell, "detector.md")
    assert (
        "yolox head" in outputs[1] and "cells head" in outputs[-1] and Path("out.isp.onnx").exists()
    )


def test_depth_guide_examples_run(shell, monkeypatch):
    budget = replace(EFFORT_BUDGETS["default"], max_tuning_steps=4)
    monkeypatch.setitem(EFFORT_BUDGETS, "default", budget)
    builder = GraphBuilder(("n", 1, "h", "w"))
    onnx.save(builder.model(add_smoothing_layers(builder, builder.x)), "depth.onnx")
    write_scenes("scenes", 12)
    write_scenes("test", 3, truth=True)
    assert "truth" in run_commands(shell, "depth.md")[1]
    assert np.load("completed/0.completed.npy").min() > 0
    assert Path("report.html").read_text("utf-8").count("<img") == 3


def test_front_end_and_fir_iir_examples_run(shell, capsys):
    exec(read_code_blocks("front-ends.md", "python")[0], {})
    assert "[1, 3, 32, 32]" in capsys.readouterr().out and Path("front.safetensors").exists()
    assert "line-buffer" in run_commands(shell, "fir-iir.md")[0]
