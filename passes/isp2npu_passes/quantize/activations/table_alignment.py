"""Joint selection of the input and output scales of an 8-bit lookup table.

A table's input takes only 256 values, so the rounding error of its output is not uniform noise: it
is a known error for each entry. Nearby pairs of scales differ in how close the function's values
lie to the output grid. Where the function is linear, as a SiLU is for large inputs, some pairs have
no error at all. This search replaces the noise model by those exact errors.
"""

import numpy as np

from isp2npu.metadata import Code
from isp2npu.support.typing import Array
from isp2npu_passes.quantize.activations.quantization_loss import QuantizationLoss
from isp2npu_passes.quantize.float_graph import FloatLayer

_INT8_VALUES = np.arange(-128, 128)

# For each of these constants, more candidates can find a lower loss, and take longer.
_OUTPUT_SCALE_RATIOS = np.array([1, 255 / 254, 0.95, 1.05, 1.11, 1.18])
"""The candidate output scales, relative to the one that range estimation selected."""
_INPUT_SCALE_RATIOS = np.geomspace(0.85, 1 / 0.85, 17)
"""The same for the input scale."""
_INTEGER_SLOPES = np.arange(1, 5)
"""Slopes in the quantized domain, for each of which the exact input scale is also a candidate."""
_MAX_LOG_SCALE_RATIO = 0.4
"""Those exact scales are tried only within this natural logarithm of the selected input scale."""


def align_table_params(
    table: FloatLayer,
    input_params: Code,
    output_params: Code,
    input_loss: QuantizationLoss,
    output_loss: QuantizationLoss | None,
    output_sensitivity: float,
) -> tuple[Code, Code]:
    """Return the input and output parameters, near the current ones, with the lowest total loss.

    The total is the input's loss, the output's clipping loss, and the entries' rounding errors.

    Args:
        table: The lookup table layer.
        input_params: The current quantization parameters of its input.
        output_params: Those of its output.
        input_loss: The loss function of its input.
        output_loss: That of its output, or None if the output shares its parameters with other
            tensors, so that they must stay as they are.
        output_sensitivity: The output's rounding sensitivity, summed over the channels.
    """
    output_scales, output_zero_points, output_losses = map(
        np.atleast_1d, (output_params.scale, output_params.zero_point, 0.0)
    )
    if output_loss is not None:
        output_scales = output_params.scale * _OUTPUT_SCALE_RATIOS
        output_zero_points, output_losses = output_loss.search_zero_points(output_scales)
        # The entries' exact errors replace the uniform noise.
        output_losses -= output_loss.rounding_loss * output_scales**2
    input_scales = _list_input_scales(table, input_params, output_scales)
    input_zero_points, input_losses = input_loss.search_zero_points(input_scales)

    # The axes are [output scale, input scale, table entry].
    inputs = (_INT8_VALUES - input_zero_points[:, None]) * input_scales[:, None]
    frequencies = _compute_entry_frequencies(input_loss, inputs, input_scales)
    unrounded = table.evaluate_table_finite(inputs) / output_scales[:, None, None]
    squared_errors = (unrounded - np.rint(unrounded)) ** 2 * output_scales[:, None, None] ** 2
    rounding_losses = output_sensitivity * (squared_errors * frequencies).sum(2)
    total_losses = rounding_losses + input_losses + output_losses[:, None]
    output_index, input_index = divmod(int(total_losses.argmin()), input_scales.size)
    return (
        input_loss.make_params(input_scales[input_index], input_zero_points[input_index]),
        input_loss.make_params(output_scales[output_index], output_zero_points[output_index]),
    )


def _list_input_scales(table: FloatLayer, input_params: Code, output_scales: Array) -> Array:
    """Return a grid of input scales, and those that give a linear part an integer slope."""
    points = input_params.dequantize(_INT8_VALUES).astype(np.float64)
    slopes = np.abs(np.diff(table.evaluate_table_finite(points))) / input_params.scale
    # A linear part is likely to include the largest input, or the majority of the inputs.
    linear_slopes = np.array([slopes[-1], np.median(slopes)]).clip(1e-12)
    exact = np.outer(output_scales, np.outer(_INTEGER_SLOPES, 1 / linear_slopes)).reshape(-1)
    nearby = exact[np.abs(np.log(exact / input_params.scale)) < _MAX_LOG_SCALE_RATIO]
    return np.unique(np.append(input_params.scale * _INPUT_SCALE_RATIOS, nearby))


def _compute_entry_frequencies(loss: QuantizationLoss, inputs: Array, scales: Array) -> Array:
    """Return the fraction of the histogram that rounds to each of `inputs`, as [scale, entry]."""
    upper_edges = inputs[:, :-1] + scales[:, None] / 2
    cumulative_mass = np.interp(upper_edges, loss.bin_centers, loss.mass.cumsum())
    return np.diff(cumulative_mass / max(loss.mass.sum(), 1e-300), prepend=0, append=1)
