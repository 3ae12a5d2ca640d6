"""Constant folding."""

import numpy as np
from onnx import numpy_helper

from helpers.graph_builder import (
    GraphBuilder,
    count_operators,
    run_passes_through,
)


def test_constant_nodes_and_shape_arithmetic_fold():
    net = GraphBuilder()
    y = net.Conv(
        net.x, net.Constant(value=numpy_helper.from_array(np.float32(net.normal(4, 3, 1, 1))))
    )
    batch = net.Unsqueeze(net.Gather(net.Shape(y), 0), [0])
    model = net.model(net.Reshape(y, net.Concat(batch, net.Constant(value_ints=[-1]), axis=0)))
    assert count_operators(run_passes_through(model, "canonicalize")[0]) == {
        "Conv": 1,
        "Reshape": 1,
    }
