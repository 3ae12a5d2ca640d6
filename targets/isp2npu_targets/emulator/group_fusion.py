"""Horizontal fusion of channel groups, which makes the emulator faster without changing results.

Channel-group quantization gives each group of channels a separate convolution and lookup table,
because a chip has one zero point and one table for each tensor. The emulator's kernels take a zero
point and a table for each channel, so it can run all groups in one call.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from isp2npu.support.typing import Array
from isp2npu_targets.ir import QuantizedLayer
from isp2npu_targets.operators import kernels
from isp2npu_targets.operators.convolution import Convolution
from isp2npu_targets.operators.lookup_table import LookupTable
from isp2npu_targets.operators.lowering import Operator
from isp2npu_targets.operators.memory_layout import apply_channels_last
from isp2npu_targets.operators.rescale import tile_to_vector_length

type _Stage = list[QuantizedLayer]
"""One layer from each parallel branch, all at the same distance from the Concat."""


@dataclass(frozen=True)
class GroupFusion:
    """A replacement for a Concat and the parallel branches that produce its inputs.

    Attributes:
        concat_name: The name of the Concat layer.
        source: The name of the tensor that all branches start from.
        operators: The fused operators, in execution order.
        branch_layers: The layers of the branches, whose outputs are no longer computed.
    """

    concat_name: str
    source: str
    operators: list[Operator]
    branch_layers: list[QuantizedLayer]

    def __call__(self, x: Array) -> Array:
        """Compute the Concat's output from the value of `source`."""
        for operator in self.operators:
            x = operator(x)
        return x


@dataclass(frozen=True)
class _PerChannelTable:
    """Concatenated tables, and one period of the offset in `entries` of each channel's table."""

    entries: Array
    table_offsets: Array

    def __call__(self, x: Array) -> Array:
        return apply_channels_last(self._look_up_entries, x)

    def _look_up_entries(self, pixels: Array) -> Array:
        output = np.empty(pixels.shape, pixels.dtype)
        indices = np.ravel(pixels).view(f"u{pixels.itemsize}")
        kernels.look_up_entries_by_channel(
            indices, self.entries, self.table_offsets, output.reshape(-1)
        )
        return output


def find_group_fusions(
    layers: Mapping[str, QuantizedLayer],
    operators: Mapping[str, Operator],
    external_tensors: Collection[str],
) -> Iterator[GroupFusion]:
    """Yield a fusion for each channel Concat whose branches can run as one.

    Args:
        layers: The accelerator's layers, by name.
        operators: The integer operator of each layer, by layer name.
        external_tensors: The tensors that the host or the caller reads, which must be computed.
    """
    consumer_counts = Counter(name for layer in layers.values() for name in layer.inputs)
    fusable_producers = {
        layer.output: layer
        for layer in layers.values()
        if consumer_counts[layer.output] == 1 and layer.output not in external_tensors
    }
    channel_counts = {
        layer.output: len(layer.weights.filters) for layer in layers.values() if layer.weights
    }
    for concat in layers.values():
        if concat.op != "Concat" or concat.attrs["axis"] != 1:
            continue
        if stages := _find_parallel_stages(concat, fusable_producers):
            source = stages[0][0].inputs[0]
            if fused_operators := _fuse_stages(stages, operators, channel_counts.get(source)):
                branch_layers = [layer for stage in stages for layer in stage]
                yield GroupFusion(concat.name, source, fused_operators, branch_layers)


def _find_parallel_stages(
    concat: QuantizedLayer, producers: Mapping[str, QuantizedLayer]
) -> list[_Stage]:
    """Trace the inputs of `concat` upstream to one common tensor. Return [] if there is none."""
    stages: list[_Stage] = []
    tensor_names = concat.inputs
    while len(set(tensor_names)) > 1:
        if not all(name in producers for name in tensor_names):
            return []
        stages.insert(0, [producers[name] for name in tensor_names])
        tensor_names = [layer.inputs[0] for layer in stages[0]]
    return stages


