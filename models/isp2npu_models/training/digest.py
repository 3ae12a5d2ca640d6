"""Content digests, by which a checkpoint recognizes the inputs of its training run."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import numpy as np
from torch import Tensor

from isp2npu.executor import to_array


def compute_digest(value: Any) -> str:
    """Return the SHA-256 digest of nested containers of arrays, tensors, bytes and plain values.

    An iterable is consumed one item at a time. A function counts by its name alone.
    """
    digest = sha256()
    if isinstance(value, Tensor):
        value = to_array(value)
    if isinstance(value, bytes):
        digest.update(value)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        digest.update(f"{value.dtype}{value.shape}".encode())
        digest.update(value.tobytes())
    elif isinstance(value, Mapping | set | frozenset):
        items = value.items() if isinstance(value, Mapping) else value
        digest.update("".join(sorted(map(compute_digest, items))).encode())
    elif isinstance(value, Iterable) and not isinstance(value, str):
        for item in value:
            digest.update(compute_digest(item).encode())
    elif callable(value):
        digest.update(getattr(value, "__qualname__", type(value).__qualname__).encode())
    elif hasattr(value, "__dict__"):
        return compute_digest(vars(value))
    else:
        digest.update(repr(value).encode())
    return digest.hexdigest()
