"""A model with a dynamic size is accurate at uncalibrated sizes, or rejects them."""

import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
    generate_feeds,
    run_passes_through,
)
from isp2npu.graph.session import Session

DYNAMIC_SHAPE = ("batch", 3, "height", "width")


def build_sum_model(add_head):
    builder = GraphBuilder(DYNAMIC_SHAPE)
    features = builder.Relu(builder.conv(builder.x, 3, 8))
    return builder.model(add_head(builder, builder.ReduceSum(features, [2, 3], keepdims=0)))


def add_linear_head(builder, x):
    return builder.Gemm(x, builder.normal(8, 6))


def get_input_sizes(model):
    dims = model.graph.input[0].type.tensor_type.shape.dim
    return tuple(dim.dim_param or dim.dim_value for dim in dims)


def test_final_sum_is_accurate_at_a_larger_size():
    model = build_sum_model(lambda builder, x: x)
    result = compile_model(model, effort="fast", threads=1)
    assert get_input_sizes(result.model) == DYNAMIC_SHAPE
    assert compute_compiled_snr(model, result, generate_feeds(model, 4, side=32)) > 30


def test_sum_before_a_learned_layer_fixes_the_input_size():
    model = build_sum_model(add_linear_head)
    result = compile_model(model, effort="fast", threads=1)
    assert get_input_sizes(result.model) == ("batch", 3, 12, 12) and not result.host
    assert any("fixed at [12, 12]" in warning for warning in result.warnings)
    assert isp2npu.verify(model, result.model, generate_feeds(model, 4, seed=2), threads=1).passed
    for run_model in (Session(result.model), isp2npu.CompiledModel(result.model)):
        with pytest.raises(isp2npu.InputError):
            run_model(generate_feeds(model, 1, side=32)[0])


def test_calibration_at_several_sizes_keeps_the_size_dynamic():
    model = build_sum_model(add_linear_head)
    calibration = [*generate_feeds(model, 12, side=8), *generate_feeds(model, 12, side=12)]
    result = compile_model(model, calib=calibration, effort="fast", threads=1)
    assert compute_compiled_snr(model, result, generate_feeds(model, 4, side=32)) > 30


@pytest.mark.parametrize("is_normalized", [False, True])
def test_gram_matrix_fixes_the_input_size_unless_it_is_normalized(is_normalized):
    builder = GraphBuilder(DYNAMIC_SHAPE)
    rows = builder.Reshape(builder.conv(builder.x, 3, 8), [0, 8, -1])
    if is_normalized:
        rows = builder.LpNormalization(rows, axis=2)
    gram_matrix = builder.MatMul(rows, builder.Transpose(rows, perm=[0, 2, 1]))
    graph, _ = run_passes_through(builder.model(gram_matrix), "place")
    assert graph.inputs[0].shape[2:] == (["height", "width"] if is_normalized else [12, 12])
