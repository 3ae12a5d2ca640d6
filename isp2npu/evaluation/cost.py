"""Static cost of one inference: MACs, weight memory, activation memory and host round trips."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.config.profile import Target
from isp2npu.graph import edit, op_traits, partition
from isp2npu.graph.convert import collect_constants
from isp2npu.graph.shapes import infer_concrete_shapes
from isp2npu.support.typing import Shape

_RECURRENCE_MACS_PER_ELEMENT = 3
_MAX_ACCELERATOR_BITS = 16
_INDEX_BYTES = 4
"""An index is int32 on the accelerator, although the ONNX graph has int64."""


@dataclass(frozen=True)
class Cost:
    """The cost of one inference.

    Attributes:
        multiplications: Multiply-accumulate operations (MACs) in convolutions, matrix products and
            recurrences.
        weight_bytes: The size of weights, biases, lookup tables and other constants.
        peak_activation_bytes: The maximum size of the live tensors under layer-by-layer execution,
            with each activation function fused into its producer.
        host_round_trips: The number of times that the accelerator waits for the host mid-graph.
    """

    multiplications: int
    weight_bytes: int
    peak_activation_bytes: int
    host_round_trips: int


def compute_cost(
    graph: gs.Graph,
    input_shapes: Mapping[str, Shape],
    host: Mapping[str, str] | None = None,
    target: Target | None = None,
) -> Cost:
    """Compute the cost of a float or a compiled graph, excluding the nodes that run in the ISP.

    Args:
        graph: The graph, in topological order.
        input_shapes: A concrete shape for each input.
        host: The reason for each node that does not run on the accelerator, by node name.
        target: For a float graph, counts the accelerator nodes at this target's bit widths.
    """
    shapes, host = infer_concrete_shapes(graph, input_shapes), host or {}
    compute_nodes = [node for node in graph.nodes if not _is_qdq(node)]
    mac_count = sum(
        count_macs(node, shapes) for node in compute_nodes if host.get(node.name) != partition.ISP
    )
    segment_count = len(partition.find_segments(compute_nodes, graph.nodes, host))
    return Cost(
        multiplications=mac_count,
        weight_bytes=_count_weight_bytes(graph, host, target),
        peak_activation_bytes=_compute_peak_activation_bytes(graph, shapes, host, target),
        host_round_trips=max(segment_count - 1, 0),
    )


def count_macs(node: gs.Node, shapes: Mapping[str, Shape]) -> int:
    """Count the multiply-accumulate operations of `node`. An unknown shape counts as empty."""
    if node.op == op_traits.RECURRENCE:
        return _RECURRENCE_MACS_PER_ELEMENT * prod(shapes.get(node.inputs[0].name, (0,)))
    if edit.get_op_type(node) not in op_traits.MAC_OPS | {"ConvInteger"}:
        return 0
    input_shape, weight_shape, output_shape = (
        shapes.get(tensor.name, (0,)) for tensor in (*node.inputs[:2], node.outputs[0])
    )
    if node.op in ("Gemm", "MatMul"):
        return prod(output_shape) * input_shape[0 if node.attrs.get("transA") else -1]
    element_count = prod(input_shape if node.op == "ConvTranspose" else output_shape)
    return element_count * prod(weight_shape[1:])


def _is_qdq(node: gs.Node) -> bool:
    return node.op in ("QuantizeLinear", "DequantizeLinear")


def _is_quantized_activation(producer: gs.Node, tensor: gs.Tensor) -> bool:
    """Return whether `tensor` is an integer activation that occupies a buffer.

    A DequantizeLinear followed by a QuantizeLinear only converts between int8 and uint8.
    """
    return tensor.dtype in (np.int8, np.uint8, np.int16) and not (
        producer.op == "QuantizeLinear"
        and edit.get_op_type(edit.get_producer(producer.inputs[0])) == "DequantizeLinear"
    )


def _get_bit_width(tensor: gs.Tensor) -> int:
    dtype = np.dtype(tensor.dtype or np.float32)
    return 4 if dtype.name == "int4" else 8 * dtype.itemsize


def _count_weight_bytes(graph: gs.Graph, host: Mapping[str, str], target: Target | None) -> int:
    """Count the bytes of all constants except shapes, indices, scales and zero points."""
    constants = collect_constants(
        node for node in graph.nodes if host.get(node.name) != partition.ISP
    )
    bit_counts = {
        constant.name: constant.values.size * _get_bit_width(constant)
        for constant in constants
        if constant.dtype != np.int64
    }
    for node in graph.nodes:
        if _is_qdq(node):
            bit_counts |= {tensor.name: 0 for tensor in node.inputs[1:]}
        elif target is not None and node.name not in host:
            if node.op == op_traits.TABLE:
                bit_counts[node.name] = target.activations.bits << target.activations.bits
            elif node.op in op_traits.WEIGHTED_OPS:
                weights = node.inputs[1]
                bit_counts[weights.name] = weights.values.size * target.weights.bits
    return -(-sum(bit_counts.values()) // 8)


@dataclass
class _Buffer:
    """The size of a stored tensor, and the indices of the first and last nodes that need it."""

    byte_count: int
    first_index: int
    last_index: int


def _compute_peak_activation_bytes(
    graph: gs.Graph, shapes: Mapping[str, Shape], host: Collection[str], target: Target | None
) -> int:
    """Return the maximum total size of the live buffers, by liveness analysis.

    Host tensors count in a float graph. In a compiled graph, only the accelerator's tensors do.
    """
    is_compiled = any(map(_is_qdq, graph.nodes))
    buffers: dict[str, _Buffer] = {}
    # A tensor without a buffer keeps the buffers of its producer's inputs alive.
    backing_names: dict[str, set[str]] = {}

    def allocate_buffer(tensor: gs.Tensor, node_index: int) -> None:
        bit_width = target.activations.bits if target else _get_bit_width(tensor)
        is_counted = not is_compiled or (
            bit_width <= _MAX_ACCELERATOR_BITS and not edit.is_float(tensor)
        )
        byte_count = is_counted * prod(shapes.get(tensor.name, (0,))) * bit_width // 8
        buffers[tensor.name] = _Buffer(byte_count, node_index, node_index)
        backing_names[tensor.name] = {tensor.name}

    def extend_lifetimes(tensors: Collection[gs.Tensor], node_index: int) -> set[str]:
        names: set[str] = set().union(*(backing_names.get(tensor.name, ()) for tensor in tensors))
        for name in names:
            buffers[name].last_index = node_index
        return names

    def writes_accelerator_index(node: gs.Node) -> bool:
        is_supported = is_compiled or (target is not None and node.op in target.operators)
        return node.op in op_traits.INDEX_OUTPUT_OPS and is_supported and node.name not in host

    def is_fused(producer: gs.Node, tensor: gs.Tensor) -> bool:
        if is_compiled:
            return producer.name not in host and not _is_quantized_activation(producer, tensor)
        return edit.get_op_type(edit.get_only_consumer(graph, tensor)) in op_traits.CLAMP_OPS

    for tensor in graph.inputs:
        allocate_buffer(tensor, 0)
    for node_index, node in enumerate(graph.nodes):
        input_buffer_names = extend_lifetimes(edit.get_variable_inputs(node), node_index)
        for tensor in node.outputs:
            if writes_accelerator_index(node):
                allocate_buffer(tensor, node_index)
                buffers[tensor.name].byte_count = _INDEX_BYTES * prod(shapes.get(tensor.name, (0,)))
            elif is_fused(node, tensor):
                backing_names[tensor.name] = input_buffer_names
            else:
                allocate_buffer(tensor, node_index)
    extend_lifetimes(graph.outputs, len(graph.nodes))

    size_changes = np.zeros(len(graph.nodes) + 2, np.int64)
    for buffer in buffers.values():
        size_changes[buffer.first_index] += buffer.byte_count
        size_changes[buffer.last_index + 1] -= buffer.byte_count
    return int(size_changes.cumsum().max())
