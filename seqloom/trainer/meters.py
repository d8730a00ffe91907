"""The `speed/` metrics: how fast a run goes, and where its time is lost."""

import re
from collections.abc import Iterator
from functools import cached_property
from statistics import fmean
from time import perf_counter

import torch

from seqloom.data.loader import Update
from seqloom.device import backend_of
from seqloom.trainer.engine import Engine

_PEAK_SECONDS = 0.05


class Meters:
    """Each figure covers the updates since the last `restart`."""

    def __init__(self, engine: Engine, first_step: int = 0) -> None:
        self.engine, self._first_step, self._began = engine, first_step, perf_counter()
        self.restart()

    def restart(self) -> None:
        self._since, self._waited = _clock(self.engine.ranks.device), 0.0
        self._source_tokens = self._tokens = self._places = 0
        self.engine.forward_clock.read()

    def watching(self, updates: Iterator[Update]) -> Iterator[Update]:
        while True:
            began = perf_counter()
            update = next(updates)
            self._waited += perf_counter() - began
            self._source_tokens += update.source_tokens
            self._tokens += update.tokens
            self._places += sum(len(batch.source.ids) + len(batch.labels) for batch in update.batches.values())
            yield update

    def read(self, step: int) -> dict[str, float]:
        """All ranks call this."""
        ranks = self.engine.ranks
        seconds = _clock(ranks.device) - self._since
        # Later in an update ranks wait for each other, so only the time up to the loss tells them apart.
        mine = self._waited, self._waited + self.engine.forward_clock.read(), self._places
        peak_memory = backend_of(ranks.device).peak_memory(ranks.device)
        waited, own_time, places, memory, peaks = zip(*ranks.gather((*mine, peak_memory, self._peak)), strict=True)
        steps_left = self.engine.config.train.steps - step
        return {
            "speed/tokens_per_s": self._tokens / seconds,
            "speed/mfu": self._flops() / seconds / sum(peaks),
            "speed/fill_rate": (self._source_tokens + self._tokens) / sum(places),
            "speed/data_wait": max(waited) / seconds,
            "speed/slowest_rank": own_time.index(max(own_time)),
            "speed/slowest_rank_lag": max(own_time) / fmean(own_time) - 1,
            "speed/peak_memory_mb": max(memory) / 2**20,
            "speed/eta_s": (perf_counter() - self._began) / (step - self._first_step) * steps_left,
        }

    def _flops(self) -> float:
        """Six for each weight that a token is multiplied by. Attention scores and the optimizer do not count."""
        engine = self.engine
        flops = 6 * engine.model.vocab_size * engine.config.model.d_model * self._tokens
        for shard in engine.strategy.shards:
            if ".layers." in shard.name and len(shard.shape) == 2:
                reads_source = re.search(r"^encoder|cross_attention\.(key|value)", shard.name)
                flops += 6 * shard.shape.numel() * (self._source_tokens if reads_source else self._tokens)
        return flops

    @cached_property
    def _peak(self) -> float:
        device, dtype = self.engine.ranks.device, self.engine.hardware.dtype
        return backend_of(device).rated_flops(device, dtype) or matmul_peak(device, dtype)


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOPs per second, at best."""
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
