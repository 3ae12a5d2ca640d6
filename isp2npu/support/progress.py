"""Progress reporting to an optional listener. Without one, nothing is reported."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

type Listener = Callable[[str, int, int], None]
"""Called with the task's label, its number of completed items and its total."""

_listener: ContextVar[Listener | None] = ContextVar("progress", default=None)


@contextmanager
def listen(listener: Listener) -> Iterator[None]:
    """Send the progress of every `track` inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def track[Item](items: Iterable[Item], label: str, total: int) -> Iterator[Item]:
    """Yield `items`, and report progress under `label` before each item and after the last."""
    listener = _listener.get() or (lambda _label, _completed_count, _total: None)
    for completed_count, item in enumerate(items):
        listener(label, completed_count, total)
        yield item
    listener(label, total, total)
