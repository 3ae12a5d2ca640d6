"""In-place edits of ONNX protos, for the steps that run before or after graphsurgeon."""

from collections.abc import Mapping, Sequence

import onnx

from isp2npu.graph.source import iterate_graphs


def set_nodes(graph: onnx.GraphProto, nodes: Sequence[onnx.NodeProto]) -> None:
    """Replace the nodes of `graph` by `nodes`."""
    del graph.node[:]
    graph.node.extend(nodes)


def rename_tensors(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """Rename tensors in the nodes of `graph` and of its subgraphs.

    The inputs and outputs that `graph` itself declares are unchanged.
    """
    for subgraph in iterate_graphs(graph):
        for node in subgraph.node:
            node.input[:] = [new_names.get(name, name) for name in node.input]
            node.output[:] = [new_names.get(name, name) for name in node.output]
        if subgraph is not graph:
            for value in subgraph.output:
                value.name = new_names.get(value.name, value.name)
