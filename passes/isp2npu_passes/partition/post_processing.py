"""Partitioning of post-processing: box decoding and output probabilities run on the host.

The tail of a graph is the set of nodes that are not learned layers and have none downstream.
Post-processing starts at the first node of the tail whose output does not fit one 8-bit scale.
"""

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu.support.typing import Array
from isp2npu_passes.partition.host_reasons import HostAssignments, HostReason

_MIN_COORDINATES, _MAX_COORDINATES = 4, 8
"""The size range of a box conversion matrix. A wider range could match a small pruned layer."""


def assign_post_processing(graph: gs.Graph, host: HostAssignments) -> None:
    """Assign post-processing to the host, with the elementwise nodes that feed only the host."""
    tail = find_tail_nodes(graph)
    _assign_decoding_nodes(graph, tail, host)
    for node in reversed(tail):
        if (
            node.name not in host
            and node.op in op_traits.ELEMENTWISE_OPS - op_traits.CLAMP_OPS
            and _feeds_only_host(node, host)
        ):
            _assign_with_consumers(node, host, HostReason.UPSTREAM_OF_HOST)


def find_tail_nodes(graph: gs.Graph) -> list[gs.Node]:
    """Return the nodes that are not learned and have no learned layer downstream, in order."""
    backbone: set[str] = set()
    for node in reversed(graph.nodes):
        if _is_learned_layer(node) or any(c.name in backbone for c in list_data_consumers(node)):
            backbone.add(node.name)
    return [node for node in graph.nodes if node.name not in backbone]


def list_data_consumers(node: gs.Node) -> list[gs.Node]:
    """Return the nodes that use the values of the outputs of `node`, and not just their shapes."""
    return [c for tensor in node.outputs for c in tensor.outputs if c.op != "Shape"]


def _assign_decoding_nodes(graph: gs.Graph, tail: list[gs.Node], host: HostAssignments) -> None:
    """Assign to the host the nodes where post-processing starts, and everything downstream."""
    learned_descendants = _find_learned_descendants(graph)
    post_processing: set[str] = set()
    for node in tail:
        producers = _list_producer_names(node)
        # With no learned layer upstream there is nothing to decode, but ranges may still differ.
        can_decode = node.name in learned_descendants or node.op == "Concat"
        reason = _get_decoding_reason(graph, node) if can_decode else None
        if post_processing.intersection(producers):
            if any(host.get(name) is HostReason.DECODING for name in producers):
                reason = HostReason.DECODING
            reason = reason or HostReason.DOWNSTREAM_OF_HOST
        if reason:
            host.setdefault(node.name, reason)
        if reason or (can_decode and node.name in host):
            post_processing.add(node.name)


def _find_learned_descendants(graph: gs.Graph) -> set[str]:
    """Return the names of the learned layers, and of the nodes that depend on their values."""
    descendants: set[str] = set()
    for node in graph.nodes:
        if _is_learned_layer(node) or (
            node.op != "Shape" and descendants.intersection(_list_producer_names(node))
        ):
            descendants.add(node.name)
    return descendants


def _list_producer_names(node: gs.Node) -> list[str]:
    return [p.name for tensor in edit.get_variable_inputs(node) for p in tensor.inputs]


def _is_learned_layer(node: gs.Node) -> bool:
    """Return whether `node` is a convolution or a matrix product that is not part of decoding.

    Decoding has two of its own: a box conversion matrix, and a product with one output channel
    after a Softmax, which takes the expectation of a distribution.
    """
    if edit.get_op_type(node) not in op_traits.MAC_OPS:
        return False
    weights = edit.get_constant_input(node, 1)
    if node.op == "Gemm" and weights is not None and _is_box_conversion(weights):
        return False
    if weights is None or max(weights.shape, default=1) != weights.size:
        return True
    producer = edit.get_producer(node.inputs[0])
    while producer is not None and producer.op in op_traits.REARRANGEMENT_OPS:
        producer = edit.get_producer(producer.inputs[0])
    return edit.get_op_type(producer) != "Softmax"


def _is_box_conversion(weights: Array) -> bool:
    """Return whether `weights` only sums pairs of coordinates, as from centre and size to corners.

    Trained weights have neither exact zeros nor repeated magnitudes.
    """
    magnitudes = np.abs(weights[weights != 0])
    return bool(
        weights.ndim == 2
        and _MIN_COORDINATES <= min(weights.shape) <= max(weights.shape) <= _MAX_COORDINATES
        and np.count_nonzero(weights, axis=1).max() <= 2
        and 0 < 2 * len(np.unique(magnitudes)) <= magnitudes.size
    )


def _get_decoding_reason(graph: gs.Graph, node: gs.Node) -> HostReason | None:
    """Return why post-processing starts at `node`, which is in the tail, or None if it does not."""
    if node.op == "Softmax":
        return HostReason.PROBABILITIES
    if (
        node.op == "Concat"
        and edit.is_float(node.outputs[0])
        and len({id(tensor) for tensor in edit.get_variable_inputs(node)}) > 1
    ):
        return HostReason.DECODING
    if node.op in op_traits.ARITHMETIC_OPS and len(node.outputs[0].shape or ()) != 4:
        constants = (tensor.values for tensor in node.inputs if isinstance(tensor, gs.Constant))
        has_anchors = any(values.ndim > 1 and values.size > 1 for values in constants)
        return HostReason.DECODING if has_anchors else None
    if node.op == op_traits.TABLE:
        function_ops = [body_node.op for body_node in node.attrs["curve"].graph.nodes]
        if "Exp" in function_ops:
            return HostReason.DECODING
        if function_ops == ["Sigmoid"] and _is_candidate_list(graph, node.outputs[0]):
            return HostReason.PROBABILITIES
    return None


def _is_candidate_list(graph: gs.Graph, tensor: gs.Variable) -> bool:
    """Return whether `tensor` is rearranged into rows of candidates, as detection scores are."""
    consumer = edit.get_only_consumer(graph, tensor)
    while consumer is not None and consumer.op in op_traits.REARRANGEMENT_OPS:
        tensor = consumer.outputs[0]
        consumer = edit.get_only_consumer(graph, tensor)
    return len(tensor.shape or ()) == 3 and len(graph.outputs) > 1


def _feeds_only_host(node: gs.Node, host: HostAssignments) -> bool:
    """Return whether all consumers of `node` are host nodes, apart from rearrangements."""
    consumers = list_data_consumers(node)
    return bool(consumers) and all(
        consumer.name in host
        or (consumer.op in op_traits.REARRANGEMENT_OPS and _feeds_only_host(consumer, host))
        for consumer in consumers
    )


def _assign_with_consumers(node: gs.Node, host: HostAssignments, reason: HostReason) -> None:
    """Assign `node` to the host, and recursively its consumers that are not there yet."""
    if node.name not in host:
        host[node.name] = reason
        for consumer in list_data_consumers(node):
            _assign_with_consumers(consumer, host, reason)
