"""GPTQ: rounding weights one by one, while the remaining weights compensate for the error.

This is the method of Frantar et al. (2022) with activation ordering, in a form that uses the
Cholesky factor of the Hessian instead of that of its inverse. It differs in that:

- the Hessian is block-diagonal and of zero-mean inputs, since bias correction removes the mean;
- the damping grows with the ratio of weights to sampled rows;
- several candidate scales are rounded at once, and each output channel keeps its best;
- pair sums are bounded during rounding, so the overflow fix is compensated like any other error.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from isp2npu.support import threads
from isp2npu.support.jit import jit_kernel
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.weights.coordinate_descent import refine_by_coordinate_descent
from isp2npu_passes.quantize.weights.overflow_fix import MAX_PAIR_SUM, clip_pairs
from isp2npu_passes.quantize.weights.weight_block import WeightBlock
from isp2npu_passes.quantize.weights.weight_scales import LOW_BIT_QMAX

HESSIAN_DAMPING = 0.3
"""The `damping` of the Hessian. Less compensates errors more fully on the sampled rows, but relies
on correlations that may not hold on new data."""
_DESCENT_PASS_COUNT = 3
"""Passes of coordinate descent for low-bit weights. More passes take longer, and come closer to a
local minimum of the error."""


def round_with_best_scales(
    blocks: Sequence[WeightBlock], candidate_scales: Tensor, qmax: int, pairs: Array
) -> tuple[Tensor, Tensor]:
    """Run GPTQ on all blocks of a layer, and select the best scale for each output channel.

    Args:
        blocks: All blocks of the layer.
        candidate_scales: Accumulator scales, as [candidate, group, 1, output].
        qmax: The largest magnitude of a quantized weight.
        pairs: The result of `find_pairs`.

    Returns:
        The scales with the lowest error, as [group, 1, output], and their quantized weights.
    """
    pass_count = _DESCENT_PASS_COUNT if qmax < LOW_BIT_QMAX else 0
    results = threads.map_parallel(
        lambda block: round_gptq(block, candidate_scales, qmax, pass_count), blocks
    )
    candidates, errors = zip(*results, strict=True)
    best = torch.stack(errors).sum(0).argmin(0, keepdim=True)
    quantized = torch.cat([part.take_along_dim(best, 0)[0] for part in candidates], 1)
    # GPTQ has bounded the pairs inside each block, but not those that span two blocks.
    return candidate_scales.gather(0, best)[0], clip_pairs(quantized, pairs)


def round_gptq(
    block: WeightBlock, candidate_scales: Tensor, qmax: int, descent_pass_count: int
) -> tuple[Tensor, Tensor]:
    """Round the weights of one block with GPTQ, once for each candidate scale.

    Args:
        block: The float weights and their Hessian.
        candidate_scales: Accumulator scales, as [candidate, group, 1, output].
        qmax: The largest magnitude of a quantized weight.
        descent_pass_count: The number of coordinate descent passes that follow.

    Returns:
        The quantized weights, as [candidate, group, weight, output], and the squared output error
        that they leave, as [candidate, group, 1, output].
    """
    hessian = block.compute_damped_hessian(HESSIAN_DAMPING, block.weights.shape[1])
    # The kernel starts at the last index. So the weights of the strongest inputs are rounded
    # first, while most other weights can still compensate for them.
    order = hessian.diagonal(dim1=1, dim2=2).sum(0).argsort(stable=True)
    hessian = hessian.index_select(1, order).index_select(2, order)
    cholesky = torch.linalg.cholesky(hessian).mT.contiguous().cpu().numpy()
    # Candidates become further output channels: [group, weight, candidate and output].
    unrounded = block.weights.index_select(1, order) / candidate_scales
    unrounded = unrounded.permute(1, 2, 0, 3).flatten(2)
    quantized = unrounded.cpu().clone(memory_format=torch.contiguous_format)
    partners = _permute_partners(block.partners, order.cpu().numpy())
    errors = _round_sequentially(quantized.numpy(), cholesky, qmax, partners, MAX_PAIR_SUM)
    if descent_pass_count:
        errors -= refine_by_coordinate_descent(
            quantized, unrounded, hessian, qmax, descent_pass_count
        )

    def split_candidates(values: Tensor) -> Tensor:
        values = values.to(candidate_scales).unflatten(2, (len(candidate_scales), -1))
        return values.permute(2, 0, 1, 3)

    squared_errors = split_candidates(torch.from_numpy(errors)[:, None]) * candidate_scales**2
    return split_candidates(quantized).index_select(2, order.argsort()), squared_errors


def _permute_partners(partners: Array, permutation: Array) -> Array:
    return np.where(partners < 0, -1, permutation.argsort()[partners])[permutation]


@jit_kernel(fastmath=True)
def _round_sequentially(
    weights: Array, cholesky_factors: Array, qmax: int, partners: Array, max_sum: int
) -> Array:
    """Round `weights` in place, last index first, so that |cholesky @ error| is small.

    `cholesky_factors` are the upper factors of each group's Hessian. Weights i and `partners[i]`
    get a sum within +-`max_sum`. Returns that norm, squared, as [group, output].
    """
    squared_errors = np.zeros((weights.shape[0], weights.shape[2]), np.float32)
    errors = np.zeros(weights.shape[1:], np.float32)
    feedback = np.empty(weights.shape[2], np.float32)
    for group in range(weights.shape[0]):
        cholesky, values = cholesky_factors[group], weights[group]
        for index in range(values.shape[0] - 1, -1, -1):
            feedback[:] = 0
            for rounded_index in range(index + 1, values.shape[0]):
                coupling = cholesky[index, rounded_index]
                for output in range(feedback.size):
                    feedback[output] += coupling * errors[rounded_index, output]
            # The weight that is rounded second removes all of the remaining excess. The first
            # removes the fraction that minimizes the error of both.
            partner, fraction = partners[index], 1.0
            if 0 <= partner < index:
                fraction = 1 / (1 + (cholesky[index, index] / cholesky[partner, partner]) ** 2)
            for output in range(feedback.size):
                value = values[index, output] + feedback[output] / cholesky[index, index]
                if partner >= 0:
                    pair_sum = value + min(max(values[partner, output], -qmax), qmax)
                    value -= fraction * (pair_sum - min(max(pair_sum, -max_sum), max_sum))
                rounded = min(max(np.rint(value), -qmax), qmax)
                errors[index, output] = values[index, output] - rounded
                squared_errors[group, output] += (
                    feedback[output] + cholesky[index, index] * errors[index, output]
                ) ** 2
                values[index, output] = rounded
    return squared_errors
