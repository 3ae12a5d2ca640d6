"""Legalization rewrites unsupported operators exactly."""

import numpy as np
import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
    compute_compiled_snr,
    count_operators,
    make_profile,
    run_passes_through,
)
from isp2npu.graph.shapes import infer_concrete_shapes
from isp2npu_targets.constraints import limits

U55_LIMITS = isp2npu.Target.load("ethos-u55").limits.model_dump()
RESTRICTED_TARGET = make_profile(limits=U55_LIMITS | {"pool_height": 5, "pool_area": 25})

REWRITE_CASES = {
    "patch stem": lambda builder: builder.conv(builder.x, 3, 4, 4, strides=[4, 4], pads=[0] * 4),
    "overlapping stride": lambda builder: builder.conv(builder.x, 3, 4, 7, strides=[4, 4]),
    "unequal strides": lambda builder: builder.conv(builder.x, 3, 3, 3, strides=[5, 2], group=3),
    "strided max pool": lambda builder: builder.MaxPool(
        builder.x, kernel_shape=[3, 3], strides=[5, 4], ceil_mode=1
    ),
    "strided average": lambda builder: builder.AveragePool(
        builder.x, kernel_shape=[4, 4], strides=[4, 4]
    ),
    "large max pool": lambda builder: builder.MaxPool(
        builder.x, kernel_shape=[13, 13], pads=[6] * 4
    ),
    "large average": lambda builder: builder.AveragePool(
        builder.x, kernel_shape=[9, 9], pads=[4] * 4, count_include_pad=1
    ),
    "global average": lambda builder: builder.AveragePool(builder.x, kernel_shape=[24, 24]),
    "nearest downscale": lambda builder: builder.Resize(builder.x, None, [1, 1, 0.5, 0.25]),
    "linear downscale": lambda builder: builder.Resize(
        builder.x, None, [1, 1, 0.5, 0.25], mode="linear"
    ),
    "nearest by three": lambda builder: builder.Resize(builder.x, None, [1, 1, 3.0, 3.0]),
    "linear by two": lambda builder: builder.Resize(
        builder.x, None, [1, 1, 2.0, 2.0], mode="linear"
    ),
    "linear by three": lambda builder: builder.Resize(
        builder.x, None, [1, 1, 3.0, 3.0], mode="linear"
    ),
    "transposed by three": lambda builder: builder.ConvTranspose(
        builder.x, builder.normal(3, 2, 5, 4), strides=[3, 2], pads=[1, 0, 2, 1]
    ),
}


@pytest.mark.parametrize("name", REWRITE_CASES)
def test_operator_that_exceeds_a_limit_is_rewritten_exactly(name):
    builder = GraphBuilder((1, 3, 24, 24))
    model = builder.model(REWRITE_CASES[name](builder))
    graph, context = run_passes_through(model, "place", RESTRICTED_TARGET)
    assert not context.host
    original = run_passes_through(model, "place")[0]
    assert count_operators(graph) != count_operators(original)


def test_space_to_depth_rewrite_adds_no_macs():
    builder = GraphBuilder((1, 3, 24, 24))
    result = compile_model(builder.model(REWRITE_CASES["patch stem"](builder)), RESTRICTED_TARGET)
    assert result.after.multiplications == result.before.multiplications == 6 * 6 * 4 * 3 * 16


def test_resize_without_exact_rewrite_runs_on_host_and_names_the_limit():
    builder = GraphBuilder()
    _, context = run_passes_through(
        builder.model(builder.Resize(builder.x, None, [1, 1, 1.5, 1.5], mode="linear")),
        "place",
        RESTRICTED_TARGET,
    )
    assert "2 or 4 or 8" in context.host["Resize0"]


