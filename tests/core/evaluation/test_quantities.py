"""Splitting outputs into quantities."""

import isp2npu
from helpers.evaluation_models import (
    build_detector,
    compile_fast,
    generate_images,
    list_violated_bounds,
)
from helpers.graph_builder import GraphBuilder, generate_feeds
from isp2npu.evaluation.quantities import QuantityType, find_quantities
from isp2npu.graph.session import Session


def test_scores_and_boxes_are_evaluated_separately_without_a_decoder():
    model, images = build_detector(strides=(8,)), generate_images(12)
    saturated = compile_fast(build_detector(-2.0, strides=(8,)), images).model
    result = isp2npu.verify(model, saturated, images)
    scores = f"Output '{model.graph.output[0].name}'[:, 4:]"
    assert result.outputs[0].snr > 40 and "--decoder" in result.warnings[0]
    assert list_violated_bounds(result) == {("--min-iou", scores), ("--min-snr", scores)}


def test_outputs_are_split_along_channels_and_not_pyramid_levels():
    builder = GraphBuilder((1, 3, 4, 4))
    levels = []
    for stride in (2, 4):
        boxes, scores = (
            builder.conv(builder.x, 3, count, strides=[stride] * 2) for count in (4, 9)
        )
        levels.append(
            builder.Reshape(builder.Concat(boxes, builder.Sigmoid(scores), axis=1), [1, 13, -1])
        )
    model = builder.model(builder.Transpose(builder.Concat(*levels, axis=2), perm=[0, 2, 1]))
    (feed,) = generate_feeds(model, 1)
    quantities = find_quantities(model, feed, Session(model)(feed))
    assert [(quantity.value_type, quantity.axis, quantity.span) for quantity in quantities] == [
        (QuantityType.TENSOR, 2, (0, 4)),
        (QuantityType.PROBABILITY, 2, (4, None)),
    ]
