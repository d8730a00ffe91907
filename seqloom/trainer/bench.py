"""Times real updates, with the real loader and optimizer, and keeps nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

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
from seqloom.trainer.meters import Meters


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
        speed = _train(engine, updates, seconds)
    figures = {name: speed[f"speed/{name}"] for name in ("tokens_per_s", "mfu", "peak_memory_mb")}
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


def _train(engine: Engine, updates: Iterator[Update], seconds: float) -> dict[str, float]:
    meters, began = Meters(engine), perf_counter()
    for update in meters.watching(updates):
        if engine.step(1, update, stop=perf_counter() - began >= seconds).stop:
            break
    return meters.read(1)