def _fuse_stages(
    stages: list[_Stage], operators: Mapping[str, Operator], source_channel_count: int | None
) -> list[Operator]:
    """Return one operator for each stage, or [] if any stage cannot be fused."""
    fused: list[Operator] = []
    # Only a convolution confirms the group sizes: a Slice may end far past the last channel.
    sizes_are_confirmed = False
    group_sizes = _get_slice_sizes(stages[0])
    if group_sizes:
        stages, channel_count = stages[1:], sum(group_sizes)
        sizes_are_confirmed = source_channel_count == channel_count
        fused.append(lambda x: x[:, :channel_count])
    for stage in stages:
        branches = [operators[layer.name] for layer in stage]
        tables = [branch for branch in branches if isinstance(branch, LookupTable)]
        convolutions = [branch for branch in branches if isinstance(branch, Convolution)]
        if sizes_are_confirmed and len(tables) == len(stage) and tables[0].entries.itemsize == 1:
            fused.append(_merge_tables(tables, group_sizes))
            continue
        # The first stage reads one tensor. In a later one, each branch reads separate channels.
        is_depthwise = bool(fused)
        if len(convolutions) != len(stage) or not _can_merge(convolutions, is_depthwise):
            return []
        output_sizes = [len(convolution.filters) for convolution in convolutions]
        if is_depthwise and output_sizes != group_sizes:
            return []
        fused.append(_merge_convolutions(convolutions, is_depthwise))
        group_sizes, sizes_are_confirmed = output_sizes, True
    return fused if sizes_are_confirmed else []


def _get_slice_sizes(stage: _Stage) -> list[int]:
    """Return the sizes of Slices of consecutive channels from channel 0, or [] for other layers."""
    sizes: list[int] = []
    for layer in stage:
        if layer.op != "Slice" or len(layer.operands) != 3:
            return []
        operands: list[list[int]] = [
            operand.tolist() if isinstance(operand, np.ndarray) else []
            for operand in layer.operands
        ]
        starts, ends, axes = operands
        if starts != [sum(sizes)] or axes != [1]:
            return []
        sizes.append(sum(ends) - sum(sizes))
    return sizes if min(sizes) > 0 else []


def _merge_tables(tables: list[LookupTable], group_sizes: list[int]) -> _PerChannelTable:
    table_offsets = np.arange(len(tables), dtype=np.uint32) * tables[0].entries.size
    return _PerChannelTable(
        np.concatenate([table.entries for table in tables]),
        tile_to_vector_length(np.repeat(table_offsets, group_sizes)),
    )


def _can_merge(convolutions: list[Convolution], is_depthwise: bool) -> bool:
    """Return whether the int8 `convolutions` differ only in their per-channel parameters."""

    def get_shared_parameters(convolution: Convolution) -> object:
        attrs = {key: value for key, value in convolution.attrs.items() if key != "group"}
        bounds = convolution.rescale.output_min, convolution.rescale.output_max
        return convolution.op, attrs, convolution.filters.shape[1:], bounds

    def has_expected_groups(convolution: Convolution) -> bool:
        if is_depthwise:
            return convolution.filters.shape[:2] == (convolution.groups, 1)
        return convolution.groups == 1

    return all(
        has_expected_groups(convolution)
        and get_shared_parameters(convolution) == get_shared_parameters(convolutions[0])
        and convolution.rescale.dtype == np.int8
        for convolution in convolutions
    )


def _merge_convolutions(convolutions: list[Convolution], is_depthwise: bool) -> Convolution:
    def concatenate_per_channel(values: list[Array | int]) -> Array:
        per_channel = [
            np.broadcast_to(value, len(convolution.filters))
            for value, convolution in zip(values, convolutions, strict=True)
        ]
        return np.concatenate(per_channel).astype(np.int32)

    filters = np.concatenate([convolution.filters for convolution in convolutions])
    zero_points = [convolution.zero_point for convolution in convolutions]
    rescales = [convolution.rescale for convolution in convolutions]
    return replace(
        convolutions[0],
        filters=filters,
        bias=concatenate_per_channel([convolution.bias for convolution in convolutions]),
        groups=len(filters) if is_depthwise else 1,
        zero_point=concatenate_per_channel(zero_points) if is_depthwise else zero_points[0],
        rescale=replace(
            rescales[0],
            multiplier=concatenate_per_channel([rescale.multiplier for rescale in rescales]),
            shift=concatenate_per_channel([rescale.shift for rescale in rescales]),
            zero_point=concatenate_per_channel([rescale.zero_point for rescale in rescales]),
        ),
    )
