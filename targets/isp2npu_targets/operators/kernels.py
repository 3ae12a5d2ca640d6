"""The emulator's inner loops. All arithmetic is on integers, so results do not depend on the CPU.

Arrays are flat and channels-last. Per-channel values are repeated over several pixels, so that
every loop is long enough to vectorize for any channel count. That repeated length is the period.
"""

import numpy as np

from isp2npu.support.jit import jit_kernel
from isp2npu.support.typing import Array
from isp2npu_targets.operators.dot_product import TILE_CHANNELS, TILE_PIXELS, accumulate_tile

compile_kernel = jit_kernel(error_model="numpy")

ROUND_HALF_UP, ROUND_HALF_EVEN, ROUND_DOUBLE = range(3)

DEPTHWISE_UNROLL = 3
"""The number of taps that one iteration of `convolve_depthwise` accumulates."""

RescaleParams = tuple[Array, int, int, int]
"""An array whose four rows are one period of biases, multipliers, shifts and zero points; the
rounding mode; and the output's minimum and maximum. numba is slow to unbox a named tuple."""

BilinearCoefficients = tuple[int, int, int, int]
"""The coefficients of a * b, a, b and 1."""


@compile_kernel
def _rescale_period(sums: Array, params: RescaleParams, output: Array) -> None:
    """Requantize the first `output.size` sums, which is at most one period of `params`."""
    rows, rounding, output_min, output_max = params
    bias, multiplier, shift, zero_point = rows[0], rows[1], rows[2], rows[3]
    for i in range(output.size):
        accumulator = np.int64(sums[i]) + bias[i]
        product = accumulator * multiplier[i]
        shift_bits = np.int64(shift[i])
        rounding_offset = (1 << shift_bits) >> 1
        if rounding == ROUND_HALF_EVEN:
            rounding_offset += ((product >> shift_bits) & 1) - 1
        elif rounding == ROUND_DOUBLE and shift_bits > 31:
            rounding_offset += 1 << 30 if accumulator >= 0 else -(1 << 30)
        rescaled = ((product + rounding_offset) >> shift_bits) + zero_point[i]
        output[i] = min(max(rescaled, output_min), output_max)


@compile_kernel
def rescale_sums(sums: Array, params: RescaleParams, output: Array) -> None:
    """Requantize the first `output.size` elements of `sums` into `output`."""
    period = params[0].shape[1]
    for start in range(0, output.size, period):
        _rescale_period(sums[start:], params, output[start : start + period])


@compile_kernel
def _subtract_zero_points(values: Array, zero_points: Array, output: Array) -> None:
    for i in range(values.size):
        output[i] = values[i] - zero_points[i]


@compile_kernel
def stage_input(
    rows: Array,
    zero_points: Array,
    row_indices: Array,
    column_runs: Array,
    channel_count: int,
    staged: Array,
) -> None:
    """Copy a convolution's input into its padded buffer, subtracting the zero points.

    Args:
        rows: The input, as [batch, height, width * channels].
        zero_points: The zero point of each element of a row.
        row_indices: The row of `staged` for each input row, or -1 if no window reads it.
        column_runs: The source, destination and length, in pixels, of each run to copy.
        channel_count: The number of elements in a pixel.
        staged: The buffer. Elements that nothing is copied to keep their value.
    """
    for sample in range(rows.shape[0]):
        for y in range(rows.shape[1]):
            if row_indices[y] >= 0:
                source, destination = rows[sample, y], staged[sample, row_indices[y]]
                for run in range(column_runs.shape[0]):
                    start = column_runs[run, 0] * channel_count
                    length = column_runs[run, 2] * channel_count
                    _subtract_zero_points(
                        source[start : start + length],
                        zero_points,
                        destination[column_runs[run, 1] * channel_count :],
                    )


