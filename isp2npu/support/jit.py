"""The decorator for all numba kernels."""

from collections.abc import Callable
from typing import Any

from numba import njit


def jit_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return `numba.njit(nogil=True, **options)`, with a disk cache where one is writable.

    numba tries `NUMBA_CACHE_DIR`, the package's `__pycache__` and the user's cache directory. If
    none is writable, each process compiles the kernels again. A shared temporary directory is no
    substitute: numba unpickles its cache, so whoever can write there could run code here.
    """

    def compile_kernel(function: Callable[..., Any]) -> Any:
        try:
            return njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # numba's "no locator available".
            return njit(nogil=True, **options)(function)

    return compile_kernel
