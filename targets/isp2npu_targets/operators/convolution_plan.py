"""The memory layout of the convolution kernels' inputs: packed weights and window addresses.

The kernels read a staged copy of the input: int16, padded, and with the zero point subtracted. They
address it through tables of offsets, so there is no im2col matrix.
"""

from dataclasses import dataclass

import numpy as np

from isp2npu.graph.window import WindowAxis
from isp2npu.support.typing import Array, Shape
from isp2npu_targets.operators.dot_product import TILE_CHANNELS, TILE_PIXELS
from isp2npu_targets.operators.kernels import DEPTHWISE_UNROLL
from isp2npu_targets.operators.rescale import tile_to_vector_length


@dataclass(frozen=True)
class ConvolutionPlan:
    """The addressing of the staged input, for one input shape.

    Attributes:
        staged_shape: The shape of the staged input, as [batch, rows, elements per row].
        has_padding: Whether some staged elements are not copied from the input, and must be zero.
        zero_points: The zero point of each element of an input row.
        row_indices: The staged row of each input row, or -1 if no window reads it.
        column_runs: The source, destination and length, in pixels, of each contiguous copy.
        window_starts: The index of each window's first element: for each output pixel if the
            convolution is dense, and for each output row if it is depthwise.
        tap_offsets: The offset in a window of each tap (depthwise) or pair of taps (dense).
        output_shape: NHWC.
    """

    staged_shape: Shape
    has_padding: bool
    zero_points: Array
    row_indices: Array
    column_runs: Array
    window_starts: Array
    tap_offsets: Array
    output_shape: Shape


def pack_depthwise_weights(filters: Array) -> Array:
    """Return `filters` as [taps, one period of channels], for `kernels.convolve_depthwise`."""
    taps = filters.reshape(len(filters), -1).T
    taps = np.pad(taps, ((0, -len(taps) % DEPTHWISE_UNROLL), (0, 0)))
    return tile_to_vector_length(taps).astype(np.int16, order="C")


def pack_dense_weights(filters: Array, horizontal_dilation: int) -> Array:
    """Return `filters` as one row of [tap pair, channel, 2] per tile, for `convolve_dense`."""
    out_channels = len(filters)
    run_count = _count_window_runs(filters.shape, horizontal_dilation)
    runs = filters.transpose(0, 2, 3, 1).reshape(out_channels, run_count, -1)
    runs = np.pad(runs, ((0, -out_channels % TILE_CHANNELS), (0, 0), (0, runs.shape[2] % 2)))
    tile_count = len(runs) // TILE_CHANNELS
    pairs = runs.astype(np.int16, order="C").view(np.int32).reshape(tile_count, TILE_CHANNELS, -1)
    return np.ascontiguousarray(pairs.transpose(0, 2, 1)).view(np.int16).reshape(tile_count, -1)


def plan_convolution(
    input_shape: Shape,
    filter_shape: Shape,
    axes: tuple[WindowAxis, ...],
    zero_point: Array | int,
    is_depthwise: bool,
) -> ConvolutionPlan:
    """Compute the addressing for an NHWC input of `input_shape`, and the window `axes`."""
    batch_size, _, width, channel_count = input_shape
    vertical, horizontal = axes
    # For a depthwise kernel the columns are sorted by phase, so a strided tap reads contiguously.
    phase_count = horizontal.stride if is_depthwise else 1
    phase_width = -(-horizontal.extent // phase_count)
    row_stride = phase_count * phase_width * channel_count

    def sort_by_phase(columns: Array) -> Array:
        return columns % phase_count * phase_width + columns // phase_count

    padded_columns = _compute_padded_indices(horizontal)
    source_columns = np.flatnonzero(padded_columns >= 0)
    column_runs = _find_column_runs(source_columns, sort_by_phase(padded_columns[source_columns]))

    tap_rows = np.arange(vertical.kernel)[:, None] * vertical.dilation
    tap_columns = sort_by_phase(np.arange(horizontal.kernel) * horizontal.dilation)
    tap_offsets = (tap_rows * row_stride + tap_columns * channel_count).reshape(-1)
    sample_rows = np.arange(batch_size)[:, None] * vertical.extent
    window_starts = (sample_rows + np.arange(vertical.output_size) * vertical.stride) * row_stride
    if is_depthwise:
        tap_offsets = np.pad(tap_offsets, (0, -tap_offsets.size % DEPTHWISE_UNROLL))
    else:
        run_count = _count_window_runs(filter_shape, horizontal.dilation)
        taps_per_run = tap_offsets.size // run_count
        pair_offsets = np.arange(0, taps_per_run * filter_shape[1], 2)
        tap_offsets = (tap_offsets[::taps_per_run, None] + pair_offsets).reshape(-1)
        column_starts = np.arange(horizontal.output_size) * horizontal.stride * channel_count
        window_starts = (window_starts[..., None] + column_starts).reshape(-1)
        window_starts = np.pad(window_starts, (0, TILE_PIXELS))
    return ConvolutionPlan(
        staged_shape=(batch_size, vertical.extent, row_stride),
        has_padding=any(axis.pad_before or axis.pad_after > 0 or axis.spacing > 1 for axis in axes),
        zero_points=np.tile(np.broadcast_to(zero_point, channel_count), width).astype(np.int16),
        row_indices=_compute_padded_indices(vertical),
        column_runs=column_runs,
        window_starts=window_starts.reshape(-1),
        tap_offsets=tap_offsets,
        output_shape=(batch_size, vertical.output_size, horizontal.output_size, filter_shape[0]),
    )


def _count_window_runs(filter_shape: Shape, horizontal_dilation: int) -> int:
    """Return the number of contiguous runs of staged elements in a dense kernel's window."""
    kernel_height, kernel_width = filter_shape[2:]
    return kernel_height if horizontal_dilation == 1 else kernel_height * kernel_width


def _compute_padded_indices(axis: WindowAxis) -> Array:
    """Return each input element's index on the padded axis; negative if no window reads it."""
    indices = np.arange(axis.size) * axis.spacing + axis.pad_before
    return np.where(indices < axis.extent, indices, -1)


def _find_column_runs(sources: Array, destinations: Array) -> Array:
    """Group single-column copies into rows of (source, destination, length)."""
    starts = np.flatnonzero(np.diff(destinations, prepend=-2) != 1)
    lengths = np.diff(starts, append=destinations.size)
    return np.column_stack([sources[starts], destinations[starts], lengths])
