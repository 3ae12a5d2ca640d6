"""Spatial SVD: decomposes a k x k convolution into a k x 1 and a 1 x k convolution.

The decomposition is that of Jaderberg et al. (2014), solved in closed form as in Tai et al. (2016)
and AIMET's spatial SVD. Here the kernel is first whitened by the layer's input covariance and
output sensitivity, so that truncation minimizes the noise at the model's outputs rather than the
error in the weights. Either direction may come first.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from isp2npu_passes.fir_iir.candidates import Candidate, ConvolutionLayer, LowRankFactors, Structure
from isp2npu_passes.fir_iir.statistics import (
    INPUT_DAMPING,
    SENSITIVITY_DAMPING,
    LayerStatistics,
    compute_cholesky_factor,
)

EXACT_TOLERANCE = 1e-11
"""A smaller fraction of a layer's energy is float32 rounding error, and counts as 0."""

_RANK_ALIGNMENT = 8
"""Accelerators process channels in blocks, so large ranks are multiples of this."""
_MIN_ALIGNED_RANK = 3 * _RANK_ALIGNMENT
"""Below this, every rank is a candidate, because aligned ranks would be too far apart."""


def generate_svd_candidates(
    layer: ConvolutionLayer, statistics: LayerStatistics
) -> Iterator[Candidate]:
    """Yield a candidate for each rank and each order of the filters, up to the exact rank."""
    if not layer.has_2d_kernel:
        return
    for first_axis, structure in enumerate((Structure.VERTICAL_FIRST, Structure.HORIZONTAL_FIRST)):
        for rank, loss in enumerate(_compute_truncation_losses(layer, statistics, first_axis), 1):
            if rank < _MIN_ALIGNED_RANK or rank % _RANK_ALIGNMENT == 0 or not loss:
                yield Candidate(
                    structure,
                    rank,
                    _count_macs(layer, first_axis, rank),
                    _count_buffer_bytes(layer, first_axis, rank),
                    loss,
                    partial(_compute_factors, layer, statistics, first_axis, rank),
                )
            if not loss:
                break


def _compute_truncation_losses(
    layer: ConvolutionLayer, statistics: LayerStatistics, first_axis: int
) -> list[float]:
    """Return the sum of the discarded squared singular values for the ranks 1, 2, and so on."""
    matrix, _ = _unfold_kernel(layer, statistics, first_axis)
    gram_matrix = matrix.mT @ matrix if matrix.shape[1] > matrix.shape[2] else matrix @ matrix.mT
    residuals = torch.linalg.eigvalsh(gram_matrix).clamp(min=0).sum(0).cumsum(0).flip(0)
    return [*(residuals * (residuals > EXACT_TOLERANCE * residuals[0]))[1:].tolist(), 0.0]


def _count_macs(layer: ConvolutionLayer, first_axis: int, rank: int) -> int:
    groups, out_channels, in_channels = layer.filters.shape[:3]
    first, second = layer.axes[first_axis], layer.axes[1 - first_axis]
    # A transposed convolution applies its kernel once per input, an ordinary one once per output.
    first_positions, second_positions = (
        axis.size if layer.node.op == "ConvTranspose" else axis.output_size
        for axis in (first, second)
    )
    first_macs = first_positions * second.size * in_channels * first.kernel
    second_macs = first.output_size * second_positions * out_channels * second.kernel
    return layer.batch_size * groups * rank * (first_macs + second_macs)


def _count_buffer_bytes(layer: ConvolutionLayer, first_axis: int, rank: int) -> int:
    """Return the line-buffer size of the vertical filter, which stores rows of its input."""
    if first_axis == 0:
        return layer.original.buffer_bytes
    in_channels, horizontal = layer.filters.shape[2], layer.axes[1]
    return (
        layer.original.buffer_bytes
        * rank
        * horizontal.output_size
        // (in_channels * horizontal.size)
    )


def _unfold_kernel(
    layer: ConvolutionLayer, statistics: LayerStatistics, first_axis: int
) -> tuple[Tensor, Tensor]:
    """Return the whitened and the raw kernel, as [group, in * first taps, out * second taps].

    The squared error of an approximation of the whitened kernel is the noise at the outputs.
    """
    kernel = layer.filters.permute(0, 2, 3 + first_axis, 1, 4 - first_axis).flatten(1, 2)
    output_factor = compute_cholesky_factor(statistics.sensitivity, SENSITIVITY_DAMPING)
    tap_factor = compute_cholesky_factor(statistics.tap_correlations[1 - first_axis], INPUT_DAMPING)
    input_factor = compute_cholesky_factor(statistics.strip_covariances[first_axis], INPUT_DAMPING)
    weighted = torch.einsum("giox,gop,xy->gipy", kernel, output_factor, tap_factor).flatten(2)
    return input_factor.mT @ weighted, kernel.flatten(2)


def _compute_factors(
    layer: ConvolutionLayer, statistics: LayerStatistics, first_axis: int, rank: int
) -> LowRankFactors:
    """Return the two filters. The channels between them are uncorrelated, with a variance of 1."""
    whitened, kernel = _unfold_kernel(layer, statistics, first_axis)
    input_factor = compute_cholesky_factor(statistics.strip_covariances[first_axis], INPUT_DAMPING)
    basis = torch.linalg.eigh(whitened @ whitened.mT)[1].flip(2)[..., :rank]
    _, out_channels, in_channels = layer.filters.shape[:3]
    first = torch.linalg.solve_triangular(input_factor.mT, basis, upper=True)
    first = first.mT.unflatten(2, (in_channels, -1))
    last = (basis.mT @ input_factor.mT @ kernel).unflatten(2, (out_channels, -1)).transpose(1, 2)
    return LowRankFactors(
        first.unsqueeze(4 - first_axis), last.unsqueeze(3 + first_axis), last.sum(3) @ first.sum(3)
    )
