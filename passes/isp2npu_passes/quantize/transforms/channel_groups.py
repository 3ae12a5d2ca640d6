"""Channel-group quantization: sorting channels by range into groups with separate scales.

A lookup table is shared by all channels, so per-channel equalization scales cannot pass through it.
Splitting the table and its producer into groups gives each group separate quantization parameters
and one equalization scale. The MAC count stays the same; only the operator count grows. A layer
whose weights have a per-tensor scale gains in the same way.

The closest published method is per-embedding-group quantization with range-based permutation
(Bondarenko et al.,
2021), which uses a fixed number of equal groups. Here the number and sizes of the groups follow
from the predicted noise. A group's noise is

    (max of negative_range + max of positive_range)^2 * sum of sensitivity,

over its channels. The group whose bisection removes the most noise is split repeatedly, until the
gain is too small. The permutation is folded into the weights, so each group is a contiguous slice.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from isp2npu.config.profile import Target
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.calibration.noise_model import GPTQ_NOISE_FRACTION
from isp2npu_passes.quantize.float_graph import FloatGraph, FloatLayer
from isp2npu_passes.quantize.transforms.channel_dependencies import (
    FIXED_CLASS,
    ChannelEquivalenceClasses,
    find_permutation_classes,
)
from isp2npu_passes.quantize.transforms.equalization import Equalization
from isp2npu_passes.quantize.transforms.layer_splitting import permute_channels, split_layers
from isp2npu_targets import cost_model
from isp2npu_targets.constraints.conformance import get_weight_bit_widths

_SPLITTABLE_OPS = ("Conv", "Gemm")
_MIN_REMAINING_NOISE = 1e-6
"""The fraction of the noise that is assumed to remain after any one split.

