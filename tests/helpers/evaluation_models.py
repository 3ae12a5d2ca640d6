"""Synthetic detectors, mask models and images for the tests of evaluation.

A degraded model is compiled from other weights, and verified against the original float model.
"""

import numpy as np

import isp2npu
from helpers.graph_builder import GraphBuilder

SIZE = 64


def compile_fast(model, samples, **settings):
    return isp2npu.compile(model, calib=samples, effort="fast", threads=1, **settings)


def list_violated_bounds(result):
    return {(check.flag, check.subject) for check in result.bounds if not check.passed}


def generate_images(count, object_count=None, seed=0):
    """Return noise images. The first `object_count` have four bright 8 x 8 squares."""
    random = np.random.default_rng(seed)
    images = random.uniform(-0.3, 0.3, (count, 3, SIZE, SIZE)).astype(np.float32)
    images[:, :, 0, 0] = 1
    for image in images[:object_count]:
        for cell in random.choice(64, 4, replace=False):
            y, x = 8 * (cell // 8), 8 * (cell % 8)
            image[:, y : y + 8, x : x + 8] = random.uniform(0.85, 1)
    return images


def add_logits(builder, stride=8, bias=-7.0):
    """Add a Conv whose output is over 1.5 on a square, and about `bias` elsewhere."""
    weights = np.full((1, 3, stride, stride), 10 / (3 * stride**2))
    return builder.Conv(builder.x, weights, [bias], strides=[stride, stride])


def build_detector(max_logit=9.0, strides=(8, 16, 32)):
    """Return a YOLOv8 head of one class. With other `strides`, no decoder fits it."""
    builder = GraphBuilder((1, 3, SIZE, SIZE))
    levels = [builder.Reshape(add_logits(builder, stride), [1, 1, -1]) for stride in strides]
    logits = builder.Clip(builder.Concat(*levels, axis=2), -20.0, max_logit)
    anchors = []
    for stride in strides:
        rows, columns = (np.indices((SIZE // stride,) * 2).reshape(2, -1) + 0.5) * stride
        anchors.append([columns, rows, *np.full((2, len(rows)), stride)])
    boxes = np.concatenate(anchors, 1)[None]
    return builder.model(builder.Concat(boxes, builder.Sigmoid(logits), axis=1))


def build_mask_model(bias=-7.0):
    builder = GraphBuilder((1, 3, SIZE, SIZE))
    return builder.model(builder.Sigmoid(add_logits(builder, bias=bias)))
