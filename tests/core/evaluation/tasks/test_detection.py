"""The default bounds of a detector, and its box labels."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import isp2npu
from helpers.evaluation_models import (
    build_detector,
    compile_fast,
    generate_images,
    list_violated_bounds,
)
from helpers.graph_builder import GraphBuilder
from isp2npu.data.box_labels import read_annotations


def test_saturated_scores_fail_only_at_the_higher_threshold():
    model, images = build_detector(), generate_images(12)
    assert isp2npu.verify(model, compile_fast(model, images).model, images).passed
    saturated = compile_fast(build_detector(max_logit=1.1), images).model
    result = isp2npu.verify(model, saturated, images)
    assert result.outputs[0].snr > 40 and result.detection.map == 100
    counts = [(score.float_count, score.compiled_count) for score in result.thresholds]
    assert counts == [(48, 48), (48, 48), (48, 0)]
    assert list_violated_bounds(result) == {("--max-detection-loss", "Detections at 0.8")}
    assert isp2npu.verify(model, saturated, images, max_detection_loss=100).passed


def test_map_drop_is_bounded_and_a_float_map_of_zero_fails():
    model, images = build_detector(), generate_images(12)
    compiled = compile_fast(model, images).model
    cells = (np.argwhere(image[0, 4::8, 4::8] > 0.8)[:, ::-1] * 8 for image in images)
    labels = [np.column_stack([np.zeros(4), corners, corners + 8]) for corners in cells]
    result = isp2npu.verify(model, compiled, images, labels)
    assert result.passed and result.detection.float_map == 100
    degraded = compile_fast(build_detector(max_logit=-6.5), images).model
    result = isp2npu.verify(model, degraded, images, labels)
    assert ("--max-map-drop", "Detections") in list_violated_bounds(result)
    (failure,) = isp2npu.verify(model, compiled, images, [[[0, 1, 1, 2, 2]]] * 12).failures
    assert "float model's mAP is 0.0" in failure


DECODER = """
import numpy as np

def decode_bright_region(outputs, size):
    rows, columns = np.nonzero(next(iter(outputs.values()))[0, 0] > 0.8)
    scores = np.eye(80)[[2]] * 0.9
    return np.array([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]), scores
"""


@pytest.mark.parametrize("resize", ["stretch", "letterbox", "crop", "pad"])
def test_box_labels_of_every_format_are_mapped_to_the_input(shell, resize):
    for directory in ("scenes", "yolo", "kitti"):
        Path(directory).mkdir()
    pixels = np.zeros((100, 200), np.uint8)
    pixels[20:80, 70:130] = 255
    for name in ("a", "b"):
        Image.fromarray(pixels).save(f"scenes/{name}.png")
        Path(f"yolo/{name}.txt").write_text("\ufeff2 0.5 0.5 0.3 0.6\r\n\r\n", encoding="utf-8")
        Path(f"kitti/{name}.txt").write_text(
            "Van 0 0 0 70 20 130 80 1 1 1 0 0 0 0\nTram 0 0 0 1 1 9 9 1 1 1 0 0 0 0"
        )
    coco = {
        "images": [{"id": index, "file_name": f"x\\{name}.jpg"} for index, name in enumerate("ab")],
        "annotations": [
            {"image_id": index, "category_id": 3, "bbox": [70, 20, 60, 60]} for index in (0, 1)
        ],
        "categories": [{"id": 3}],
    }
    Path("coco.json").write_text(json.dumps(coco))
    Path("custom.py").write_text(DECODER)
    builder = GraphBuilder((1, 1, 160, 160))
    onnx.save(builder.model(builder.Conv(builder.x, np.ones((1, 1, 1, 1)))), "det.onnx")
    shell(f"compile det.onnx --calib scenes --std 255 --resize {resize} -o o.onnx")
    command = "verify det.onnx o.onnx --data scenes --decoder custom.py:decode_bright_region --json"
    for labels in ("yolo", "kitti", "coco.json"):
        score = json.loads(shell(f"{command} --labels {labels}").stdout)["detection"]
        assert score["map50"] == 100 and min(score["map"], score["float_map"]) >= 89
    assert json.loads(shell(command).stdout)["detection"]["float_map"] is None
    shell(f"{command} --max-map-drop -1", 1)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.txt", "80 0.5 0.5 0.1 0.1", "1-based"),
        ("a.txt", "1 50 50 10 10", "line 1"),
        ("a.txt", "1 nan 0.5 0.1 0.1", "not finite"),
        ("other.txt", "1 0.5 0.5 0.1 0.1", "match no image"),
    ],
)
def test_invalid_box_labels_raise_input_error(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(isp2npu.InputError, match=message):
        read_annotations(tmp_path, ["a.jpg"], 80)
