"""The `speed/` metrics: how fast a run goes, and where its time is lost."""

from collections.abc import Iterator
from functools import cached_property
from statistics import fmean
from time import perf_counter
from typing import NamedTuple

import torch

from seqloom.data.loader import Update
from seqloom.device import backend_of
from seqloom.trainer.engine import Engine

_PEAK_SECONDS = 0.05


class _RankReading(NamedTuple):
    data_seconds: float  # spent waiting for the loader
    own_seconds: float  # those and the forward passes. Later in an update, ranks wait for each other
    tokens_with_filler: int
    peak_memory: int
    peak_flops: float


class Meters:
    """Measures throughput, MFU and waiting. Each figure covers the updates since the last `restart`."""

    def __init__(self, engine: Engine, first_step: int, last_step: int) -> None:
        self._engine = engine
        self._first_step = first_step
        self._last_step = last_step
        self._began = perf_counter()
        self.restart()

    def restart(self) -> None:
        self._since = _clock(self._engine.ranks.device)
        self._data_seconds = 0.0
        self._source_tokens = 0
        self._target_tokens = 0
        self._tokens_with_filler = 0
        self._engine.forward_clock.read()

    def watching(self, updates: Iterator[Update]) -> Iterator[Update]:
        """Passes the updates on, and counts them."""
        while True:
            began = perf_counter()
            update = next(updates)
            self._data_seconds += perf_counter() - began
            self._source_tokens += update.source_tokens
            self._target_tokens += update.tokens
            for batch in update.batches.values():
                self._tokens_with_filler += len(batch.source.ids) + len(batch.labels)
            yield update

    def read(self, step: int) -> dict[str, float]:
        """All ranks call this."""
        engine = self._engine
        device = engine.ranks.device
        seconds = _clock(device) - self._since
        own = _RankReading(
            data_seconds=self._data_seconds,
            own_seconds=self._data_seconds + engine.forward_clock.read(),
            tokens_with_filler=self._tokens_with_filler,
            peak_memory=backend_of(device).peak_memory(device),
            peak_flops=self._peak_flops,
        )
        readings = engine.ranks.gather(own)
        own_seconds = [each.own_seconds for each in readings]
        flops = engine.model.training_flops(self._source_tokens, self._target_tokens)
        real_tokens = self._source_tokens + self._target_tokens
        seconds_per_step = (perf_counter() - self._began) / (step - self._first_step)
        return {
            "speed/tokens_per_s": self._target_tokens / seconds,
            "speed/mfu": flops / seconds / sum(each.peak_flops for each in readings),
            "speed/fill_rate": real_tokens / sum(each.tokens_with_filler for each in readings),
            "speed/data_wait": max(each.data_seconds for each in readings) / seconds,
            "speed/slowest_rank": own_seconds.index(max(own_seconds)),
            "speed/slowest_rank_lag": max(own_seconds) / fmean(own_seconds) - 1,
            "speed/peak_memory_mb": max(each.peak_memory for each in readings) / 2**20,
            "speed/eta_s": seconds_per_step * (self._last_step - step),
        }

    @cached_property
    def _peak_flops(self) -> float:
        device = self._engine.ranks.device
        dtype = self._engine.hardware.dtype
        return backend_of(device).rated_flops(device, dtype) or matmul_peak(device, dtype)


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """The FLOPs per second of a large matmul, at best."""
    size = backend_of(device).matmul_size
    matrix = torch.randn(size, size, device=device, dtype=dtype, generator=torch.Generator(device))
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < _PEAK_SECONDS:
        began = _clock(device)
        torch.mm(matrix, matrix.T)
        times.append(_clock(device) - began)
    return 2 * size**3 / min(times)


def _clock(device: torch.device) -> float:
    backend_of(device).synchronize(device)
    return perf_counter()
