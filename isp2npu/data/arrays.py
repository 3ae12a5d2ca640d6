"""Samples from numpy arrays and their files."""

from collections.abc import Callable, Sequence
from math import ceil
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from isp2npu.data.samples import Samples
from isp2npu.graph.source import InputSpec
from isp2npu.support.errors import InputError, get_first_line
from isp2npu.support.typing import Array, Feed


def load_numpy(path: Path) -> Any:
    """Return a memory-mapped .npy file, or a dict of a .npz file's arrays, without unpickling."""
    try:
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        reason = getattr(error, "strerror", None) or get_first_line(error).split(". ")[0]
        raise InputError(f"Cannot read {path} as numpy arrays of numbers: {reason}") from error


def convert_to_array(value: Any) -> Array:
    """Return an array, a torch tensor on any device, or nested lists as a numpy array."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        # numpy has no bfloat16.
        value = value.float() if value.is_floating_point() and value.itemsize < 4 else value
    try:
        return np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"A sample is not an array of numbers: {get_first_line(error)}") from error


def create_array_samples(spec: InputSpec, load_values: Callable[[], Array], label: str) -> Samples:
    """Return the samples in an array, cast to the type of the input `spec`.

    The array is one sample without a batch axis, a stack of complete batches, or a stack of samples
    that is cut into batches. In that last form, the final batch wraps to the first samples.

    Args:
        spec: The model's input.
        load_values: Returns the array. It is called for each sample, so that a memory-mapped file
            does not stay open.
        label: The array's name in error messages.

    Raises:
        InputError: The array is empty, not numeric, or of the wrong shape. Loading a sample raises
            it for non-finite values, and for values that an integer input cannot represent.
    """
    values = load_values()
    shape = values.shape
    if values.dtype.kind not in "fiub":
        raise InputError(f"{label} holds {values.dtype}, not numbers.")
    if not values.size:
        raise InputError(f"There are no samples in {label}.")
    if _matches_shape(shape, spec.shape[1:]):
        shape = (1, *shape)
    if shape and _matches_shape(shape[1:], spec.shape):
        batch_indices = np.arange(shape[0])
    elif spec.shape and _matches_shape(shape, (None, *spec.shape[1:])):
        batch_size = spec.shape[0] or 1
        batch_indices = np.resize(np.arange(shape[0]), (ceil(shape[0] / batch_size), batch_size))
    else:
        raise InputError(
            f"The samples in {label} have the shape {list(values.shape)}, which does not fit the "
            f"input {spec}. Stack them on the first axis, in the model's layout."
        )

    def load_feed(index: int) -> Feed:
        sample = np.asarray(load_values().reshape(shape)[batch_indices[index]])
        if not np.isfinite(sample).all():
            raise InputError(f"Sample {index} of {label} holds NaN or infinite values.")
        converted = np.array(sample, spec.dtype, order="C")
        if spec.dtype.kind != "f" and not np.array_equal(converted, sample):
            raise InputError(
                f"Sample {index} of {label} does not fit the {spec.dtype} input {spec}."
            )
        return {spec.name: converted}

    return Samples([str(index) for index in range(len(batch_indices))], load_feed)


def _matches_shape(shape: Sequence[int], expected_shape: Sequence[int | None]) -> bool:
    """Return whether `shape` equals `expected_shape`, in which None matches any size."""
    return len(shape) == len(expected_shape) and all(
        expected in (None, size) for size, expected in zip(shape, expected_shape, strict=True)
    )
