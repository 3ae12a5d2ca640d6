"""Argument validation in `verify`."""

import pytest

import isp2npu
from helpers.graph_builder import GraphBuilder, build_classifier, compile_model, generate_feeds


def test_verify_rejects_model_compiled_from_other_source():
    builder = GraphBuilder()
    other_model = builder.model(builder.conv(builder.x, 3, 2))
    with pytest.raises(isp2npu.InputError, match="was not compiled from"):
        isp2npu.verify(
            other_model, compile_model(build_classifier()).model, generate_feeds(other_model)
        )
