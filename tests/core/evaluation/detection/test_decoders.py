"""Recognition and decoding of detection heads."""

import numpy as np
import pytest

from isp2npu.evaluation.detection import decoders
from isp2npu.evaluation.detection.boxes import select_detections
from isp2npu.evaluation.tasks.detection import find_decoder

SIZE, BOX = (64, 96), [32, 16, 64, 48]
CELL_COUNT = 96 + 24 + 6
CELL_INDEX = 96 + 1 * 6 + 2
"""Row 1 and column 2 at stride 16, whose centre is at x = 40 and y = 24."""


def build_head_outputs(head_name):
    """Return the outputs of a head that detects BOX as class 1."""
    if head_name == "nanodet":
        scores, distance_logits = np.zeros((CELL_COUNT, 3)), np.full((CELL_COUNT, 4, 8), -30.0)
        (
            scores[CELL_INDEX, 1],
            distance_logits[CELL_INDEX, :2, :2],
            distance_logits[CELL_INDEX, 2:, 1:3],
        ) = 0.9, 0, 0
        parts = (
            np.split(values.reshape(CELL_COUNT, -1), [96, 120])
            for values in (distance_logits, scores)
        )
        levels = (level for part in parts for level in part)
        return {str(index): level[None] for index, level in enumerate(levels)}
    if head_name == "fastestdet":
        maps = np.zeros((8, 4, 6))
        maps[6], maps[:5, 2, 3] = 1, [0.9, 0, 0, -np.log(2), 0]
        return {"y": maps[None]}
    if head_name == "ssd":
        boxes = np.array([BOX, [0, 0, 1, 1]]) / [96, 64, 96, 64]
        return {"s": np.array([[[0.1, 0, 0.9], [1, 0, 0]]]), "b": boxes[None]}
    rows = np.zeros((CELL_COUNT * (3 if head_name == "yolov5" else 1), 8))
    rows[CELL_INDEX] = [
        *([1, 1, np.log(2), np.log(2)] if head_name == "yolox" else [48, 32, 32, 32]),
        1,
        0,
        0.9,
        0,
    ]
    return {"y": np.delete(rows, 4, 1).T[None] if head_name == "yolov8" else rows[None]}


@pytest.mark.parametrize("head_name", ["yolox", "yolov5", "yolov8", "nanodet", "fastestdet", "ssd"])
def test_each_head_is_recognized_and_decoded(head_name):
    assert find_decoder(None, build_head_outputs(head_name), SIZE) is getattr(decoders, head_name)
    (detection,) = select_detections(
        *getattr(decoders, head_name)(build_head_outputs(head_name), SIZE)
    )
    assert np.allclose(detection[:5], [1, *BOX], atol=1e-3)


@pytest.mark.parametrize("task", ["classifier", "segmentation", "pose", "nanodet"])
def test_no_decoder_fits_another_task(task):
    random = np.random.default_rng(0)
    if task in ("classifier", "segmentation"):
        values = random.random((1, 1000, 1, 1) if task == "classifier" else (1, 150, 8, 8))
        values /= values.sum(1, keepdims=True)
    elif task == "pose":
        values = random.random((1, 56, 84)) * np.c_[[64] * 4 + [1] + [64, 64, 1] * 17]
    else:
        values = np.dstack([random.random((1, 84, 80)), random.normal(size=(1, 84, 32))])
    assert find_decoder(None, {"y": values}, (64, 64)) is None
