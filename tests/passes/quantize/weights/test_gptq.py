"""GPTQ and coordinate descent on one block."""

import numpy as np
import torch

from isp2npu_passes.quantize.weights.gptq import HESSIAN_DAMPING, round_gptq
from isp2npu_passes.quantize.weights.weight_block import WeightBlock


def test_reported_error_is_exact_and_coordinate_descent_reduces_it():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(2, 400, 12, generator=generator).cumsum(2) * 20
    block = WeightBlock.from_inputs(inputs, torch.randn(2, 12, 5, generator=generator))
    scales = torch.tensor([0.3, 0.5]).reshape(2, 1, 1, 1).expand(2, 2, 1, 5)
    hessian, errors = block.compute_damped_hessian(HESSIAN_DAMPING, 12), []
    for descent_pass_count in (0, 3):
        quantized, actual = round_gptq(block, scales, 7, descent_pass_count)
        weight_errors = block.weights - quantized * scales
        expected = (weight_errors * (hessian @ weight_errors)).sum(2, keepdim=True)
        assert torch.allclose(actual, expected, rtol=1e-3)
        errors.append(actual)
    before, after = errors
    assert (after <= before).all() and after.sum() < before.sum()


def test_gptq_compensates_for_a_clipped_pair():
    inputs = torch.from_numpy(np.random.default_rng(0).normal(0, 30, (1, 4000, 3))).float()
    inputs[..., 2] = 0.9 * inputs[..., 1]
    inputs[..., 0] *= 10
    block = WeightBlock.from_inputs(
        inputs, torch.tensor([[[100.0], [40.0], [0.0]]]), np.array([1, 0, -1])
    )
    quantized, _ = round_gptq(block, torch.ones(1, 1, 1, 1), 127, 0)
    strong, clipped, correlated = quantized.flatten().tolist()
    assert (strong, clipped) == (100, 28) and 10 <= correlated <= 14
