"""Detection of Bayer mosaics, which a file stores like grey images."""

import numpy as np
from scipy import ndimage

from isp2npu.data.image_input import crop_centre
from isp2npu.support.typing import Array

_BLOCK_SIZE = 8
"""The side of the blocks that vote. Larger ones average more noise, and give fewer votes."""
_MAX_SIDE = 512
"""The side of the central region that is tested, which bounds the test's time."""
_MAX_DITHER_LEVELS = 16
"""An image with at most this many distinct values is never taken for a mosaic."""
_MIN_CHROMA = 0.003
_MIN_GREEN_EXCESS = 0.05
"""Amplitudes relative to a block's mean. Lower ones detect more mosaics, and more grey images."""


def is_bayer_mosaic(plane: Array) -> bool:
    """Return whether the [height, width] values `plane` are an undemosaiced Bayer frame.

    A mosaic modulates red minus blue onto the horizontal and the vertical Nyquist frequency with
    equal amplitude, and green minus the other colours onto the diagonal one. In a grey image the
    three are unrelated. The test counts the blocks that show either signature, so it misses the
    mosaic of a colourless, white-balanced scene, which equals a grey image.
    """
    plane = crop_centre(plane, _MAX_SIDE, _MAX_SIDE).astype(np.float32)
    # Dithered images have energy at the same frequencies, but only a few levels.
    if min(plane.shape) < _BLOCK_SIZE or len(np.unique(plane)) <= _MAX_DITHER_LEVELS:
        return False
    mean, horizontal, vertical, diagonal = (
        _demodulate_blocks(plane, axes) for axes in ((), (1,), (0,), (0, 1))
    )
    mean = np.abs(mean)
    # Half of the blocks, plus three standard deviations of the count if each vote were random.
    min_block_count = mean.size / 2 + 1.5 * np.sqrt(mean.size)
    for sign in (1, -1):
        chroma, residual = (
            np.abs(horizontal + sign * vertical),
            np.abs(horizontal - sign * vertical),
        )
        has_chroma = (chroma > 2 * residual) & (chroma > 2 * _MIN_CHROMA * mean)
        has_green_excess = sign * diagonal > _MIN_GREEN_EXCESS * mean
        if max(has_chroma.sum(), has_green_excess.sum()) >= min_block_count:
            return True
    return False


def _demodulate_blocks(plane: Array, axes: tuple[int, ...]) -> Array:
    """Return each block's amplitude at the Nyquist frequency of `axes` and 0 on the other axis."""
    for axis in (0, 1):
        if axis in axes:
            plane = plane * np.expand_dims((-1.0) ** np.arange(plane.shape[axis]), 1 - axis)
        plane = ndimage.correlate1d(plane, np.array([1, 4, 6, 4, 1]) / 16, axis, mode="mirror")
    row_count, column_count = np.array(plane.shape) // _BLOCK_SIZE
    blocks = plane[: row_count * _BLOCK_SIZE, : column_count * _BLOCK_SIZE]
    return blocks.reshape(row_count, _BLOCK_SIZE, column_count, _BLOCK_SIZE).mean((1, 3))
