"""Turns Ctrl-C, SIGTERM and SIGUSR1 into a request to save and stop after the current update."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[list[int]]:
    """Yields the signals received so far. Repeats change nothing: launchers and SLURM send them twice."""
    received: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # type: ignore[assignment]  # Python lets no other thread handle signals
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
