"""Conversion between a layer's arrays and the blocked torch tensors of the weight solvers."""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np
import torch
from torch import Tensor

from isp2npu.support.typing import Array
from isp2npu_passes.quantize.float_graph import FloatLayer


@dataclass(frozen=True)
class FilterLayout:
    """The order in which the solvers see the weights of a filter: [block, tap, input channel]."""

    group_count: int
    in_channels: int
    """The number of input channels in one group."""
    tap_count: int
    """The number of kernel positions."""
    channel_blocks: list[slice]
    """The input channels of each block."""
    device: str

    @classmethod
    def from_layer(cls, layer: FloatLayer, block_size: int, device: str) -> FilterLayout:
        """Divide the filters of `layer` evenly into blocks of up to about `block_size` weights."""
        in_channels, tap_count = layer.filters.shape[1], layer.filters[0, 0].size
        # Even boundaries keep each pair of weights in one block, unless `in_channels` is odd.
        pair_count = ceil(in_channels / 2)
        block_count = min(ceil(in_channels * tap_count / block_size), pair_count)
        starts = [pair_count * index // block_count * 2 for index in range(block_count)]
        blocks = [slice(*bounds) for bounds in pairwise([*starts, in_channels])]
        return cls(layer.groups, in_channels, tap_count, blocks, device)

    def extract_block(self, values: Array, channels: slice) -> Tensor:
        """Return one block of [row, tap, channel] `values` as float [group, row, weight]."""
        shape = len(values), self.tap_count, self.group_count, self.in_channels
        block = values.reshape(shape)[..., channels].transpose(2, 0, 1, 3)
        return torch.from_numpy(block.astype(np.float32, order="C")).to(self.device).flatten(2)

    def split_inputs(self, values: Array) -> list[Tensor]:
        """Return every block of [row, tap, channel] `values`."""
        return [self.extract_block(values, channels) for channels in self.channel_blocks]

    def split_filters(self, filters: Array) -> list[Tensor]:
        """Return [output, input, height, width] `filters` as blocks of [group, weight, output]."""
        grouped = filters.reshape(self.group_count, -1, self.in_channels, self.tap_count)
        return [block.mT for block in self.split_inputs(grouped.transpose(1, 3, 0, 2))]

    def group_outputs(self, values: Array) -> Tensor:
        """Return [row, channel] or [channel] `values` as a float [group, row, output] copy."""
        rows = torch.from_numpy(np.array(values, np.float32, ndmin=2, order="C"))
        return rows.to(self.device).unflatten(1, (self.group_count, -1)).transpose(0, 1)

    def merge_filters(self, quantized: Tensor) -> Array:
        """Return [group, weight, output] `quantized` as int8 [group, output, input, tap]."""
        lengths = [(block.stop - block.start) * self.tap_count for block in self.channel_blocks]
        blocks = quantized.to(torch.int8).split(lengths, 1)
        merged = torch.cat([block.unflatten(1, (self.tap_count, -1)) for block in blocks], 2)
        return merged.permute(0, 3, 2, 1).contiguous().cpu().numpy()
