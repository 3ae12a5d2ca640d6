"""The costs that `inspect` and `compile` report."""

import isp2npu
from helpers.graph_builder import GraphBuilder, compile_model


def test_compile_and_inspect_report_same_cost():
    builder = GraphBuilder((1, 3, 8, 8))
    model = builder.model(builder.conv(builder.Relu(builder.conv(builder.x, 3, 16)), 16, 2, 1))
    result, weight_count = compile_model(model), 16 * 27 + 2 * 16
    assert (result.before.multiplications, result.after.multiplications) == (64 * weight_count,) * 2
    assert (result.before.weight_bytes, result.after.weight_bytes) == (
        4 * (weight_count + 18),
        weight_count + 4 * 18,
    )
    assert (result.before.peak_activation_bytes, result.after.peak_activation_bytes) == (
        4 * 64 * 19,
        64 * 19,
    )
    assert (
        isp2npu.inspect(model, "int8-npu").after
        == result.after
        == isp2npu.inspect(result.model).after
    )
