"""Turns `train.minutes` into a number of updates, by timing some that change nothing."""

from collections.abc import Callable
from contextlib import closing
from math import inf
from time import monotonic

from seqloom.config import RunConfig
from seqloom.errors import SeqloomError
from seqloom.tracking.session import asked_mode
from seqloom.trainer.engine import Engine
from seqloom.trainer.schedule import first_dropout_epoch, with_steps
from seqloom.trainer.start import Start

_TRIAL_SHARE, _MOST_TRIAL_SECONDS, _LEAST_TRIALS = 0.03, 60, 5
_EXIT_SECONDS, _WANDB_SECONDS = 0.5, 2  # to start the client, draw its picture and close it
_SAVED_PARAMETERS_PER_SECOND = 10**7


def fit_to_budget(engine: Engine, start: Start, began: float, beat: Callable[[], None]) -> RunConfig:
    """`began` is the time at which the command did. The main rank's clock decides."""
    config, ranks = start.config, engine.ranks
    train, budget = config.train, 60 * (config.train.minutes or 0)
    times, epochs = _rehearse(engine, start, min(_TRIAL_SHARE * budget, _MOST_TRIAL_SECONDS), beat)
    validation = start.validation.expected_seconds(start.predictor(engine.whole_model()), ranks) * (
        2 if train.ema else 1
    )
    # Early updates also build kernels and touch new memory, so the quicker ones tell of the rest.
    full, plain = (sorted(part)[len(part) // 4] + validation / train.eval_every for part in (times[::2], times[1::2]))
    pace = (epochs[-1] - epochs[0]) / (len(epochs) - 1)
    before_dropout = max(0, first_dropout_epoch(config) - epochs[0]) / pace if pace > 0 else inf
    closing_seconds = _EXIT_SECONDS + _WANDB_SECONDS * (asked_mode(config) != "disabled")
    closing_seconds += engine.parameters / _SAVED_PARAMETERS_PER_SECOND
    left = budget - (monotonic() - began) - validation * (1 + (train.average > 1)) - closing_seconds

    early = min(left / plain, before_dropout)
    more = ranks.gather(int(early + (left - early * plain) / full))[0]
    if more < 1:
        raise SeqloomError(
            f"train.minutes: starting, one update and validating take {(budget - left + plain) / 60:.2f} minutes"
        )
    return with_steps(config, start.step + more)


def _rehearse(
    engine: Engine, start: Start, seconds: float, beat: Callable[[], None]
) -> tuple[list[float], list[float]]:
    """Each update's seconds and epoch. If dropout is to start late, every second update is without it."""
    times: list[float] = []
    epochs = []
    with engine.rehearsal(), closing(engine.updates(start.data, start.position)) as updates:
        for update in updates:
            beat()
            engine.model.scale_dropout(0 if len(times) % 2 and engine.config.train.dropout_epochs else 1)
            enough = len(times) >= _LEAST_TRIALS and sum(times[2:]) > seconds  # the first ones compile
            before = monotonic()
            stop = engine.step(1, update, stop=enough and engine.ranks.is_main).stop
            times.append(monotonic() - before)
            epochs.append(start.data.progress(update.position)["train/epoch"])
            if stop:
                break
    return times, epochs
