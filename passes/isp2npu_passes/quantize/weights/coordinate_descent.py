"""Coordinate descent on quantized weights, which refines the result of GPTQ.

GPTQ compensates a rounding error only with the weights that are not yet rounded. Here each weight
in turn is rounded again with all others fixed, on the same objective. This is the update of
QuantEase (Behdin et al., 2023), started from GPTQ's solution.
"""

import numpy as np
from torch import Tensor

from isp2npu.support.jit import jit_kernel
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.weights.linear_algebra import multiply_matrices


def refine_by_coordinate_descent(
    quantized: Tensor, unrounded: Tensor, hessian: Tensor, qmax: int, pass_count: int
) -> Array:
    """Change single elements of `quantized` in place wherever that reduces the output error.

    Pair sums are not bounded here, so this is only for weights too small to need `overflow_fix`.

    Args:
        quantized: Integer-valued weights, contiguous and on the CPU.
        unrounded: The float weights in units of their scale.
        hessian: The damped Hessian, as [group, weight, weight].
        qmax: The largest magnitude of a quantized weight.
        pass_count: How many times each weight is visited.

    Returns:
        The reduction of the squared error, as [group, output].
    """
    gradients = multiply_matrices(hessian, unrounded - quantized.to(unrounded)).cpu().contiguous()
    return _run_passes(
        quantized.numpy(), gradients.numpy(), hessian.cpu().numpy(), qmax, pass_count
    )


@jit_kernel(fastmath=True)
def _run_passes(
    quantized: Array, gradients: Array, hessians: Array, qmax: int, pass_count: int
) -> Array:
    """Update `quantized` in place. `gradients` are the Hessians times the weight errors."""
    gains = np.zeros((quantized.shape[0], quantized.shape[2]), np.float32)
    for group in range(quantized.shape[0]):
        hessian = hessians[group]
        for output in range(quantized.shape[2]):
            values = quantized[group, :, output].copy()
            gradient = gradients[group, :, output].copy()
            for _ in range(pass_count):
                for index in range(values.size):
                    curvature = hessian[index, index]
                    optimum = values[index] + gradient[index] / curvature
                    rounded = min(max(np.rint(optimum), -qmax), qmax)
                    change = rounded - values[index]
                    if change != 0:
                        gains[group, output] += change * (2 * gradient[index] - change * curvature)
                        values[index] = rounded
                        gradient -= np.float32(change) * hessian[index]
            quantized[group, :, output] = values
    return gains
