"""The line-buffer memory that a graph needs on a core that streams frames row by row."""

from dataclasses import dataclass
from math import prod

import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu_targets.constraints import limits

STATE_BYTES = 2
"""The size of one element of an IIR section's state."""

_WINDOW_OPS = op_traits.POOL_OPS | {"Conv", "ConvTranspose"}


@dataclass(frozen=True)
class LineBuffers:
    """The line buffers of a graph.

    Attributes:
        filter_bytes: The size of each filter's buffer, by node name.
        delay_bytes: The total size of the delay lines that align paths of different latency.
    """

    filter_bytes: dict[str, int]
    delay_bytes: int


def compute_line_buffers(graph: gs.Graph, shapes: limits.Shapes) -> LineBuffers:
    """Return the line buffers of `graph` at `shapes`, with one byte for each activation."""
    filter_bytes, delay_bytes = {}, 0.0
    # The latency of each tensor's rows relative to the input's, as a fraction of a frame.
    latencies: dict[str, float] = {}
    for node in graph.nodes:
        inputs = edit.get_variable_inputs(node)
        feature_maps = [tensor.name for tensor in inputs if len(shapes.get(tensor.name, ())) == 4]
        latency = max((latencies.get(name, 0.0) for name in feature_maps), default=0.0)
        delay_bytes += sum(
            (latency - latencies.get(name, 0.0)) * prod(shapes[name][1:]) for name in feature_maps
        )
        if feature_maps and node.inputs[0].name == feature_maps[0]:
            _, channels, height, width = shapes[feature_maps[0]]
            if node.op == op_traits.RECURRENCE:
                filter_bytes[node.name] = STATE_BYTES * channels * width
            elif edit.get_op_type(node) in _WINDOW_OPS and len(inputs) == 1:
                vertical = limits.compute_window(node, shapes)[0]
                filter_bytes[node.name] = (vertical.span - 1) // vertical.spacing * channels * width
                latency += (vertical.span - 1 - vertical.pad_before) / vertical.spacing / height
            elif node.op == "Slice" and _is_row_slice(node):
                latency += node.inputs[1].values.item() % height / height
        latencies |= {tensor.name: latency for tensor in node.outputs}
    return LineBuffers(filter_bytes, round(delay_bytes))


def _is_row_slice(node: gs.Node) -> bool:
    starts, axes = edit.get_constant_input(node, 1), edit.get_constant_input(node, 3)
    return starts is not None and axes is not None and axes.tolist() == [2]
