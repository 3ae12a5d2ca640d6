"""Batched matrix products that run as pointwise convolutions where that is faster.

torch's convolutions run on oneDNN, which on some processors is twice as fast as its BLAS.
"""

import torch
from torch import Tensor
from torch.nn.grad import conv2d_weight

from isp2npu.executor import POINTWISE_DILATION

_MIN_CONVOLUTION_CHANNELS = 64
"""Narrower matrices use BLAS: oneDNN's set-up time would outweigh its higher throughput."""


def multiply_matrices(inputs: Tensor, weights: Tensor) -> Tensor:
    """Return `inputs @ weights`."""
    if not _prefers_convolution(inputs):
        return inputs @ weights
    kernel = weights[0].T[..., None, None]
    return torch.conv2d(_view_as_image(inputs), kernel, dilation=POINTWISE_DILATION)[:, :, 0].mT


def correlate_columns(left: Tensor, right: Tensor) -> Tensor:
    """Return `left.mT @ right`."""
    if not _prefers_convolution(left):
        return left.mT @ right
    kernel_shape = (left.shape[2], right.shape[2], 1, 1)
    sums = conv2d_weight(
        _view_as_image(right), kernel_shape, _view_as_image(left), dilation=POINTWISE_DILATION
    )
    return sums[None, ..., 0, 0]


def _prefers_convolution(inputs: Tensor) -> bool:
    return len(inputs) == 1 and inputs.shape[2] >= _MIN_CONVOLUTION_CHANNELS


def _view_as_image(rows: Tensor) -> Tensor:
    return rows[:, None].permute(0, 3, 1, 2)
