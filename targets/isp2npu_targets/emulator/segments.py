"""The accelerator's segments and their ports, for the manifest and the emitters."""

from typing import override

import onnx_graphsurgeon as gs

from isp2npu.backend import Port, Segment
from isp2npu.config.profile import Target
from isp2npu.graph import op_traits, partition
from isp2npu.graph.layout import infer_channel_axes
from isp2npu.metadata import Code, Metadata
from isp2npu.support.typing import Array, Feed, Shape
from isp2npu_targets.ir import Conversion, QuantizedGraph
from isp2npu_targets.ir.layers import INDEX_BITS

_INDEX_PARAMS = Code(scale=1, zero_point=0, bits=INDEX_BITS)


class _IndexPort(Port):
    """An index output. The emulator holds it as ONNX's int64, and the accelerator writes int32."""

    @override
    def of(self, values: Feed) -> Array:
        return super().of(values).astype(self.code.dtype)


def build_segments(
    graph: gs.Graph, quantized_graph: QuantizedGraph, metadata: Metadata
) -> list[Segment]:
    """Return the segments of the QDQ `graph`, from which `quantized_graph` was read."""
    layers, float_names = quantized_graph.map_layers(), _map_float_names(quantized_graph)
    channel_axes = infer_channel_axes(graph.nodes)
    node_outputs = (tensor for node in graph.nodes for tensor in node.outputs)
    tensors = {tensor.name: tensor for tensor in (*graph.inputs, *node_outputs)}
    interface_indices = {
        tensor.name: index
        for interface in (graph.inputs, graph.outputs)
        for index, tensor in enumerate(interface)
    }
    # A file has no quantization parameters for a tensor between two lookup tables.
    unit_params = Code(scale=1, zero_point=0, bits=metadata.profile.activations.bits)
    index_layers = {
        layer.output: layer for layer in layers.values() if layer.op in op_traits.INDEX_OUTPUT_OPS
    }

    def create_port(name: str) -> Port:
        tensor, target = tensors[name], metadata.profile
        if layer := index_layers.get(name):
            source = tensors[layer.inputs[0]]
            has_source_axes = len(source.shape or ()) == len(tensor.shape or ())
            channel_axis = channel_axes[source.name if has_source_axes else name]
            return _IndexPort(name, name, _INDEX_PARAMS, *_get_layout(tensor, channel_axis, target))
        params = quantized_graph.quant_params.get(name, unit_params)
        axes, layout = _get_layout(tensor, channel_axes[name], target)
        return Port(float_names.get(name, name), name, params, axes, layout)

    def create_ports(names: list[str]) -> tuple[Port, ...]:
        ports = [create_port(name) for name in dict.fromkeys(names)]
        # The model's inputs and outputs come first, in the model's order.
        ports.sort(key=lambda port: interface_indices.get(port.name, len(interface_indices)))
        return tuple(ports)

    segments = []
    layer_nodes = list(quantized_graph.nodes.values())
    for nodes in partition.find_segments(layer_nodes, graph.nodes, metadata.host):
        members = {node.name: layers[node.name] for node in nodes}
        produced = dict.fromkeys(layer.output for layer in members.values())
        # An index always leaves the accelerator, and the host reads it without a conversion.
        consumed_outside = {*float_names, *interface_indices, *index_layers}.union(
            *(layer.inputs for layer in layers.values() if layer.name not in members)
        )
        inputs = [
            name
            for layer in members.values()
            for name in layer.inputs
            if name not in layer.constants and name not in produced
        ]
        outputs = [name for name in produced if name in consumed_outside]
        segments.append(Segment(create_ports(inputs), create_ports(outputs), tuple(members)))
    return segments


def _map_float_names(quantized_graph: QuantizedGraph) -> dict[str, str]:
    """Map each integer tensor that is converted to or from float to the float tensor's name."""
    conversions = [step for step in quantized_graph.steps if isinstance(step, Conversion)]
    quantized = {step.result: step.source for step in conversions if step.quantizes}
    return quantized | {step.source: step.result for step in conversions if not step.quantizes}


def _get_layout(tensor: gs.Variable, channel_axis: int, target: Target) -> tuple[Shape | None, str]:
    """Return `Port.axes` and `Port.layout` for `tensor`."""
    if len(tensor.shape or ()) != 4:
        return None, "as in the ONNX graph"
    axes = [axis for axis in range(4) if axis != channel_axis]
    axes.insert(target.layout.index("C"), channel_axis)
    return tuple(axes), target.layout
