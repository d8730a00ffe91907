"""Times real updates, with the real loader and optimizer, and keeps nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from seqloom.batch import EOS, UNK
from seqloom.config import DataConfig, ModelConfig, RunConfig
from seqloom.console import say
from seqloom.data.loader import Update
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, TrainingData
from seqloom.data.store import Store, StoreWriter
from seqloom.inference.translator import Translator
from seqloom.model.transformer import Transformer
from seqloom.trainer.dry_run import DryRun
from seqloom.trainer.engine import Engine, Hardware, Ranks, resolve_hardware
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.engine.trial import Workload, run_trial
from seqloom.trainer.meters import Meters


def bench(config: RunConfig, seconds: float) -> dict[str, float] | None:
    """Warm up for `seconds`, then measure for as long. Only the main rank returns the figures."""
    with training(config) as (engine, updates):
        _train(engine, updates, 0)  # compilation must not use up the warm-up
        _train(engine, updates, seconds)
        speed = _train(engine, updates, seconds)
    figures = {name: speed[f"speed/{name}"] for name in ("tokens_per_s", "mfu", "peak_memory_mb")}
    return figures if engine.ranks.is_main else None


@contextmanager
def training(config: RunConfig) -> Iterator[tuple[Engine, Iterator[Update]]]:
    ranks = Ranks(config.hardware)
    with ranks.together(), ExitStack() as until_done:
        hardware, workload, data = _begin(config, ranks, until_done)
        engine = Engine(ranks, workload.config, hardware, workload.build, until_done, workload.weights)
        yield engine, until_done.enter_context(closing(engine.updates(data, Position())))


def _begin(config: RunConfig, ranks: Ranks, until_done: ExitStack) -> tuple[Hardware, Workload, TrainingData]:
    job = ranks.on_main(lambda: prepare_job(config, until_done))
    hardware, workload = resolve_hardware(job.config, ranks), job.workload()
    if hardware.settings.trial:
        hardware, _, report = run_trial(workload, hardware, ranks)
        ranks.on_main(lambda: say(str(report)))
    ranks.on_main(lambda: say(describe(hardware, ranks)))
    return hardware, workload, job.data


@dataclass(frozen=True)
class RandomTokens:
    """Stands in for a `DryRun` where there is no corpus."""

    config: RunConfig
    data: TrainingData

    def workload(self) -> Workload:
        build = partial(_for_random_tokens, self.config.data)
        return Workload(self.config, build, *Workload.sample(self.data, self.config.seed))


def prepare_job(run: RunConfig, until: ExitStack) -> DryRun | RandomTokens:
    scratch, config = Path(until.enter_context(TemporaryDirectory())), run.data
    if config.train or run.model.init or run.task != "translate":
        return DryRun.of(run.with_settings("data", cache=config.cache or scratch))[0]
    say("No data.train: timing random tokens, about 30 to a sentence")
    random = np.random.default_rng(0)
    drawn = random.gamma(3, 10, (20_000, 1)) * random.normal(1, 0.12, (20_000, 2))
    lengths = drawn.clip(2, config.max_length).astype(int)
    tokens = random.integers(UNK + 1, config.vocab_size, int(lengths.sum()))
    tokens[np.cumsum(lengths) - 1] = EOS
    with StoreWriter(scratch, 1, "int32") as writer:
        writer.add(0, Pairs.of(tokens, lengths))
        writer.finish()
    return RandomTokens(Translator.settle(run), Store(scratch))


def _for_random_tokens(data: DataConfig, model: ModelConfig, seed: int) -> Transformer:
    return Transformer(model, data.vocab_size, data.max_length, seed)


def _train(engine: Engine, updates: Iterator[Update], seconds: float) -> dict[str, float]:
    meters, began = Meters(engine), perf_counter()
    for update in meters.watching(updates):
        if engine.step(1, update, stop=perf_counter() - began >= seconds).stop:
            break
    return meters.read(1)
