"""Queries on a partitioned graph: its host nodes and its accelerator segments."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import onnx_graphsurgeon as gs

from isp2npu.graph import edit

ISP = "isp"
"""The value that, instead of a host reason, assigns a node to the image signal processor."""


def filter_host_nodes(reasons: Mapping[str, str]) -> dict[str, str]:
    """Return `reasons`, which maps node names to host reasons, without the ISP's nodes."""
    return {name: reason for name, reason in reasons.items() if reason != ISP}


def find_segments(
    compute_nodes: Sequence[gs.Node], nodes: Sequence[gs.Node], host: Collection[str]
) -> list[list[gs.Node]]:
    """Split the accelerator's nodes into segments that each run without a host round trip.

    Each node joins the earliest segment that its inputs allow. A dependency through a Shape node
    causes no round trip, because shapes are known before the values are.

    Args:
        compute_nodes: The nodes to assign to segments. Those in `host` are skipped.
        nodes: All nodes of the graph, in topological order.
        host: The names of the nodes that do not run on the accelerator.

    Returns:
        The segments, in execution order.
    """
    accelerator_nodes = {node.name for node in compute_nodes if node.name not in host}
    # For each tensor that depends on an accelerator node: the first segment that can consume it.
    first_segments: dict[str, int] = {}
    host_results: set[str] = set()
    segments = defaultdict(list)
    for node in nodes:
        dependencies = [
            tensor.name
            for tensor in edit.get_variable_inputs(node)
            if tensor.name in first_segments and node.op != "Shape"
        ]
        is_on_host = node.name in host
        # A transfer from the accelerator to the host ends a segment.
        segment_index = max(
            (
                first_segments[name] + (is_on_host and name not in host_results)
                for name in dependencies
            ),
            default=0,
        )
        if node.name in accelerator_nodes:
            segments[segment_index].append(node)
        elif not dependencies:
            continue
        elif is_on_host or dependencies[0] in host_results:
            host_results.update(tensor.name for tensor in node.outputs)
        first_segments |= {tensor.name: segment_index for tensor in node.outputs}
    return [segments[index] for index in sorted(segments)]
