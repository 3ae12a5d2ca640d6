"""The overflow fix: quantized weights that cannot saturate onnxruntime's x86 kernels.

Without VNNI, MLAS multiplies uint8 activations by int8 weights with `pmaddubsw`, which adds two
adjacent products and saturates the sum to int16. Its convolution and GEMM kernels both pair
elements 2i and 2i + 1 of a filter in [row, column, input channel] order. NNCF and onnxruntime's
`reduce_range` avoid the saturation with 7-bit weights; here only the sum of each pair is bounded.
"""

import numpy as np
import torch
from torch import Tensor

from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.float_graph import FloatLayer

MAX_PAIR_SUM = 32_767 // 255
"""The largest |w0 + w1| of a pair for which x0 * w0 + x1 * w1 fits int16 for all uint8 x0, x1."""


def find_pairs(
    layer: FloatLayer, bits: int, input_params: Code, channel_blocks: list[slice]
) -> Array:
    """Find the weights of a filter whose products MLAS adds in int16.

    Args:
        layer: A weighted layer.
        bits: The bit width of its weights.
        input_params: The quantization parameters of its input.
        channel_blocks: The input channels of each block.

    Returns:
        A [pair, 2] array of indices into a filter in [block, tap, channel] order. It is empty if
        the layer cannot saturate: the depthwise kernels widen their operands first, and transposed
        convolutions and layers with 16-bit inputs run in float.
    """
    is_depthwise = layer.filters.shape[:2] == (layer.groups, 1)
    if bits < 8 or input_params.bits > 8 or is_depthwise or layer.op == "ConvTranspose":
        return np.zeros((0, 2), np.int64)
    positions = np.arange(layer.filters[0].size).reshape(-1, layer.filters.shape[1])
    indices = np.concatenate([positions[:, block].ravel() for block in channel_blocks]).argsort()
    return indices[: len(indices) // 2 * 2].reshape(-1, 2)


def find_partners(pairs: Array, start: int, stop: int) -> Array:
    """Return the other index of each weight's pair within the block `start:stop`, or -1."""
    first, second = (pairs[((start <= pairs) & (pairs < stop)).all(1)] - start).T
    partners = np.full(stop - start, -1)
    partners[first], partners[second] = second, first
    return partners


def split_pairs(values: Tensor, pairs: Array) -> tuple[Tensor, ...]:
    """Return the first and the second element of each pair of [group, weight, output] `values`."""
    return tuple(values.index_select(1, torch.tensor(i, device=values.device)) for i in pairs.T)


def clip_pairs(quantized: Tensor, pairs: Array) -> Tensor:
    """Bound each pair of [group, weight, output] `quantized`, with equal changes to both."""
    first, second = split_pairs(quantized, pairs)
    sums = first + second
    excess = sums - sums.clamp(-MAX_PAIR_SUM, MAX_PAIR_SUM)
    half = (excess / 2).trunc()
    indices = torch.tensor(pairs.T.ravel(), device=quantized.device)
    return quantized.index_add(1, indices, torch.cat([half, excess - half], 1), alpha=-1)
