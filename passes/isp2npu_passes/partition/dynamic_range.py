"""Partitioning rules for transformer tensors whose dynamic range is too wide for 8 bits."""

import onnx_graphsurgeon as gs

from isp2npu.graph import edit, op_traits
from isp2npu_passes.partition.host_reasons import HostAssignments, HostReason
from isp2npu_passes.partition.post_processing import list_data_consumers

_MASK_THRESHOLD = -500
"""A constant below this is an attention mask. Nearer 0, a learned bias could be taken for one."""


def assign_masked_softmax(graph: gs.Graph, host: HostAssignments) -> None:
    """Assign each masked Softmax to the host, with the Add or Where that applies its mask."""

    def is_mask(tensor: gs.Tensor) -> bool:
        if isinstance(tensor, gs.Constant):
            return bool(tensor.values.min(initial=0) < _MASK_THRESHOLD)
        return any(producer.name in host for producer in tensor.inputs)

    for softmax in (node for node in graph.nodes if edit.get_op_type(node) == "Softmax"):
        chain, producer = [softmax], edit.get_producer(softmax.inputs[0])
        while producer is not None and producer.op in op_traits.REARRANGEMENT_OPS:
            chain.append(producer)
            producer = edit.get_producer(producer.inputs[0])
        if producer and producer.op in ("Add", "Where") and any(map(is_mask, producer.inputs)):
            for node in (*chain, producer):
                host.setdefault(node.name, HostReason.MASKED_SOFTMAX)


def assign_residual_streams(graph: gs.Graph, host: HostAssignments) -> None:
    """Assign to the host each Add whose consumers are all host nodes and include a normalization.

    This is a transformer's residual stream. Quantizing it would save nothing, and a few outlier
    tokens would determine its scale.
    """
    for node in reversed(graph.nodes):
        consumers = list_data_consumers(node)
        if (
            node.op == "Add"
            and all(consumer.name in host for consumer in consumers)
            and any("Normalization" in consumer.op for consumer in consumers)
        ):
            host.setdefault(node.name, HostReason.RESIDUAL_STREAM)
