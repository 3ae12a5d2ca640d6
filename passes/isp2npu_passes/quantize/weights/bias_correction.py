"""Bias correction, and the quantization of biases.

This is the empirical bias correction of Nagel et al. (2019). It is applied in graph order to the
quantized inputs, so it also removes the mean error of all upstream layers.
"""

import numpy as np
from torch import Tensor

from isp2npu.config.profile import Target
from isp2npu.support.typing import Array


def correct_bias(
    output_mean: Tensor, input_mean: Tensor, quantized: Tensor, accumulator_scales: Tensor
) -> Tensor:
    """Return the float bias with which the quantized layer has the float layer's mean output.

    Args:
        output_mean: The float layer's mean output, as [group, 1, output].
        input_mean: The mean quantized input patch minus its zero point, as [group, 1, weight].
        quantized: The quantized weights.
        accumulator_scales: The real value of one accumulator unit, as [group, 1, output].
    """
    return output_mean - input_mean @ quantized * accumulator_scales


def round_bias(bias: Array, target: Target) -> Array:
    """Round a bias in accumulator units to int32, and clip it to the range of `target`."""
    max_bias = get_max_bias(target)
    return np.rint(bias).clip(-max_bias, max_bias).astype(np.int32)


def get_max_bias(target: Target) -> int:
    """Return the largest magnitude of a bias that fits `target`'s bias and accumulator types."""
    arithmetic = target.arithmetic
    return (1 << min(arithmetic.bias_bits, arithmetic.accumulator_bits, 32) - 1) - 1
