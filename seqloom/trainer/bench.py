"""`seqloom bench`: times real updates, with the real loader and optimizer, and keeps nothing."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

from seqloom.config import RunConfig
from seqloom.data.loader import Update
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, TrainingData
from seqloom.data.store import Store, StoreWriter
from seqloom.model.transformer import Transformer
from seqloom.tasks import TranslationTask
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Engine, resolve_hardware
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.engine.step_queue import StepQueue
from seqloom.trainer.loader import Loader
from seqloom.trainer.meters import Meters
from seqloom.trainer.plan.experiment import prepare_experiment
from seqloom.trainer.trial import Workload, run_trial
from seqloom.utils.console import say

LEARNING_RATE = 1e-6  # so small that nothing diverges

_RANDOM_PAIRS = 20_000


def bench(config: RunConfig, seconds: float) -> dict[str, float] | None:
    """Warms up for `seconds`, then measures for as long. Only the main rank returns the figures."""
    with training(config) as (engine, updates):
        _train(engine, updates, 0)  # compilation must not use up the warm-up
        _train(engine, updates, seconds)
        speed = _train(engine, updates, seconds)
    figures = {name: speed[f"speed/{name}"] for name in ("tokens_per_s", "mfu", "peak_memory_mb")}
    return figures if engine.ranks.is_main else None


@contextmanager
def training(config: RunConfig) -> Iterator[tuple[Engine, Iterator[Update]]]:
    """An engine and its endless updates, as a run would have them."""
    ranks = Ranks(config.hardware)
    with ranks.together(), ExitStack() as exit_stack:
        workload, data = prepare_workload(config, ranks, exit_stack)
        hardware = resolve_hardware(workload.config, ranks)
        if hardware.settings.trial:
            hardware, _, report = run_trial(workload, hardware, ranks)
            ranks.on_main(lambda: say(str(report)))
        ranks.on_main(lambda: say(describe(hardware, ranks)))
        engine = Engine(ranks, workload.config, hardware, workload.build_model, exit_stack, workload.weights)
        loader = Loader(workload.config, hardware, ranks, workload.start_id)
        yield engine, exit_stack.enter_context(closing(loader.updates(data, Position())))


def prepare_workload(config: RunConfig, ranks: Ranks, exit_stack: ExitStack) -> tuple[Workload, TrainingData]:
    """The config's model on its corpus, or on random tokens if it has none. All ranks call this."""
    scratch = ranks.on_main(lambda: Path(exit_stack.enter_context(TemporaryDirectory())))
    if config.data.train or config.model.init or config.task != TranslationTask.name:
        cached = config.with_settings("data", cache=config.data.cache or scratch)
        experiment = ranks.on_main(lambda: prepare_experiment(cached)[0])
        return experiment.workload(), experiment.data

    config = TranslationTask.resolve_config(config)
    data = ranks.on_main(lambda: _random_tokens(config, scratch))
    typical, longest = Workload.sample(data, config.seed)
    build_model = partial(Transformer, config.model, config.data.vocab_size, config.data.max_length)
    return Workload(config=config, build_model=build_model, start_id=0, typical=typical, longest=longest), data


def _random_tokens(config: RunConfig, folder: Path) -> Store:
    say("No data.train: timing random tokens, about 30 to a sentence")
    random = np.random.default_rng(0)
    drawn = random.gamma(3, 10, (_RANDOM_PAIRS, 1)) * random.normal(1, 0.12, (_RANDOM_PAIRS, 2))
    lengths = drawn.clip(2, config.data.max_length).astype(int)
    tokens = random.integers(1, config.data.vocab_size, int(lengths.sum()))
    with StoreWriter(folder, 1, "int32") as writer:
        writer.add(0, Pairs.of(tokens, lengths))
        writer.finish()
    return Store(folder)


def _train(engine: Engine, updates: Iterator[Update], seconds: float) -> dict[str, float]:
    meters = Meters(engine, first_step=0, last_step=1)
    began = perf_counter()
    queue = StepQueue(engine)
    for update in meters.watching(updates):
        queue.push(1, update, LEARNING_RATE, stop=perf_counter() - began >= seconds)
        if queue.is_stopping:
            break
    return meters.read(1)
