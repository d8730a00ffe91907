"""Times work on a device without waiting for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._on_gpu, self._seconds = device.type == "cuda", 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._on_gpu:
            start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            stop.record()
            self._events.append((start, stop))
        else:
            began = perf_counter()
            yield
            self._seconds += perf_counter() - began

    def read(self) -> float:
        """The seconds since the last reading. The device must have finished that work."""
        seconds = self._seconds + sum(start.elapsed_time(stop) for start, stop in self._events) / 1000
        self._seconds, self._events = 0.0, []
        return seconds
