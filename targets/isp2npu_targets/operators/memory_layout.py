"""Feature maps in the emulator have NCHW axes, but are stored as NHWC."""

from collections.abc import Callable

import numpy as np

from isp2npu.support.typing import Array

TO_NHWC = (0, 2, 3, 1)
"""The permutation from NCHW to NHWC."""
TO_NCHW = (0, 3, 1, 2)
"""The permutation from NHWC to NCHW. It also maps each NCHW axis to its index in NHWC."""


def apply_channels_last(function: Callable[..., Array], *arrays: Array) -> Array:
    """Apply `function` to `arrays` of equal rank. Rank 4 is viewed as NHWC during the call."""
    if arrays[0].ndim != 4:
        return function(*arrays)
    return function(*(array.transpose(TO_NHWC) for array in arrays)).transpose(TO_NCHW)


def flatten_for_kernel(array: Array) -> Array:
    """Return `array` flat, contiguous and writable; numba would recompile a kernel otherwise."""
    return np.require(array, requirements=["C", "W"]).reshape(-1)
