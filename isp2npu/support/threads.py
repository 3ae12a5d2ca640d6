"""The thread limit and thread pool shared by onnxruntime, torch, the emulator and decoding."""

import ctypes
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, islice, pairwise

from isp2npu.support.errors import InputError

_PREFETCH_PER_THREAD = 2
"""Items in flight per thread in `map_parallel`. More hide uneven run times, and use more memory."""

_thread_limit: ContextVar[int | None] = ContextVar("threads", default=None)
_thread_state = threading.local()


def get_thread_count() -> int:
    """Return the number of threads that the caller may use, which is 1 in a pool worker."""
    if getattr(_thread_state, "is_worker", False):
        return 1
    get_affinity = getattr(os, "sched_getaffinity", None)
    return _thread_limit.get() or (len(get_affinity(0)) if get_affinity else os.cpu_count()) or 1


@contextmanager
def limit_threads(threads: int | None) -> Iterator[None]:
    """Set the result of `get_thread_count` inside the block. None keeps the current limit."""
    if threads is not None and threads < 1:
        raise InputError(f"threads must be at least 1, not {threads}.")
    token = _thread_limit.set(threads or _thread_limit.get())
    try:
        yield
    finally:
        _thread_limit.reset(token)


@cache
def _get_pool(thread_count: int, _process_id: int) -> ThreadPoolExecutor:
    # Keyed by process, because a forked child inherits the pool but not its threads.
    return ThreadPoolExecutor(
        thread_count, initializer=setattr, initargs=(_thread_state, "is_worker", True)
    )


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item]
) -> Iterator[Result]:
    """Yield `function(item)` for each item in order, computed on the pool with bounded prefetch."""
    thread_count, items = get_thread_count(), iter(items)
    first_items = list(islice(items, 2))
    if thread_count == 1 or len(first_items) < 2:
        # A single item runs on the calling thread, where `function` can use the pool itself.
        yield from map(function, chain(first_items, items))
        return
    pending: deque[Future[Result]] = deque()
    for item in chain(first_items, items):
        pending.append(_get_pool(thread_count, os.getpid()).submit(function, item))
        if len(pending) > _PREFETCH_PER_THREAD * thread_count:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def run_partitioned(function: Callable[[int, int], None], length: int) -> None:
    """Split `range(length)` into one slice per thread, and call `function(start, stop)` on each."""
    thread_count = get_thread_count()
    first_slice, *other_slices = pairwise(
        length * index // thread_count for index in range(thread_count + 1)
    )
    futures = [
        _get_pool(thread_count, os.getpid()).submit(function, start, stop)
        for start, stop in other_slices
    ]
    function(*first_slice)
    for future in futures:
        future.result()


def release_heaps() -> None:
    """Return freed memory to the system. glibc otherwise keeps it in the freeing thread's arena."""
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
