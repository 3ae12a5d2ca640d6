"""The register-tiled microkernel of the emulator's convolution, as a numba intrinsic.

It is written in portable LLVM vector operations on integers. LLVM selects the processor's paired
16-bit multiply-add where there is one, and every instruction selection gives the same result.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE_PIXELS = 6
TILE_CHANNELS = 32
"""A larger tile reuses each load more often, but its accumulators must fit in the registers."""


@intrinsic
def accumulate_tile(
    _typing_context: Any,
    staged: Any,
    window_starts: Any,
    tap_offsets: Any,
    weights: Any,
    sums: Any,
    pixel_stride: Any,
) -> Any:
    """Compute the accumulators of `TILE_PIXELS` pixels and `TILE_CHANNELS` output channels.

    For pixel p and channel c, `sums[p * pixel_stride + c]` becomes the sum, over every k and over
    i in (0, 1), of `staged[window_starts[p] + tap_offsets[k] + i] * weights[k, c, i]`.
    """
    signature = types.void(staged, window_starts, tap_offsets, weights, sums, types.int64)
    return signature, _generate_tile_code


def _generate_tile_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
    staged, window_starts, tap_offsets, weights, sums = (
        context.make_array(array_type)(context, builder, value)
        for array_type, value in zip(signature.args[:5], arguments, strict=False)
    )
    pixel_stride = arguments[5]
    i16, i32, i64 = ir.IntType(16), ir.IntType(32), ir.IntType(64)
    # Only AVX-512 has registers for all the accumulators. Elsewhere the tile is done in two halves.
    has_avx512 = "+avx512bw" in context.codegen().magic_tuple()[2]
    lane_count = TILE_CHANNELS if has_avx512 else TILE_CHANNELS // 2
    accumulator_type = ir.VectorType(i32, lane_count)
    pairs_i16, pairs_i32 = ir.VectorType(i16, 2 * lane_count), ir.VectorType(i32, 2 * lane_count)

    def get_address(pointer: Any, index: Any, value_type: Any) -> Any:
        return builder.bitcast(builder.gep(pointer, [index]), value_type.as_pointer())

    def shuffle_lanes(vector: Any, lanes: Any) -> Any:
        mask = accumulator_type([i32(lane) for lane in lanes])
        return builder.shuffle_vector(vector, vector, mask)

    def multiply_add_pairs(input_pair: Any, weight_pairs: Any) -> Any:
        vector = builder.insert_element(accumulator_type(None), input_pair, i32(0))
        broadcast = builder.bitcast(shuffle_lanes(vector, [0] * lane_count), pairs_i16)
        products = builder.mul(builder.sext(broadcast, pairs_i32), weight_pairs)
        even, odd = (shuffle_lanes(products, range(parity, 2 * lane_count, 2)) for parity in (0, 1))
        return builder.add(even, odd)

    windows = [
        builder.gep(staged.data, [builder.load(get_address(window_starts.data, i64(pixel), i64))])
        for pixel in range(TILE_PIXELS)
    ]
    # The upper half is first, because with a short `pixel_stride` it overwrites the next pixel.
    for first_channel in reversed(range(0, TILE_CHANNELS, lane_count)):
        accumulators = [cgutils.alloca_once_value(builder, accumulator_type(None)) for _ in windows]
        with cgutils.for_range(builder, tap_offsets.nitems) as loop:
            tap_offset = builder.load(get_address(tap_offsets.data, loop.index, i64))
            weight_index = builder.add(
                builder.mul(loop.index, i64(2 * TILE_CHANNELS)), i64(2 * first_channel)
            )
            weight_pairs = builder.sext(
                builder.load(get_address(weights.data, weight_index, pairs_i16), align=2), pairs_i32
            )
            for window, accumulator in zip(windows, accumulators, strict=True):
                input_pair = builder.load(get_address(window, tap_offset, i32), align=2)
                pair_sums = multiply_add_pairs(input_pair, weight_pairs)
                builder.store(builder.add(builder.load(accumulator), pair_sums), accumulator)
        for pixel, accumulator in enumerate(accumulators):
            sum_index = builder.add(builder.mul(i64(pixel), pixel_stride), i64(first_channel))
            address = get_address(sums.data, sum_index, accumulator_type)
            builder.store(builder.load(accumulator), address, align=4)
