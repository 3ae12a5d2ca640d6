"""Element types of a model's inputs and outputs."""

import numpy as np
import pytest
from onnx import TensorProto

from helpers.graph_builder import (
    GraphBuilder,
    compile_model,
    compute_compiled_snr,
)


@pytest.mark.parametrize("dtype", [np.float16, np.uint8, np.int16])
def test_input_and_output_types_are_preserved(dtype):
    net = GraphBuilder(dtype=dtype)
    source = net.x if dtype == np.float16 else net.Div(net.Cast(net.x, to=TensorProto.FLOAT), 255.0)
    model = net.model(net.conv(net.Relu(net.conv(source, 3, 4)), 4, 2))
    result = compile_model(model)
    assert list(result.model.graph.input) == list(model.graph.input)
    assert list(result.model.graph.output) == list(model.graph.output)
    assert compute_compiled_snr(model, result) > 30
