"""Times work on a device without waiting for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from seqloom.device import backend_of


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._backend = backend_of(device)
        self._laps: list[Callable[[], float]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        stop = self._backend.start_timer()
        yield
        self._laps.append(stop())

    def read(self) -> float:
        """The seconds since the last reading. The device must have finished that work."""
        seconds = sum(lap() for lap in self._laps)
        self._laps.clear()
        return seconds
