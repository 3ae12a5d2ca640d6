"""Models whose opset is newer than the installed onnx."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import isp2npu
from helpers.graph_builder import compile_model, compute_compiled_snr
from helpers.operator_models import build_operator_model
from isp2npu.graph import opset_conversion
from isp2npu.graph.upgrade import get_opset

KNOWN_OPSET = 26
"""The latest opset of onnx 1.21."""
UNKNOWN_OPSET = 28
"""It revises Celu and adds SwiGLU, but does not change Conv, If, Relu or RMSNormalization."""


@pytest.fixture
def old_libraries(monkeypatch):
    """Simulate onnx 1.21, and an onnxruntime without quantization kernels for newer opsets."""
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: KNOWN_OPSET)
    monkeypatch.setattr(
        opset_conversion, "_has_quantization_kernels", lambda opset: opset <= KNOWN_OPSET
    )


def build_model_at_opset(add_operator, opset=UNKNOWN_OPSET):
    model = build_operator_model(add_operator, KNOWN_OPSET)
    model.opset_import[0].version = opset
    return model


def add_celu(net, x):
    return net.Celu(x)


def add_conditional_celu(net, x):
    output = helper.make_tensor_value_info("branch_output", TensorProto.FLOAT, [1, 4, 8, 8])
    branch = helper.make_graph([helper.make_node("Celu", [x], [output.name])], "b", [], [output])
    return net.If(np.array(True), then_branch=branch, else_branch=branch)


def test_model_with_unrevised_operators_compiles():
    model = build_model_at_opset(lambda net, x: net.RMSNormalization(x, np.ones(8)))
    result = compile_model(model, effort="fast", threads=1)
    assert compute_compiled_snr(model, result) > 27
    assert get_opset(model) == UNKNOWN_OPSET


@pytest.mark.usefixtures("old_libraries")
@pytest.mark.parametrize(
    ("add_operator", "opset", "expected_opset"),
    [
        pytest.param(lambda net, x: net.Relu(x), UNKNOWN_OPSET, KNOWN_OPSET, id="unrevised"),
        pytest.param(add_celu, 27, KNOWN_OPSET, id="revised_in_later_opset"),
        pytest.param(add_celu, UNKNOWN_OPSET, UNKNOWN_OPSET, id="revised"),
        pytest.param(add_conditional_celu, UNKNOWN_OPSET, UNKNOWN_OPSET, id="revised_in_subgraph"),
        pytest.param(lambda net, x: net.SwiGLU(x, x), UNKNOWN_OPSET, UNKNOWN_OPSET, id="added"),
        pytest.param(lambda net, x: net.Undefined(x), UNKNOWN_OPSET, UNKNOWN_OPSET, id="undefined"),
        pytest.param(lambda net, x: net.Relu(x), 1000, 1000, id="unknown_to_onnxruntime"),
        pytest.param(lambda net, x: net.Relu(x), 23, 23, id="known_to_onnx"),
    ],
)
def test_opset_is_relabelled_only_if_schemas_are_equal(add_operator, opset, expected_opset):
    model = build_model_at_opset(add_operator, opset)
    opset_conversion.relabel_unknown_opset(model, opset)
    assert get_opset(model) == expected_opset


@pytest.mark.usefixtures("old_libraries")
def test_model_with_revised_operator_is_rejected(monkeypatch):
    def reject_conversion(_model, _opset):
        raise RuntimeError("unknown opset")

    monkeypatch.setattr(onnx.version_converter, "convert_version", reject_conversion)
    with pytest.raises(isp2npu.InputError, match=r"opset 28.*Export the model at opset 21"):
        compile_model(build_model_at_opset(add_celu), effort="fast", threads=1)
