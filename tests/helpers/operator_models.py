"""Models that embed one operator under test between two convolutions."""

import onnx
from onnx import TensorProto

from helpers.graph_builder import GraphBuilder

CONTRIB = {"domain": "com.microsoft"}


def build_operator_model(add_operator, opset=21, shape=(1, 3, 8, 8)):
    """Return a model that applies `add_operator` to 4 channels, between two convolutions."""
    net = GraphBuilder(shape, opset)
    value = add_operator(net, net.conv(net.x, 3, 4, kernel=1))
    return declare_output(net.model(net.conv(value, 4, 4, kernel=1)), 4)


def declare_output(model, rank):
    output = model.graph.output[0]
    output.CopyFrom(
        onnx.helper.make_tensor_value_info(output.name, TensorProto.FLOAT, [None] * rank)
    )
    return model
