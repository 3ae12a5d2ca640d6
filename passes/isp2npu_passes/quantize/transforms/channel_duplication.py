"""Channel duplication with dither: more precision for the channels whose rounding matters most.

A channel's filter is repeated n times, and its consumers divide their weights by n, so they average
the copies. Before rounding, copy k is offset by ((k + 0.5) / n - 0.5) times the scale. The offsets
sum to zero and interleave the copies' rounding thresholds, so the average is rounded as if the
scale were n times finer.

Outlier channel splitting (Zhao et al., 2019) also duplicates channels, but it halves their values
to shrink the tensor's range. Here the values and the range stay, and channels are selected by the
predicted noise that they remove for their cost. Unlike classical dither, the offsets are constant
rather than random. Copies add MACs, so the best ones are selected greedily, within a budget.
"""

from collections import defaultdict
from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from isp2npu.config.profile import Target
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.float_graph import FloatGraph
from isp2npu_passes.quantize.transforms.channel_dependencies import (
    ChannelEquivalenceClasses,
    find_duplication_classes,
)
from isp2npu_passes.quantize.transforms.equalization import Equalization
from isp2npu_targets import cost_model
from isp2npu_targets.ir.layers import QuantParamsMap

_MAX_COST_INCREASE = 0.08
"""The fraction of the accelerator's cost that copies may add. Higher trades speed for accuracy."""
_MIN_GAIN_PER_COST = 1.5
"""The minimum ratio of the fraction of noise removed to the fraction of cost added.

Lower spends more of the budget on models whose noise is spread over many channels.
"""
_NOISE_EXPONENT = 1.6
"""With n copies, a channel's noise is assumed to fall by n to this power.

It would be 2 with exact offsets, and 1 with independent errors. Higher duplicates more channels.
"""
_MAX_COPIES = 4
"""The maximum count of one channel, with the original. Each further copy removes less noise."""


class _Candidate(NamedTuple):
    """One block of channels to add.

    Attributes:
        gain: The fraction of the predicted noise that it removes.
        cost: The fraction of the accelerator's cost that it adds.
        class_indices: The class of each added channel. A class can occur more than once.
    """

    gain: float
    cost: float
    class_indices: Array


def duplicate_channels(float_graph: FloatGraph, equalization: Equalization, target: Target) -> int:
    """Duplicate the channels of `float_graph` that remove the most noise for their cost.

    Args:
        float_graph: The calibrated layers, whose weights, shapes and statistics are updated.
        equalization: Its predicted noise. It is out of date once a channel has been added.
        target: The profile, which gives the bit widths and the channel limit.

    Returns:
        The number of copies added, counting each class of dependent channels once.
    """
    classes = find_duplication_classes(float_graph)
    relative_noise = _compute_relative_noise(float_graph, classes, equalization, target)
    relative_costs = _compute_relative_costs(float_graph, classes)
    candidates = [
        candidate
        for class_indices in classes.group_by_signature()
        for candidate in _generate_candidates(class_indices, relative_noise, relative_costs)
    ]
    candidates.sort(key=lambda candidate: -candidate.gain / candidate.cost)

    copy_counts, remaining_budget = np.ones(classes.count, np.int64), _MAX_COST_INCREASE
    for gain, cost, class_indices in candidates:
        new_counts = copy_counts + np.bincount(class_indices, minlength=classes.count)
        if (
            gain > _MIN_GAIN_PER_COST * cost
            and cost <= remaining_budget
            and _is_within_channel_limit(classes, new_counts, target)
        ):
            copy_counts, remaining_budget = new_counts, remaining_budget - cost
    added_channels = _duplicate_weights(float_graph, classes, copy_counts)
    _duplicate_statistics(float_graph, classes, copy_counts, added_channels)
    return int((copy_counts - 1).sum())


def dither_duplicates(float_graph: FloatGraph, quant_params: QuantParamsMap) -> None:
    """Offset the copies of each channel evenly over one quantization interval.

    The offsets are added to the float outputs in the statistics. Those are the targets of
    layer-wise quantization, which therefore puts the offsets into the biases.
    """
    for layer in float_graph.layers:
        if not layer.is_weighted:
            continue
        statistics = float_graph.statistics[layer.output]
        # Copies are adjacent, and have the same index in the float tensor.
        channel_count = len(statistics.channels)
        starts = np.flatnonzero(np.diff(statistics.channels, prepend=-1))
        copy_counts = np.diff(starts, append=channel_count)
        if copy_counts.max() > 1:
            copy_indices = np.arange(channel_count) - np.repeat(starts, copy_counts)
            fractions = (copy_indices + 0.5) / np.repeat(copy_counts, copy_counts) - 0.5
            offsets = fractions * quant_params[layer.output].scale
            statistics.mean = statistics.mean + offsets
            statistics.sampled_values = statistics.sampled_values + np.float32(offsets)


def _compute_relative_noise(
    float_graph: FloatGraph,
    classes: ChannelEquivalenceClasses,
    equalization: Equalization,
    target: Target,
) -> Array:
    """Return the fraction of the predicted noise that each class causes and copies can reduce."""
    noise = np.zeros(classes.count)
    for name, channel_classes in classes.by_tensor.items():
        # If the weights have fewer bits than the tensor, their noise dominates.
        bit_width = float_graph.bit_widths.get(
            float_graph.statistics[name].original_name, target.activations.bits
        )
        is_reducible = bit_width <= target.weights.bits
        np.add.at(noise, channel_classes, equalization.channel_noise[name] * is_reducible)
    return noise / max(equalization.noise, 1e-300)


