"""The messages for files that Vela rejects."""

import pytest

import isp2npu
from helpers.graph_builder import (
    GraphBuilder,
    build_classifier,
    compile_model,
)
from helpers.tosa_reference import load_target_without_vela

pytest.importorskip("tosa_tools")


def test_vela_rejection_fails_the_check_and_names_the_layer():
    pytest.importorskip("ethosu.vela")
    builder = GraphBuilder((1, 4, 6, 5))
    model = builder.model(
        builder.conv(builder.Softmax(builder.conv(builder.x, 4, 4), axis=1), 4, 2)
    )
    u55 = isp2npu.Target.load("ethos-u55")
    target = u55.model_copy(update={"operators": (*u55.operators, "Softmax")})
    result = compile_model(model, target)
    (failure,) = result.check.failures
    assert not result.passed and not result.vendor
    assert "ethos-u55-128" in failure and "could not run on NPU" in failure
    assert "Softmax 'Softmax1', with output shape [1, 4, 6, 5]" in failure
    assert compile_model(
        model, target, recipe=isp2npu.Recipe(nodes={"Softmax1": {"host": True}})
    ).passed


def test_unknown_vela_configuration_is_not_attributed_to_a_layer():
    pytest.importorskip("ethosu.vela")
    target = load_target_without_vela("ethos-u55", emit={"tosa": {"vela": "ethos-u55-7"}})
    (failure,) = compile_model(build_classifier(), target).check.failures
    assert "invalid choice" in failure and "emit.tosa.vela" in failure