RESIZES_OUTSIDE_RANGE = {
    "the downscale factor is less than 16, not 16": ((32, 32), (2, 2), "half_pixel"),
    "the downscale factor is less than 16, not 23.33": ((70, 10), (3, 15), "asymmetric"),
    "the upscale factor is at most 256, not 300": ((2, 3), (600, 6), "half_pixel"),
    "the upscale factor is at most 256, not inf": ((1, 1), (9, 9), "align_corners"),
    "a denominator of at most 2048, not 2050": ((2, 1024), (2, 1025), "half_pixel"),
    "at most 16383 elements, not 16384": ((1, 16384), (2, 16384), "half_pixel"),
}


def build_linear_resize(input_size, output_size, coordinates):
    builder = GraphBuilder((1, 2, *input_size))
    attrs = {"mode": "linear", "coordinate_transformation_mode": coordinates}
    return builder.model(
        builder.conv(builder.Resize(builder.x, None, None, [1, 2, *output_size], **attrs), 2, 2)
    )


@pytest.mark.parametrize("limit", RESIZES_OUTSIDE_RANGE)
def test_resize_outside_the_range_is_rewritten_exactly(limit):
    model = build_linear_resize(*RESIZES_OUTSIDE_RANGE[limit])
    target = isp2npu.Target.load("ethos-u85")
    graph, context = run_passes_through(model, "canonicalize", target)
    shapes = infer_concrete_shapes(graph, context.input_shapes)
    (message,) = limits.find_exceeded_limits(graph.nodes[0], shapes, target).values()
    assert limit in message
    graph, context = run_passes_through(model, "place", target)
    assert not context.host and "Resize" not in count_operators(graph)


@pytest.mark.parametrize("sizes", [((30, 30), (2, 2)), ((1, 1), (256, 2)), ((2, 9), (2, 2048))])
def test_resize_at_the_range_boundary_is_unchanged(sizes):
    graph, context = run_passes_through(
        build_linear_resize(*sizes, "asymmetric"), "place", "ethos-u85"
    )
    assert not context.host and count_operators(graph)["Resize"] == 1


def test_rewritten_resize_is_accurate_after_quantization():
    model = build_linear_resize((70, 50), (3, 3), "half_pixel")
    assert (
        compute_compiled_snr(
            model, compile_model(model, make_profile(limits={"resize_downscale": 16}))
        )
        > 30
    )


def test_dynamic_resize_outside_the_range_runs_on_host_and_names_the_limit():
    builder = GraphBuilder((1, 2, "h", "w"))
    model = builder.model(builder.Resize(builder.x, None, [1, 1, 0.25, 0.25], mode="linear"))
    _, context = run_passes_through(model, "place", make_profile(limits={"resize_downscale": 4}))
    assert "the downscale factor is less than 4, not 4" in context.host["Resize0"]


def test_limits_apply_to_a_resize_with_empty_scales_and_computed_sizes():
    builder = GraphBuilder((1, 2, "h", "w"))
    sizes = builder.Concat([1, 2], builder.Mul(builder.Shape(builder.x, start=2), [2, 2]), axis=0)
    model = builder.model(
        builder.conv(builder.Resize(builder.x, None, np.zeros(0), sizes, mode="linear"), 2, 2)
    )
    _, context = run_passes_through(model, "place", "ethos-u85")
    assert "Resize3" not in context.host


def test_sliced_convolution_is_split_into_one_per_head():
    builder = GraphBuilder()
    model = builder.model(
        *builder.Split(
            builder.conv(builder.x, 3, 6, gains=np.repeat([100, 0.1], 3)), [3, 3], axis=1, outputs=2
        )
    )
    assert count_operators(run_passes_through(model, "legalize")[0]) == {"Conv": 2}


def test_unsupported_flatten_is_rewritten_as_reshape():
    model = build_classifier()
    target = make_profile(operators=["Conv", "Relu", "Table", "GlobalMaxPool", "Reshape", "Gemm"])
    result = compile_model(model, target)
    assert not result.host and compute_compiled_snr(model, result) > 25
