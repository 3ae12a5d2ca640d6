"""The graph edits of channel-group quantization: permuting channels, and splitting layers."""

from dataclasses import replace

import numpy as np
import onnx_graphsurgeon as gs

from isp2npu.support.typing import Array
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.transforms.channel_dependencies import ChannelEquivalenceClasses


def permute_channels(
    float_graph: FloatGraph, classes: ChannelEquivalenceClasses, permutation: Array
) -> None:
    """Reorder the channels of the weights and statistics, without changing the model's function.

    Args:
        float_graph: The calibrated layers, which are modified.
        classes: The result of `find_permutation_classes`.
        permutation: In every tensor, class `permutation[k]` moves to the index that class k had.
    """

    def find_source_channels(channel_classes: Array) -> Array | None:
        """Return the old index of each channel, or None if no channel moves."""
        new_classes = permutation[channel_classes]
        if (new_classes == channel_classes).all():
            return None
        sources = np.empty(len(channel_classes), np.int64)
        sources[np.argsort(new_classes, kind="stable")] = np.argsort(channel_classes, kind="stable")
        return sources

    for layer in float_graph.layers:
        if not layer.is_weighted:
            continue
        if (columns := find_source_channels(classes.by_layer_input[layer.name])) is not None:
            layer.input_std = layer.input_std[columns]
            layer.filters = layer.filters if layer.is_depthwise else layer.filters[:, columns]
        if (rows := find_source_channels(classes.by_tensor[layer.output])) is not None:
            layer.filters, layer.bias = layer.filters[rows], layer.bias[rows]
    for name, channel_classes in classes.by_tensor.items():
        if (channels := find_source_channels(channel_classes)) is not None:
            float_graph.statistics[name] = float_graph.statistics[name].select_channels(channels)


def split_layers(float_graph: FloatGraph, group_sizes: dict[str, list[int]]) -> None:
    """Replace layers by one layer for each group of output channels, and a Concat.

    The producer of a split table is split too. So are a depthwise layer that consumes a split
    table, and the table after a split layer, so that each group keeps a separate zero point.

    Args:
        float_graph: The calibrated layers, which are modified.
        group_sizes: The channel count of each group, by layer name.
    """
    external_tensors = float_graph.preserved_tensors | float_graph.get_host_inputs()
    group_sizes = _extend_to_adjacent_layers(float_graph, group_sizes, external_tensors)
    group_outputs: dict[str, list[str]] = {}
    steps: list[FloatLayer | gs.Node] = []
    for step in float_graph.steps:
        if isinstance(step, FloatLayer) and step.name in group_sizes:
            steps += _split_layer(float_graph, step, group_sizes[step.name], group_outputs)
        else:
            steps.append(step)
    float_graph.steps = steps
    # A Concat is unused if all its consumers read the groups directly.
    unused = group_outputs.keys() - float_graph.map_consumers().keys() - external_tensors
    float_graph.steps = [
        step for step in steps if not (isinstance(step, FloatLayer) and step.output in unused)
    ]


def _make_channel_slice(name: str, source: str, output: str, start: int, end: int) -> FloatLayer:
    """Return a layer called `name` that computes `output` = `source`[:, `start`:`end`]."""
    operands = [np.array([value]) for value in (start, end, 1)]
    return FloatLayer(name, "Slice", {}, [source], output, [*operands])


def _extend_to_adjacent_layers(
    float_graph: FloatGraph, group_sizes: dict[str, list[int]], external_tensors: set[str]
) -> dict[str, list[int]]:
    """Return `group_sizes` with the adjacent layers that `split_layers` also splits."""
    consumers, group_sizes = float_graph.map_consumers(), dict(group_sizes)
    for layer in float_graph.layers:
        if len(consumers[layer.output]) != 1 or layer.output in external_tensors:
            continue
        (consumer,) = consumers[layer.output]
        continues_groups = (
            consumer.is_depthwise
            if layer.elementwise_function
            else consumer.elementwise_function is not None
        )
        if consumer.elementwise_function is not None and consumer.name in group_sizes:
            group_sizes[layer.name] = group_sizes[consumer.name]
        elif layer.name in group_sizes and continues_groups:
            group_sizes[consumer.name] = group_sizes[layer.name]
    return group_sizes


def _split_layer(
    float_graph: FloatGraph,
    layer: FloatLayer,
    sizes: list[int],
    group_outputs: dict[str, list[str]],
) -> list[FloatLayer]:
    """Return the input slices, one layer for each group, and the Concat that replace `layer`.

    Args:
        float_graph: It gets the shapes and statistics of the new tensors.
        layer: The layer to split.
        sizes: The channel count of each group.
        group_outputs: The groups' tensors for each output that was split. `layer`'s are added.
    """

    def register_tensor(name: str, template: str, channel_count: int) -> str:
        batch_size, _, *spatial_shape = float_graph.shapes[template]
        float_graph.shapes[name] = (batch_size, channel_count, *spatial_shape)
        return name

    source, statistics = layer.inputs[0], float_graph.statistics.pop(layer.output)
    slices, group_layers = [], []
    for index, channels in enumerate(np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])):
        output = register_tensor(f"{layer.output}[{index}]", layer.output, len(channels))
        group_layer = replace(layer, name=f"{layer.name}[{index}]", output=output)
        if layer.is_weighted:
            group_layer.filters, group_layer.bias = layer.filters[channels], layer.bias[channels]
        if layer.is_depthwise:
            group_layer.attrs = layer.attrs | {"group": len(channels)}
            group_layer.input_std = layer.input_std[channels]
        # A per-channel layer consumes only its group of the input, and a dense layer all of it.
        if layer.is_depthwise or not layer.is_weighted:
            if source in group_outputs:
                group_input = group_outputs[source][index]
            else:
                group_input = register_tensor(f"{output}/input", source, len(channels))
                name, start, end = f"{group_layer.name}/slice", channels[0], channels[-1] + 1
                slices.append(_make_channel_slice(name, source, group_input, start, end))
            group_layer.inputs = [group_input]
        group_layers.append(group_layer)
        float_graph.statistics[output] = statistics.select_channels(channels)
    outputs = group_outputs[layer.output] = [group_layer.output for group_layer in group_layers]
    concat = FloatLayer(layer.name, "Concat", {"axis": 1}, outputs, layer.output)
    return [*slices, *group_layers, concat]
