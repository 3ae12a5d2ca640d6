"""Ranges of sparse scores, such as those of a detector that is calibrated on few objects."""

import numpy as np
import pytest

from helpers.graph_builder import GraphBuilder, compile_model, compute_compiled_snr
from isp2npu.graph.session import Session


def generate_feeds_with_objects(count, object_count, seed):
    """Return grey textures, of which the last `object_count` contain one red 4 x 4 cell."""
    generator = np.random.default_rng(seed)
    images = generator.random((count, 1, 64, 64)) + generator.normal(0, 0.08, (count, 3, 64, 64))
    images[count - object_count :, :, 8:12, 20:24] = np.reshape([0.9, 0.1, 0.1], (3, 1, 1))
    return [{"x": image[None].clip(0, 1).astype(np.float32)} for image in images]


def build_detector(head):
    """Return a model whose channel 0 is about 0.97 on a red cell and under 0.01 elsewhere."""
    builder = GraphBuilder((1, 3, 64, 64))
    redness = 0.01 * builder.normal(8, 3, 4, 4) + np.reshape([1, -0.5, -0.5], (3, 1, 1)) / 16
    features = builder.Relu(builder.Conv(builder.x, redness, strides=[4, 4]))
    if head == "softmax":
        weights = np.reshape([0.75, -0.75], (2, 1, 1, 1)) * np.ones((8, 1, 1))
        return builder.model(builder.Softmax(builder.Conv(features, weights, [-3.0, 3.0]), axis=1))
    scores = builder.Sigmoid(builder.Conv(features, np.full((1, 8, 1, 1), 1.5), [-6.0]))
    if head == "host":
        scores = builder.Concat(
            scores, builder.conv(builder.x, 3, 4, 4, strides=[4, 4], pads=[0] * 4), axis=1
        )
    return builder.model(scores)


def compute_top_scores(model):
    session = Session(model)
    return [
        next(iter(session(feed).values()))[0, 0].max()
        for feed in generate_feeds_with_objects(4, 4, 1)
    ]


@pytest.mark.parametrize(
    ("head", "object_count"), [("table", 1), ("table", 0), ("host", 1), ("host", 0), ("softmax", 1)]
)
def test_confident_scores_are_preserved(head, object_count):
    model = build_detector(head)
    result = compile_model(
        model, calib=generate_feeds_with_objects(32, object_count, 0), effort="fast"
    )
    assert min(compute_top_scores(model)) > 0.9
    assert compute_top_scores(result.model) == pytest.approx(compute_top_scores(model), abs=0.02)
    assert any("inadequate" in warning for warning in result.warnings) == (object_count == 0)


def test_softmax_without_objects_warns():
    result = compile_model(build_detector("softmax"), calib=generate_feeds_with_objects(16, 0, 0))
    assert any("inadequate" in warning for warning in result.warnings)


def test_dense_sigmoid_keeps_fine_scale():
    builder = GraphBuilder()
    model = builder.model(builder.Sigmoid(builder.conv(builder.x, 3, 4, gains=0.3)))
    result = compile_model(model)
    assert compute_compiled_snr(model, result) > 25 and not result.warnings


@pytest.mark.parametrize("selector", ["Slice", "Gather"])
def test_logits_and_offsets_of_one_convolution_get_separate_scales(selector):
    builder = GraphBuilder()
    features = builder.conv(builder.x, 3, 5, gains=[1.0, 100, 100, 100, 100])
    features = builder.Resize(features, None, [1.0, 1, 2, 2], mode="nearest")
    logits = (
        builder.Slice(features, [0], [1], [1])
        if selector == "Slice"
        else builder.Gather(features, 0, axis=1)
    )
    model = builder.model(builder.Sigmoid(logits), builder.Slice(features, [1], [5], [1]))
    assert compute_compiled_snr(model, compile_model(model)) > 30


@pytest.mark.parametrize("is_learned", [False, True])
def test_only_box_conversion_matrix_runs_on_host(is_learned):
    builder = GraphBuilder()
    rows = builder.Transpose(
        builder.Reshape(builder.conv(builder.x, 3, 4), [1, 4, 256]), perm=[0, 2, 1]
    )
    boxes = builder.Add(rows, 100 * builder.normal(1, 256, 4))
    matrix = builder.normal(4, 4) if is_learned else np.kron([[1, 1], [-0.5, 0.5]], np.eye(2))
    result = compile_model(builder.model(builder.MatMul(boxes, matrix)))
    host_ops = {node.op_type for node in result.model.graph.node if node.name in result.host}
    assert ("Gemm" in host_ops) != is_learned
