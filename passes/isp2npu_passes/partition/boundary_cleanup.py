"""The last steps of partitioning: fewer round trips, and host nodes that any runtime can load."""

import networkx as nx
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu.graph.partition import ISP
from isp2npu_passes.partition.host_reasons import HostAssignments, HostReason
from isp2npu_passes.partition.post_processing import list_data_consumers
from isp2npu_targets.ir.layers import get_data_inputs


def assign_subgraphs_without_macs(graph: gs.Graph, host: HostAssignments) -> None:
    """Assign to the host each accelerator subgraph that has no MACs and adjoins host computation.

    Without a convolution or a matrix product, the subgraph does not justify the data transfer.
    """
    dependencies = edit.build_dependency_graph(graph.nodes)
    dependencies.remove_nodes_from(
        [index for index, node in enumerate(graph.nodes) if node.name in host]
    )
    for indices in nx.weakly_connected_components(dependencies):
        nodes = [graph.nodes[index] for index in sorted(indices)]
        if any(node.op in op_traits.MAC_OPS for node in nodes):
            continue
        consumers = [consumer for node in nodes for consumer in list_data_consumers(node)]
        producers = [p for node in nodes for tensor in get_data_inputs(node) for p in tensor.inputs]
        if any(_is_host_computation(neighbour, host) for neighbour in (*consumers, *producers)):
            host |= dict.fromkeys((node.name for node in nodes), HostReason.NO_MACS)


def assign_index_nodes_with_host_inputs(graph: gs.Graph, host: HostAssignments) -> None:
    """Assign to the host each index operator with a data input that no accelerator node produces.

    Quantizing a float tensor only to compute indices from it would add a transfer, and ties.
    """
    for node in graph.nodes:
        if edit.get_op_type(node) in op_traits.INDEX_OUTPUT_OPS:
            producers = map(edit.get_producer, get_data_inputs(node))
            if any(producer is None or producer.name in host for producer in producers):
                host.setdefault(node.name, HostReason.UNQUANTIZED_INDEX_INPUT)


def _is_host_computation(node: gs.Node, host: HostAssignments) -> bool:
    """Return whether `node` is on the host for more than a type conversion or shape arithmetic."""
    reason = host.get(node.name)
    return not (
        reason is None
        or reason is HostReason.NON_FLOAT_DATA
        or reason is HostReason.LINK_CENTRING
        or reason == ISP
    )


def expand_host_tables(graph: gs.Graph, host: HostAssignments) -> None:
    """Replace each lookup table on the host by the float operators that it was folded from."""
    for table in [node for node in graph.nodes if node.op == op_traits.TABLE and node.name in host]:
        output = table.outputs.pop()
        nodes = table.attrs["curve"].expand_to_nodes(table.name, table.inputs.pop(), output)
        graph.nodes += nodes
        host |= dict.fromkeys((node.name for node in nodes), host[table.name])


def insert_optimizer_barriers(graph: gs.Graph, host: HostAssignments) -> None:
    """Insert a copy between the accelerator and each data movement node on the host.

    onnxruntime propagates a QuantizeLinear or DequantizeLinear through adjacent data movement, and
    with int8 tensors then fails to load the optimized graph. A Sum of one tensor blocks that.
    """
    names = edit.UniqueNames(node.name for node in graph.nodes)

    def insert_copy(tensor: gs.Variable, consumers: list[gs.Node]) -> None:
        copy = edit.add(graph, "Sum", [tensor], f"{tensor.name}/copy")
        edit.move_readers(tensor, copy, consumers)
        graph.nodes[-1].name = names.make_unique_name(f"{tensor.name}/copy")
        host[graph.nodes[-1].name] = HostReason.OPTIMIZER_BARRIER

    propagating_ops = op_traits.SHARED_SCALE_OPS - {"Concat"}
    for node in [node for node in graph.nodes if node.name in host and node.op in propagating_ops]:
        source, output = node.inputs[0], node.outputs[0]
        if any(
            producer.name not in host and producer.op not in op_traits.INDEX_OUTPUT_OPS
            for producer in source.inputs
        ):
            insert_copy(source, [node])
        accelerator_consumers = [c for c in output.outputs if c.name not in host]
        if accelerator_consumers and edit.is_float(output):
            insert_copy(output, accelerator_consumers)
