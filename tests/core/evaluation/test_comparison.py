"""Comparison of outputs whose order or size varies, or that are not finite."""

import numpy as np
import onnx
import pytest

import isp2npu
from helpers.evaluation_models import SIZE, add_logits, compile_fast, generate_images
from helpers.graph_builder import GraphBuilder, generate_feeds


@pytest.mark.parametrize("has_decoder", [True, False])
def test_top_k_rows_are_compared_in_any_order(has_decoder):
    builder = GraphBuilder((1, 3, SIZE, SIZE))
    probabilities = builder.Sigmoid(builder.Reshape(add_logits(builder), [1, -1]))
    scores, indices = builder.TopK(probabilities, [40], outputs=2)
    corners = np.indices((8, 8)).reshape(2, -1).T * 8.0
    boxes = builder.Gather(np.hstack([corners, corners + 8]), indices)
    rows = builder.Concat(boxes, builder.Unsqueeze(scores, [2]), np.zeros((1, 40, 1)), axis=2)
    model, images = (
        builder.model(*([rows] if has_decoder else [boxes, scores])),
        generate_images(24),
    )
    result = compile_fast(model, images)
    verification = isp2npu.verify(model, result.model, images)
    assert result.passed and verification.passed
    assert [score.compiled_count for score in verification.thresholds] == [96] * 3 * has_decoder


@pytest.mark.parametrize("cause", ["no finite value", "size differs"])
def test_unmeasured_output_fails(cause):
    builder = GraphBuilder((1, 3, 48, 48))
    values = builder.conv(builder.x, 3, 8)
    if cause == "no finite value":
        model = builder.model(builder.Log(builder.Neg(builder.Exp(values))))
        compiled_source = model
    else:
        flat = builder.Reshape(values, [-1])
        model = builder.model(builder.Compress(flat, builder.Greater(flat, 0.0)))
        compiled_source = onnx.ModelProto.FromString(model.SerializeToString())
        compiled_source.graph.node[2].op_type = "Less"
    samples = generate_feeds(model, 6)
    result = isp2npu.verify(
        model, compile_fast(compiled_source, samples).model, samples, min_snr=60
    )
    assert not result.outputs and cause in result.failures[0]
