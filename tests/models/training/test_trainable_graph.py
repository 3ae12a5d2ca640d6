"""Graphs as torch modules."""

import numpy as np
import torch

from helpers.graph_builder import GraphBuilder
from isp2npu.graph.load import load_graph
from isp2npu_models.training.trainable_graph import TrainableGraph, list_weighted_nodes


class DeviceTensor(torch.Tensor):
    """A mock of a tensor on a device without float64, such as mps."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        with torch._C.DisableTorchFunctionSubclass():
            assert not (isinstance(result, cls) and result.dtype == torch.float64), function
        return result


def test_preconditioning_needs_no_float64_on_device():
    net = GraphBuilder((1, 3, 8, 8))
    feed = {"x": np.float32(net.normal(1, 3, 8, 8))}
    graph = load_graph(net.model(net.conv(net.Relu(net.conv(net.x, 3, 4)), 4, 4)), feed)
    trainable = TrainableGraph(graph, list_weighted_nodes(graph))
    trainable.precondition([{"x": torch.from_numpy(feed["x"]).as_subclass(DeviceTensor)}])
    assert [whitener.dtype for whitener in trainable._whiteners.values()] == [torch.float32] * 2