def _compute_relative_costs(float_graph: FloatGraph, classes: ChannelEquivalenceClasses) -> Array:
    """Return the cost of one more channel of each class, as a fraction of the network's cost."""
    costs, total_cost = np.zeros(classes.count), 1.0
    for name, channel_classes in classes.by_tensor.items():
        tensor_cost = cost_model.estimate_tensor_cost(prod(float_graph.shapes[name]))
        np.add.at(costs, channel_classes, tensor_cost / len(channel_classes))
        total_cost += tensor_cost
    for layer in float_graph.layers:
        if layer.is_weighted:
            position_count = prod(float_graph.shapes[layer.output]) / len(layer.filters)
            layer_cost = cost_model.estimate_weighted_layer_cost(layer.filters.size, position_count)
            # A depthwise layer's input and output channels grow together, so it counts once.
            sides = classes.by_tensor[layer.output], classes.by_layer_input[layer.name]
            for channel_classes in sides[: 1 if layer.is_depthwise else 2]:
                np.add.at(costs, channel_classes, layer_cost / len(channel_classes))
            total_cost += layer_cost
    return costs / total_cost


def _generate_candidates(
    class_indices: Array, relative_noise: Array, relative_costs: Array
) -> Iterator[_Candidate]:
    """Yield the blocks of copies for classes that span the same tensors, in order of gain.

    The first candidate fills the tensors' last channel block, and each later one adds a block.
    """
    remaining_noise = np.arange(1.0, _MAX_COPIES + 1) ** -_NOISE_EXPONENT
    # The gain of each further copy, as [copy, class].
    gains = -np.diff(remaining_noise)[:, None] * relative_noise[class_indices]
    ranking = np.argsort(-gains, axis=None, kind="stable")
    block_size = cost_model.CHANNEL_BLOCK_SIZE
    first_block_size = -len(class_indices) % block_size or block_size
    for block in np.split(ranking, range(first_block_size, ranking.size, block_size)):
        selected = class_indices[block % len(class_indices)]
        yield _Candidate(gains.flat[block].sum(), relative_costs[selected].sum(), selected)


def _is_within_channel_limit(
    classes: ChannelEquivalenceClasses, copy_counts: Array, target: Target
) -> bool:
    """Return whether no tensor grows beyond the target's channel limit."""
    max_channels = target.limits.channels
    return max_channels is None or all(
        copy_counts[channel_classes].sum() <= max(max_channels, len(channel_classes))
        for channel_classes in (*classes.by_tensor.values(), *classes.by_layer_input.values())
    )


def _expand_channels(channel_classes: Array, copy_counts: Array) -> tuple[Array, Array]:
    """Return the original index of each channel after duplication, and its number of copies."""
    channels = np.repeat(np.arange(len(channel_classes)), copy_counts[channel_classes])
    return channels, copy_counts[channel_classes][channels].astype(np.float32)


def _duplicate_weights(
    float_graph: FloatGraph, classes: ChannelEquivalenceClasses, copy_counts: Array
) -> dict[str, int]:
    """Repeat the weights of duplicated channels, and return how many channels each tensor gains."""
    added_channels: dict[str, int] = defaultdict(int)
    for layer in float_graph.layers:
        if not layer.is_weighted:
            inputs = layer.inputs if layer.op == "Concat" else layer.inputs[:1]
            added_channels[layer.output] = sum(added_channels[name] for name in inputs)
            continue
        columns, column_counts = _expand_channels(classes.by_layer_input[layer.name], copy_counts)
        rows, _ = _expand_channels(classes.by_tensor[layer.output], copy_counts)
        if added_channels[layer.inputs[0]]:
            layer.input_std = layer.input_std[columns]
            if layer.is_depthwise:
                layer.attrs = layer.attrs | {"group": len(rows)}
            else:
                layer.filters = layer.filters[:, columns] / column_counts[:, None, None]
        added_channels[layer.output] = len(rows) - len(layer.filters)
        if added_channels[layer.output]:
            layer.filters, layer.bias = layer.filters[rows], layer.bias[rows]
    return {name: count for name, count in added_channels.items() if count}


def _duplicate_statistics(
    float_graph: FloatGraph,
    classes: ChannelEquivalenceClasses,
    copy_counts: Array,
    added_channels: dict[str, int],
) -> None:
    """Update the shape and statistics of each tensor in `added_channels`."""
    for name, added_count in added_channels.items():
        batch_size, channel_count, *spatial_shape = float_graph.shapes[name]
        float_graph.shapes[name] = (batch_size, channel_count + added_count, *spatial_shape)
        if name in float_graph.statistics:
            channels, counts = _expand_channels(classes.by_tensor[name], copy_counts)
            statistics = float_graph.statistics[name].select_channels(channels)
            # Summed over n copies, rounding noise falls by n^_NOISE_EXPONENT, and clipping stays.
            rounding_divisors = counts ** (1 + _NOISE_EXPONENT)
            statistics.rounding_sensitivity = statistics.rounding_sensitivity / rounding_divisors
            statistics.clipping_sensitivity = statistics.clipping_sensitivity / counts
            float_graph.statistics[name] = statistics
