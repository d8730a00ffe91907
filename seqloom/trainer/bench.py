"""Times real updates, with the real loader and optimizer, and keeps nothing."""

import re
import resource
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import torch

from seqloom.batch import EOS, UNK
from seqloom.config import DataConfig, RunConfig
from seqloom.console import say
from seqloom.data.loader import Update
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, TrainingData
from seqloom.data.prepare import prepare
from seqloom.data.store import Store, StoreWriter
from seqloom.data.survey import survey
from seqloom.trainer.engine import Engine, Ranks, resolve_hardware
from seqloom.trainer.engine.hardware import describe


def bench(config: RunConfig, seconds: float) -> dict[str, float] | None:
    """Warm up for `seconds`, then measure for as long. Only the main rank returns the figures."""
    ranks = Ranks(config.hardware.hang_minutes)
    with ranks.together(), ExitStack() as until_done:
        hardware = resolve_hardware(config, ranks)
        data, vocab_sizes = ranks.on_main(lambda: _prepare(config.data, until_done))
        ranks.on_main(lambda: say(describe(hardware, ranks)))
        engine = Engine(ranks, config, hardware, vocab_sizes, until_done)
        updates = until_done.enter_context(closing(engine.updates(data, Position())))
        _train(engine, updates, 0)  # compilation must not use up the warm-up
        _train(engine, updates, seconds)
        source_rate, target_rate = _train(engine, updates, seconds)
    memory = max(ranks.gather(_peak_memory(ranks.device)))
    peak = sum(ranks.gather(_matmul_peak(ranks.device, hardware.dtype)))
    figures = {
        "tokens_per_s": target_rate,
        "mfu": _flops(engine, source_rate, target_rate) / peak,
        "peak_memory_mb": memory / 2**20,
    }
    return figures if ranks.is_main else None


def _prepare(config: DataConfig, until: ExitStack) -> tuple[TrainingData, tuple[int, int | None]]:
    scratch = Path(until.enter_context(TemporaryDirectory()))
    if config.train:
        cache = config.cache or scratch
        prepared = prepare(survey(config, cache), config, cache)
        return prepared.data, prepared.vocabulary.sizes
    say("No data.train: timing random tokens, about 30 to a sentence")
    random = np.random.default_rng(0)
    lengths = random.gamma(3, 10, (20_000, 1)) * random.normal(1, 0.12, (20_000, 2))
    lengths = lengths.clip(2, config.max_length).astype(int)
    tokens = random.integers(UNK + 1, config.vocab_size, lengths.sum())
    tokens[np.cumsum(lengths) - 1] = EOS
    with StoreWriter(scratch, 1, config.vocab_size) as writer:
        writer.add(0, Pairs.of(tokens, lengths))
        writer.finish()
    return Store(scratch), (config.vocab_size, None)


def _train(engine: Engine, updates: Iterator[Update], seconds: float) -> tuple[float, float]:
    """Source and target tokens per second."""
    began, source_tokens, tokens = _clock(engine.ranks.device), 0, 0
    for update in updates:
        source_tokens, tokens = source_tokens + update.source_tokens, tokens + update.tokens
        if engine.step(1, update, stop=perf_counter() - began >= seconds).stop:
            break
    elapsed = _clock(engine.ranks.device) - began
    return source_tokens / elapsed, tokens / elapsed


def _flops(engine: Engine, source_tokens: float, target_tokens: float) -> float:
    """Six for each weight that a token is multiplied by. Attention scores and the optimizer do not count."""
    flops = 6 * engine.model.vocab_size * engine.config.model.d_model * target_tokens
    for shard in engine.strategy.shards:
        if ".layers." in shard.name and len(shard.shape) == 2:
            reads_source = re.search(r"^encoder|cross_attention\.(key|value)", shard.name)
            flops += 6 * shard.shape.numel() * (source_tokens if reads_source else target_tokens)
    return flops


def _matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    size = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    fastest, deadline = float("inf"), perf_counter() + 0.5
    while (began := _clock(device)) < deadline:
        torch.mm(matrix, matrix.T)
        fastest = min(fastest, _clock(device) - began)
    return 2 * size**3 / fastest


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return perf_counter()
