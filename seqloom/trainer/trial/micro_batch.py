"""Finds the micro-batch size: a safe one for timing a candidate, and the largest that fits for the winner."""

from collections.abc import Callable
from contextlib import suppress
from math import ceil

import torch

from seqloom.device import backend_of
from seqloom.trainer.engine.hardware import Hardware, calculated_micro_tokens
from seqloom.trainer.engine.memory import validates_a_copy
from seqloom.trainer.trial.measure import Measurer
from seqloom.trainer.trial.worker import Failure, Worker
from seqloom.trainer.trial.workload import Workload

_GROWTH = 1.2  # of the gradient accumulation, from one size to the next
_BACKOFF = 0.7  # of the size, after running out of memory. Each time costs a new child process


class MicroBatchProbe:
    def __init__(self, workload: Workload, hardware: Hardware, ranks: int, worker: Worker, timeout: float) -> None:
        self._workload = workload
        self._hardware = hardware
        self._worker = worker
        self._timeout = timeout
        self._calculated = calculated_micro_tokens(workload.config, hardware.settings, ranks, hardware.memory)
        self._sizes = self._sizes_to_try(ranks)

    def __str__(self) -> str:
        """What the largest size depends on, beside the trial's key and the candidate."""
        workload = self._workload
        copies = validates_a_copy(workload.config, self._hardware.settings)
        validation = "of a copy" if copies else "in place"
        if workload.validate is None:
            validation = "none"
        return f"up to {self._sizes[0]}, longest pair {workload.longest_pair}, validation {validation}"

    def tokens_per_second(self) -> float:
        return self._first_that_fits(Measurer.tokens_per_second)[1]

    def largest_size(self) -> int:
        """Starts at the calculated size. If that fits, it climbs until one does not."""
        size, _ = self._first_that_fits(Measurer.probe_memory)
        if size == self._likely_sizes()[0]:
            with suppress(Failure):
                for larger in reversed(self._sizes[: self._sizes.index(size)]):
                    self._call(Measurer.probe_memory, larger)
                    size = larger
        return size

    def _first_that_fits[T](self, method: Callable[[Measurer, Hardware], T]) -> tuple[int, T]:
        sizes = self._likely_sizes()
        while True:
            try:
                return sizes[0], self._call(method, sizes[0])
            except Failure as failure:
                sizes = [size for size in sizes if size <= _BACKOFF * sizes[0]]
                if not (failure.out_of_memory and sizes):
                    raise

    def _call[T](self, method: Callable[[Measurer, Hardware], T], size: int) -> T:
        return self._worker.call(method, self._hardware.with_settings(micro_tokens=size), self._timeout)

    def _sizes_to_try(self, ranks: int) -> list[int]:
        """The sizes that split a rank's share of an update into 1, 2, 3 and more micro-batches."""
        if self._hardware.asked.micro_tokens != "auto":
            return [self._hardware.asked.micro_tokens]
        most = self._workload.max_micro_tokens(ranks)
        if not backend_of(torch.device(self._hardware.settings.device)).is_accelerator:  # a larger one is no faster
            most = min(most, self._calculated)
        sizes = [most]
        parts = 2
        while most // parts >= self._workload.longest_pair:
            sizes.append(most // parts)
            parts = ceil(_GROWTH * parts)
        return sizes

    def _likely_sizes(self) -> list[int]:
        """The sizes that should fit by calculation, or else the smallest."""
        return [size for size in self._sizes if size <= self._calculated] or self._sizes[-1:]
