"""Layer-wise reconstruction: refitting float weights to a layer's quantized inputs.

The objective is that of sequential AdaQuant (Hubara et al., 2020): from the inputs that the
quantized upstream layers produce, reproduce the float model's outputs. Here it is solved in closed
form, by ridge regression and before any rounding, instead of by gradient descent.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from itertools import product

import torch
from torch import Tensor

from isp2npu.support import threads
from isp2npu_passes.quantize.weights.linear_algebra import correlate_columns, multiply_matrices
from isp2npu_passes.quantize.weights.weight_block import WeightBlock

_RIDGE_CANDIDATES = (0.5, 10.0)
"""Values of `damping`, of which validation selects one. A weak ridge removes more systematic error,
and a strong one fits less noise. Each costs one Cholesky factorization per block."""


def reconstruct_weights(
    blocks: Sequence[WeightBlock], expected: Tensor, importance: Tensor
) -> list[WeightBlock]:
    """Correct the weights of one layer for the quantization error of its inputs.

    Most of that error is noise that no weights can undo, and fitting it increases the error on new
    data. So the ridge correction is shrunk by how well it predicts the validation rows.

    Args:
        blocks: All blocks of the layer.
        expected: The float model's outputs at the sampled rows, with their mean subtracted.
        importance: The weight of each output channel's squared error, as [group, 1, output].

    Returns:
        The blocks with corrected weights, or as they are if no correction helps on validation.
    """
    fit_count = blocks[0].fit_inputs.shape[1]
    if fit_count == expected.shape[1]:
        return list(blocks)
    filter_length = sum(block.weights.shape[1] for block in blocks)
    fit_residual = expected[:, :fit_count] - _compute_outputs(blocks, validation=False)
    validation_residual = expected[:, fit_count:] - _compute_outputs(blocks, validation=True)
    correlations = list(
        threads.map_parallel(lambda b: correlate_columns(b.fit_inputs, fit_residual), blocks)
    )

    def solve_ridge(task: tuple[float, int]) -> tuple[Tensor, Tensor]:
        """Return one block's correction, and the change that it makes to the validation rows."""
        ridge, index = task
        cholesky = torch.linalg.cholesky(blocks[index].compute_damped_hessian(ridge, filter_length))
        correction = torch.cholesky_solve(correlations[index], cholesky)
        return correction, multiply_matrices(blocks[index].validation_inputs, correction)

    solutions = threads.map_parallel(solve_ridge, product(_RIDGE_CANDIDATES, range(len(blocks))))
    best_gain, best_blocks = 0.0, list(blocks)
    for _ in _RIDGE_CANDIDATES:
        corrections, predicted = [], torch.zeros_like(validation_residual)
        for correction, output_change in (next(solutions) for _ in blocks):
            corrections.append(correction)
            predicted += output_change
        shrinkage, gain = _fit_shrinkage(predicted, validation_residual, importance)
        if gain > best_gain:
            best_gain = gain
            best_blocks = [
                replace(block, weights=block.weights + shrinkage * correction)
                for block, correction in zip(blocks, corrections, strict=True)
            ]
    return best_blocks


def _compute_outputs(blocks: Sequence[WeightBlock], *, validation: bool) -> Tensor:
    """Return the layer's outputs for the validation rows or for the fitted rows."""

    def multiply_block(block: WeightBlock) -> Tensor:
        inputs = block.validation_inputs if validation else block.fit_inputs
        return multiply_matrices(inputs, block.weights)

    return reduce(Tensor.add_, threads.map_parallel(multiply_block, blocks))


def _fit_shrinkage(predicted: Tensor, residual: Tensor, importance: Tensor) -> tuple[float, float]:
    """Return the s in 0..1 that minimizes |residual - s * predicted|^2, and the error removed."""
    weighted = predicted * importance
    covariance, power = (weighted * residual).sum().item(), (weighted * predicted).sum().item()
    shrinkage = min(max(covariance / power, 0), 1) if power else 0
    return shrinkage, shrinkage * (2 * covariance - shrinkage * power)
