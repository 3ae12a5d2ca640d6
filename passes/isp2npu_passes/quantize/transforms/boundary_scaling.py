"""Equalization scales at the partition boundaries in the middle of a graph.

The host already processes such a tensor, so one more Mul costs little. It restores the original
values of a tensor that it receives, and divides a tensor that it returns by the equalization
scales. The accelerator's layers on both sides can then be equalized.
"""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.transforms.equalization import Equalization

_HOST_REASON = "it applies per-channel equalization scales at a partition boundary"


def insert_boundary_scaling(
    graph: gs.Graph, float_graph: FloatGraph, equalization: Equalization, host: dict[str, str]
) -> None:
    """Insert a host Mul at each boundary tensor whose equalization scales are not all 1.

    Args:
        graph: The partitioned graph, which gets the nodes.
        float_graph: Its layers. The nodes are also added to its `steps`.
        equalization: The scales that were applied to `float_graph`.
        host: The reason for each host node, by name. The new nodes are added to it.
    """
    tensors = {tensor.name: tensor for node in graph.nodes for tensor in node.outputs}
    names = edit.UniqueNames([*tensors, *(node.name for node in graph.nodes)])
    nodes_by_input: dict[str, gs.Node] = {}
    for name, channel_classes in equalization.classes.by_boundary.items():
        tensor, scales = tensors[name], equalization.scales[channel_classes]
        if (scales == 1).all():
            continue
        trailing_axis_count = len(tensor.shape) - 1 - float_graph.channel_axes[name]
        scales = scales.reshape(-1, *[1] * trailing_axis_count)
        unscaled = gs.Variable(names.make_unique_name(f"{name}/plain"), tensor.dtype, tensor.shape)
        node = _insert_scaling_node(graph, tensor, unscaled, scales, host)
        node.name = names.make_unique_name(f"{name}/factors")
        host[node.name] = _HOST_REASON
        nodes_by_input[node.inputs[0].name] = node

    steps: list[FloatLayer | gs.Node] = []
    for step in float_graph.steps:
        outputs = [step.output] if isinstance(step, FloatLayer) else [t.name for t in step.outputs]
        steps += [step, *(nodes_by_input[name] for name in outputs if name in nodes_by_input)]
    float_graph.steps = steps


def _insert_scaling_node(
    graph: gs.Graph, tensor: gs.Variable, unscaled: gs.Variable, scales: Array, host: dict[str, str]
) -> gs.Node:
    """Connect the host's side of `tensor` to `unscaled`, and return the Mul between the two."""
    host_consumers = [node for node in tensor.outputs if node.name in host and node.op != "Shape"]
    edit.move_readers(tensor, unscaled, host_consumers)
    producer = tensor.inputs[0]
    if producer.name in host:
        producer.outputs = [unscaled if output is tensor else output for output in producer.outputs]
        edit.add(graph, "Mul", [unscaled, np.float32(1 / scales)], tensor)
    else:
        edit.add(graph, "Mul", [tensor, np.float32(scales)], unscaled)
    return graph.nodes[-1]
