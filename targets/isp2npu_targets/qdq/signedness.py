"""Conversion between the accelerator's int8 values and their uint8 form in a QDQ file.

The uint8 form is the value plus 128, with the zero point plus 128, so both mean the same real
number. 16-bit values are signed in the file too.
"""

import numpy as np

from isp2npu.support.typing import Array


def to_unsigned(values: Array) -> Array:
    """Return int8 `values` plus 128 as uint8, and values of any other type unchanged."""
    return np.asarray(values.view(np.uint8) ^ 128) if values.dtype == np.int8 else values


def to_signed(values: Array) -> Array:
    """Return uint8 `values` minus 128 as int8, and values of any other type unchanged."""
    return np.asarray(values ^ 128).view(np.int8) if values.dtype == np.uint8 else values


def flip_index_sign(table: Array) -> Array:
    """Reorder a 256-entry table from int8 indices to uint8 indices, or back.

    Gather counts a negative index from the end, so with int8 indices the negative half is last.
    """
    return np.roll(table, 128)