It keeps the threshold for further splits positive. Higher stops sooner after a dominant split.
"""


@dataclass
class _SplitUnit:
    """Layers that are split together or not at all, and the tensors whose noise depends on that.

    Attributes:
        layers: The layers to split.
        tensor: The name of one tensor that has their channels.
        negative_range: The range below zero, as [tensor, channel].
        positive_range: The range above zero, likewise.
        sensitivity: The noise for a squared range of 1, likewise.
    """

    layers: list[FloatLayer]
    tensor: str
    negative_range: Array
    positive_range: Array
    sensitivity: Array

    @property
    def unsplit_noise(self) -> float:
        """The noise with all channels in one group."""
        return float(self.compute_prefix_noise(np.arange(self.sensitivity.shape[1]))[-1])

    def compute_prefix_noise(self, channels: Array) -> Array:
        """Return, for each k, the noise of `channels[: k + 1]` as one group."""
        negative = np.maximum.accumulate(self.negative_range[:, channels], 1)
        positive = np.maximum.accumulate(self.positive_range[:, channels], 1)
        return ((negative + positive) ** 2 * self.sensitivity[:, channels].cumsum(1)).sum(0)

    def compute_gain(self, groups: list[Array]) -> float:
        """Return the noise that splitting the channels into `groups` removes."""
        split_noise = sum(self.compute_prefix_noise(group)[-1] for group in groups)
        return float(self.unsplit_noise - split_noise)


class _Bisection(NamedTuple):
    """The replacement of one group by two `parts`, and the noise that this removes."""

    gain: float = 0.0
    group_index: int = 0
    parts: Sequence[Array] = ()


@dataclass
class _PermutableChannels:
    """Channels that can be reordered freely. All units that have them get the same groups.

    Attributes:
        class_indices: The permutation class of each channel.
        units: The units that have these channels.
        groups: The current partition, as arrays of channel indices.
    """

    class_indices: Array
    units: list[_SplitUnit]
    groups: list[Array]

    def find_best_bisection(self) -> _Bisection:
        """Try each cut of each group, with its channels sorted by their range in each tensor."""
        best = _Bisection()
        alignment = cost_model.get_group_alignment(len(self.class_indices))
        sort_keys = [
            key for unit in self.units for key in unit.negative_range + unit.positive_range
        ]
        for group_index, group in enumerate(self.groups):
            if len(group) < 2:
                continue
            is_aligned = np.arange(1, len(group)) % alignment == 0
            for ranges in sort_keys:
                ordered = group[np.argsort(ranges[group], kind="stable")]
                prefix_noise = self._sum_prefix_noise(ordered)
                suffix_noise = self._sum_prefix_noise(ordered[::-1])[::-1]
                gains = (prefix_noise[-1] - prefix_noise[:-1] - suffix_noise[1:]) * is_aligned
                cut = int(gains.argmax())
                if gains[cut] > best.gain:
                    best = _Bisection(gains[cut], group_index, np.split(ordered, [cut + 1]))
        return best

    def _sum_prefix_noise(self, channels: Array) -> Array:
        return np.asarray(sum(unit.compute_prefix_noise(channels) for unit in self.units))


def split_channel_groups(
    float_graph: FloatGraph,
    equalization: Equalization,
    target: Target,
    max_groups: int,
    min_gain: float,
) -> int:
    """Reorder channels, and split layers into channel groups where that removes enough noise.

    Args:
        float_graph: The calibrated layers, which are modified.
        equalization: Its scales and predicted noise. It is out of date once a layer has been split.
        target: The profile, which gives the bit widths and the granularity of weight scales.
        max_groups: The maximum number of groups in one layer.
        min_gain: The fraction of the remaining predicted noise that each split must remove.

    Returns:
        The number of tables and weighted layers that were selected for splitting.
    """
    classes = find_permutation_classes(float_graph)
    weight_units = (
        []
        if target.weights.per_channel
        else list(_find_weight_units(float_graph, equalization, target))
    )
    channel_sets = _group_units_by_channels(
        classes, [*_find_table_units(float_graph, classes, equalization), *weight_units]
    )
    noise = equalization.noise + sum(unit.unsplit_noise for unit in weight_units)
    noise = _bisect_greedily(channel_sets, noise, max_groups, min_gain)

    group_sizes: dict[str, list[int]] = {}
    permutation = np.arange(classes.count)
    for channel_set in channel_sets:
        class_indices, groups = channel_set.class_indices, channel_set.groups
        new_order = np.concatenate([np.sort(group) for group in groups])
        permutation[class_indices] = class_indices[new_order]
        for unit in channel_set.units:
            if unit.compute_gain(groups) > min_gain * noise:
                group_sizes |= {layer.name: list(map(len, groups)) for layer in unit.layers}
    permute_channels(float_graph, classes, permutation)
    split_layers(float_graph, group_sizes)
    return len(group_sizes)


def _bisect_greedily(
    channel_sets: list[_PermutableChannels], noise: float, max_groups: int, min_gain: float
) -> float:
    """Refine the `groups` of `channel_sets`, best gain first, and return the remaining `noise`."""
    bisections = [channel_set.find_best_bisection() for channel_set in channel_sets]
    while bisections:
        set_index = max(range(len(bisections)), key=lambda index: bisections[index].gain)
        (gain, group_index, parts), channel_set = bisections[set_index], channel_sets[set_index]
        if gain <= min_gain * noise:
            break
        noise = max(noise - gain, noise * _MIN_REMAINING_NOISE)
        channel_set.groups[group_index : group_index + 1] = parts
        can_split = len(channel_set.groups) < max_groups
        bisections[set_index] = channel_set.find_best_bisection() if can_split else _Bisection()
    return noise


def _group_units_by_channels(
    classes: ChannelEquivalenceClasses, units: Iterable[_SplitUnit]
) -> list[_PermutableChannels]:
    """Collect the units that have the same channels, and drop those that cannot be reordered.

    Channels can be reordered if their classes are distinct, are not fixed or in an earlier set, and
    span the same tensors.
    """
    channel_sets: dict[bytes, _PermutableChannels] = {}
    unavailable = {FIXED_CLASS}
    for unit in units:
        class_indices = classes.by_tensor[unit.tensor]
        key, distinct = class_indices.tobytes(), set(class_indices.tolist())
        if (
            unavailable.isdisjoint(distinct)
            and len(distinct) == len(class_indices)
            and not np.ptp(classes.signatures[class_indices])
        ):
            unavailable |= distinct
            single_group = np.arange(len(class_indices))
            channel_sets[key] = _PermutableChannels(class_indices, [], [single_group])
        if key in channel_sets:
            channel_sets[key].units.append(unit)
    return list(channel_sets.values())


def _find_table_units(
    float_graph: FloatGraph, classes: ChannelEquivalenceClasses, equalization: Equalization
) -> Iterator[_SplitUnit]:
    """Yield a unit for each set of tables that share their channels and one equalization scale.

    Its tensors are the tables' inputs, and every tensor that is restricted to that one scale.
    """
    producers = {layer.output: layer for layer in float_graph.layers}
    # Each key is the permutation classes and the equalization class. A table whose output scale is
    # fixed depends on no other table, so its name replaces that class.
    tables_by_key: dict[tuple[bytes, int | str], list[FloatLayer]] = defaultdict(list)
    for name, table in float_graph.map_table_consumers().items():
        if name in producers and producers[name].op in _SPLITTABLE_OPS and not table.is_homogeneous:
            scale_class = int(equalization.classes.by_tensor[table.output][0])
            scale_key = table.name if scale_class == FIXED_CLASS else scale_class
            tables_by_key[classes.by_tensor[name].tobytes(), scale_key].append(table)
    tensors_by_key: dict[tuple[bytes, int | str], list[str]] = defaultdict(list)
    for name, scale_classes in equalization.classes.by_tensor.items():
        if not np.ptp(scale_classes):
            tensors_by_key[classes.by_tensor[name].tobytes(), int(scale_classes[0])].append(name)
    for key, tables in tables_by_key.items():
        names = [table.inputs[0] for table in tables] + tensors_by_key[key]
        arrays = np.stack(
            [float_graph.statistics[name].ranges_and_sensitivity for name in names], 1
        )
        yield _SplitUnit(tables, names[0], *arrays)


def _find_weight_units(
    float_graph: FloatGraph, equalization: Equalization, target: Target
) -> Iterator[_SplitUnit]:
    """Yield a unit for each layer whose per-tensor weight scale can become one for each group.

    A channel's range is the largest equalized weight of its filter. Its sensitivity is the
    output's, times the power of the inputs that multiply the weights' rounding errors.
    """
    bit_widths = get_weight_bit_widths(float_graph.layers, target)
    scales, classes = equalization.scales, equalization.classes
    for layer in float_graph.layers:
        if layer.op not in _SPLITTABLE_OPS or not (layer.groups == 1 or layer.is_depthwise):
            continue
        input_scales = scales[classes.by_layer_input[layer.name]].reshape(layer.groups, -1)
        output_scales = scales[classes.by_tensor[layer.output]]
        max_weights = (np.abs(layer.filters).max((2, 3)) * input_scales).max(1) / output_scales
        input_power = np.square(layer.input_std.reshape(input_scales.shape) / input_scales).sum(1)
        sensitivity = (
            float_graph.statistics[layer.output].rounding_sensitivity
            * output_scales**2
            * input_power
            * layer.filters[0, 0].size
        )
        # Noise is counted at the activations' bit width, and each bit fewer quadruples it.
        bit_width_ratio = 4.0 ** (target.activations.bits - bit_widths[layer.name])
        yield _SplitUnit(
            layers=[layer],
            tensor=layer.output,
            negative_range=max_weights[None],
            positive_range=max_weights[None],
            sensitivity=GPTQ_NOISE_FRACTION * bit_width_ratio * sensitivity[None],
        )
