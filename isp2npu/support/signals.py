"""Cleanup when the process is terminated by a signal."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


@contextmanager
def unwind_on_termination() -> Iterator[None]:
    """Make SIGTERM and SIGHUP unwind the block as Ctrl-C does, and then terminate the process.

    By default these signals skip `finally` clauses, which leaks temporary files. A signal
    that the application handles or ignores is not changed, and only the main thread can handle any.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    handled_signals = [
        number
        for number in _SIGNALS
        if is_main_thread and signal.getsignal(number) is signal.SIG_DFL
    ]
    received_signals: list[int] = []

    def raise_interrupt(number: int, _frame: object) -> None:
        received_signals.append(number)
        raise KeyboardInterrupt

    try:
        for number in handled_signals:
            signal.signal(number, raise_interrupt)
        yield
    finally:
        for number in handled_signals:
            signal.signal(number, signal.SIG_DFL)
        if received_signals:
            signal.raise_signal(received_signals[0])
