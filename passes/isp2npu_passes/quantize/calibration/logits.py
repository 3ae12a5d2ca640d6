"""Detection of the accelerator's channels that are the logits of a final Sigmoid or Softmax."""

from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from isp2npu.executor import Executor, to_array
from isp2npu.graph import edit, op_traits
from isp2npu.support.typing import Array, Feed
from isp2npu_passes.partition.post_processing import find_tail_nodes, list_data_consumers
from isp2npu_passes.quantize.float_graph import FloatGraph

_CHANNEL_PRESERVING_OPS = op_traits.REARRANGEMENT_OPS | {"Concat", "Resize", "Split"}
_FIRST_IDENTIFIER = -1000.0
"""Channel identifiers count down from here: far from real logits, and still exact in float32."""


@dataclass
class Logits:
    """The logits of a model's final probabilities, by tensor name.

    Attributes:
        sigmoid_channels: For a layer's output, a mask of the channels that reach a Sigmoid.
        sigmoid_only: The tensors of `sigmoid_channels` that reach no other operator and no model
            output.
        tables: For the output of each Sigmoid on the accelerator, the layer outputs that reach it.
        softmax_axes: For the input of each Softmax, its class axis.
        softmax_sources: For the input of each Softmax, the layer outputs that reach it.
    """

    sigmoid_channels: dict[str, Array] = field(default_factory=dict)
    sigmoid_only: set[str] = field(default_factory=set)
    tables: dict[str, list[str]] = field(default_factory=dict)
    softmax_axes: dict[str, int] = field(default_factory=dict)
    softmax_sources: dict[str, list[str]] = field(default_factory=dict)


def find_logits(
    graph: gs.Graph,
    float_graph: FloatGraph,
    channel_counts: dict[str, int],
    sample: Feed,
    device: str,
) -> Logits:
    """Trace each final Sigmoid and Softmax upstream, through data movement, to the layers.

    Args:
        graph: The partitioned float graph.
        float_graph: Its accelerator layers.
        channel_counts: The number of channels of each layer's output.
        sample: One input, on which the data movement is run.
        device: The torch device.
    """
    layers = {layer.output: layer for layer in float_graph.layers}
    logits, sigmoids = Logits(), []
    sigmoid_sources: dict[str, gs.Tensor] = {}
    for node in (*find_final_softmaxes(graph), *filter(_is_sigmoid, find_tail_nodes(graph))):
        sources = {
            tensor.name: tensor for tensor in _find_sources(node.inputs[0]) if tensor.name in layers
        }
        if sources and node.op == "Softmax":
            logits.softmax_axes[node.inputs[0].name] = node.attrs.get("axis", -1)
            logits.softmax_sources[node.inputs[0].name] = list(sources)
        elif sources:
            sigmoids.append(node)
            sigmoid_sources |= sources
            if node.outputs[0].name in layers:
                logits.tables[node.outputs[0].name] = list(sources)
    if not sigmoids:
        return logits

    identifiers, identifier_count = {}, 0
    for name in sigmoid_sources:
        identifiers[name] = _FIRST_IDENTIFIER - identifier_count - np.arange(channel_counts[name])
        identifier_count += channel_counts[name]
    sigmoid_inputs = [node.inputs[0] for node in sigmoids]
    other_uses = [
        use
        for source in sigmoid_sources.values()
        for use in _find_other_uses(graph, source, sigmoids)
    ]
    executor = Executor(graph, [*sigmoid_inputs, *other_uses], device)
    values = _propagate_identifiers(executor, sample, identifiers, float_graph.channel_axes)
    in_sigmoids, in_other_uses = (
        np.concatenate([[], *(np.unique(to_array(values[use.name].round())) for use in uses)])
        for uses in (sigmoid_inputs, other_uses)
    )
    for name, channel_identifiers in identifiers.items():
        logits.sigmoid_channels[name] = np.isin(channel_identifiers, in_sigmoids)
        if not np.isin(channel_identifiers, in_other_uses).any():
            logits.sigmoid_only.add(name)
    return logits


def find_final_softmaxes(graph: gs.Graph) -> list[gs.Node]:
    """Return the Softmax nodes that give class probabilities, with no learned layer downstream."""
    softmaxes = (node for node in find_tail_nodes(graph) if edit.get_op_type(node) == "Softmax")
    return [node for node in softmaxes if not _feeds_mac_op(node)]


def _propagate_identifiers(
    executor: Executor, sample: Feed, identifiers: dict[str, Array], channel_axes: dict[str, int]
) -> dict[str, Tensor]:
    """Run `sample`, with each channel of the tensors in `identifiers` set to its identifier.

    Data movement carries the identifiers to the executor's outputs, which are returned.
    """

    def substitute_identifiers(name: str, value: Tensor) -> Tensor:
        if name not in identifiers or not value.ndim or not value.numel():
            return value
        axis = channel_axes[name]
        filled = torch.from_numpy(identifiers[name]).to(value).expand_as(value.movedim(axis, -1))
        return filled.movedim(-1, axis).contiguous()

    with torch.no_grad():
        return executor(sample, substitute_identifiers)


def _is_sigmoid(node: gs.Node) -> bool:
    """Return whether `node` is a Sigmoid or a table that starts with one, but not a SiLU's gate."""
    if node.op == op_traits.TABLE:
        function = node.attrs["curve"].graph
        return [consumer.op for consumer in function.inputs[0].outputs] == ["Sigmoid"]
    return edit.get_op_type(node) == "Sigmoid" and not any(
        tensor is node.inputs[0]
        for consumer in list_data_consumers(node)
        for tensor in consumer.inputs
    )


def _is_data_movement(node: gs.Node) -> bool:
    """Return whether `node` only rearranges or resamples values. A Sum of one input is a copy."""
    is_copy = node.op == "Sum" and len(node.inputs) == 1
    return is_copy or edit.get_op_type(node) in _CHANNEL_PRESERVING_OPS


def _feeds_mac_op(node: gs.Node) -> bool:
    """Return whether `node` weights other values, as in the expectation over a box side's bins."""
    return any(
        consumer.op in op_traits.MAC_OPS
        or (_is_data_movement(consumer) and _feeds_mac_op(consumer))
        for consumer in list_data_consumers(node)
    )


def _find_sources(tensor: gs.Tensor) -> list[gs.Tensor]:
    """Return the nearest tensors upstream of `tensor` that data movement did not produce."""
    producer = edit.get_producer(tensor)
    if producer is None or not _is_data_movement(producer):
        return [tensor]
    inputs = producer.inputs if producer.op == "Concat" else producer.inputs[:1]
    return [source for operand in inputs for source in _find_sources(operand)]


def _find_other_uses(
    graph: gs.Graph, tensor: gs.Tensor, sigmoids: list[gs.Node]
) -> list[gs.Tensor]:
    """Return the rearrangements of `tensor` that are model outputs or feed non-`sigmoids`."""
    uses = [tensor] if edit.is_output(graph, tensor) else []
    for consumer in tensor.outputs:
        if _is_data_movement(consumer):
            for output in consumer.outputs:
                uses += _find_other_uses(graph, output, sigmoids)
        elif consumer.op != "Shape" and not any(consumer is node for node in sigmoids):
            uses.append(tensor)
    return uses
