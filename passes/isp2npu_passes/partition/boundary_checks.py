"""Checks of the partition boundaries against the profile's limits and `--strict`."""

import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.graph import edit, partition
from isp2npu.graph.layout import infer_channel_axes
from isp2npu_passes.partition.host_reasons import HostAssignments
from isp2npu_passes.partition.post_processing import list_data_consumers
from isp2npu_targets.constraints import limits
from isp2npu_targets.ir.layers import get_data_inputs


def find_boundary_violations(
    graph: gs.Graph, host: HostAssignments, shapes: limits.Shapes, target: Target
) -> list[str]:
    """Return a message for each side of a segment that exceeds `limits.boundary_channels`."""
    if target.limits.boundary_channels is None:
        return []
    channel_axes = infer_channel_axes(graph.nodes)

    def count_channels(name: str) -> int:
        shape = shapes.get(name, ())
        return shape[channel_axes[name]] if len(shape) in (2, 4) else 1

    violations = []
    for segment in partition.find_segments(graph.nodes, graph.nodes, host):
        inputs, outputs = _find_boundary_tensors(graph, segment)
        messages = limits.check_boundary_channels(
            sum(map(count_channels, inputs)), sum(map(count_channels, outputs)), target
        )
        violations += [
            f"From '{segment[0].name}' to '{segment[-1].name}': {message}" for message in messages
        ]
    return violations


def _find_boundary_tensors(graph: gs.Graph, segment: list[gs.Node]) -> tuple[set[str], set[str]]:
    """Return the names of the input tensors and of the output tensors of `segment`."""
    node_names = {node.name for node in segment}
    consumed = {t.name for n in segment for t in get_data_inputs(n) if isinstance(t, gs.Variable)}
    outputs = {
        node.outputs[0].name
        for node in segment
        if edit.is_output(graph, node.outputs[0])
        or any(consumer.name not in node_names for consumer in list_data_consumers(node))
    }
    return consumed - {node.outputs[0].name for node in segment}, outputs


def find_round_trips(graph: gs.Graph, host: HostAssignments) -> list[str]:
    """Return a message for each host node on a data path between two accelerator nodes."""
    dependencies = edit.build_dependency_graph(graph.nodes)
    dependencies.remove_nodes_from(
        [index for index, node in enumerate(graph.nodes) if node.op == "Shape"]
    )
    accelerator_indices = [index for index in dependencies if graph.nodes[index].name not in host]
    downstream = edit.find_reachable(dependencies, accelerator_indices)
    upstream = edit.find_reachable(dependencies.reverse(copy=False), accelerator_indices)
    return [
        f"{node.op} '{node.name}' needs a host round trip (--strict): {host[node.name]}"
        for node in (graph.nodes[index] for index in sorted(downstream & upstream))
        if node.name in host
    ]