@compile_kernel
def convolve_dense(
    start_block: int,
    end_block: int,
    staged: Array,
    window_starts: Array,
    tap_offsets: Array,
    weights: Array,
    channel_count: int,
    block_size: int,
    params: RescaleParams,
    output: Array,
) -> None:
    """Compute the blocks from `start_block` up to `end_block`, of `block_size` pixels each.

    `window_starts` has `TILE_PIXELS` entries of padding. `channel_count` is that of the output.
    """
    sums = np.empty((block_size + TILE_PIXELS) * channel_count + TILE_CHANNELS, np.int32)
    for start in range(start_block * block_size, end_block * block_size, block_size):
        pixel_count = min(block_size, window_starts.size - TILE_PIXELS - start)
        # A partly used last tile overwrites the start of the next pixel, so it is computed first.
        for tile in range(weights.shape[0] - 1, -1, -1):
            for pixel in range(0, pixel_count, TILE_PIXELS):
                accumulate_tile(
                    staged,
                    window_starts[start + pixel :],
                    tap_offsets,
                    weights[tile],
                    sums[pixel * channel_count + tile * TILE_CHANNELS :],
                    channel_count,
                )
        end = start + pixel_count
        rescale_sums(sums, params, output[start * channel_count : end * channel_count])


@compile_kernel
def convolve_depthwise(
    start_row: int,
    end_row: int,
    staged: Array,
    window_starts: Array,
    tap_offsets: Array,
    weights: Array,
    params: RescaleParams,
    output: Array,
) -> None:
    """Compute the output rows from `start_row` up to `end_row`.

    The number of taps must be a multiple of `DEPTHWISE_UNROLL`.
    """
    period = weights.shape[1]
    sums = np.empty(period, np.int32)
    for row in range(start_row, end_row):
        for start in range(0, output.shape[1], period):
            length = min(period, output.shape[1] - start)
            window_start = window_starts[row] + start
            sums[:length] = 0
            for tap in range(0, tap_offsets.size, DEPTHWISE_UNROLL):
                x0, w0 = staged[window_start + tap_offsets[tap] :], weights[tap]
                x1, w1 = staged[window_start + tap_offsets[tap + 1] :], weights[tap + 1]
                x2, w2 = staged[window_start + tap_offsets[tap + 2] :], weights[tap + 2]
                for i in range(length):
                    sums[i] += x0[i] * w0[i] + x1[i] * w1[i] + x2[i] * w2[i]
            _rescale_period(sums, params, output[row, start : start + length])


@compile_kernel
def evaluate_bilinear(
    a: Array, b: Array, coefficients: BilinearCoefficients, params: RescaleParams, output: Array
) -> None:
    """Requantize a bilinear function of `a` and `b`, which covers Add, Sub and Mul.

    Each row of `b` repeats along the same row of `a`.
    """
    product_gain, gain_a, gain_b, offset = coefficients
    period = params[0].shape[1]
    sums = np.empty(period, np.int32)
    for row in range(a.shape[0]):
        for repeat_start in range(0, a.shape[1], b.shape[1]):
            repeat_length = min(b.shape[1], a.shape[1] - repeat_start)
            for start in range(0, repeat_length, period):
                length, column = min(period, repeat_length - start), repeat_start + start
                x, y = a[row, column:], b[row, start:]
                for i in range(length):
                    sums[i] = (product_gain * y[i] + gain_a) * x[i] + gain_b * y[i] + offset
                _rescale_period(sums, params, output[row, column : column + length])


@compile_kernel
def look_up_entries(indices: Array, table: Array, output: Array) -> None:
    """Set `output` to `table[indices]`."""
    for i in range(indices.size):
        output[i] = table[indices[i]]


@compile_kernel
def look_up_entries_by_channel(
    indices: Array, tables: Array, table_offsets: Array, output: Array
) -> None:
    """Look up `indices` in concatenated `tables`, given one period of per-channel offsets."""
    period = table_offsets.size
    for start in range(0, indices.size, period):
        period_indices, period_output = indices[start : start + period], output[start:]
        for i in range(period_indices.size):
            period_output[i] = tables[table_offsets[i] + period_indices[i]]


@compile_kernel
def add_rows(values: Array, sums: Array) -> None:
    """Add `values[sample, row]` to `sums[sample]` for every sample and row."""
    for sample in range(values.shape[0]):
        sample_sums = sums[sample]
        for row in range(values.shape[1]):
            row_values = values[sample, row]
            for i in range(row_values.size):
                sample_sums[i] += row_values[i]
