"""Turns `train.minutes` into a number of updates, by timing some that change nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing
from math import inf
from time import monotonic

from seqloom.config import RunConfig
from seqloom.data.loader import Update
from seqloom.errors import SeqloomError
from seqloom.tracking.session import asked_mode
from seqloom.trainer.engine import Engine
from seqloom.trainer.schedule import first_dropout_epoch, with_steps
from seqloom.trainer.start import Start

_REHEARSAL_SHARE, _MOST_REHEARSAL_SECONDS, _LEAST_TIMED_UPDATES = 0.03, 60, 3
_EXIT_SECONDS, _WANDB_SECONDS = 0.5, 2  # to start the client, draw its picture and close it
_SAVED_PARAMETERS_PER_SECOND = 10**7


def fit_to_budget(engine: Engine, start: Start, began: float, beat: Callable[[], None]) -> RunConfig:
    """`began` is the time at which the command did. The main rank's clock decides."""
    config, ranks = start.config, engine.ranks
    train = config.train
    budget = 60 * ((train.minutes or 0) - start.budget.spent)
    # Dropout that starts late is timed apart, in one stretch each, since a change drops the CUDA graphs.
    shares = [1, 0] if train.dropout_epochs else [1]
    seconds = min(_REHEARSAL_SHARE * budget, _MOST_REHEARSAL_SECONDS) / len(shares)
    epochs: list[float] = []
    with engine.rehearsal(), closing(engine.updates(start.data, start.position)) as updates:

        def watched() -> Iterator[Update]:
            for update in updates:
                beat()
                epochs.append(start.data.progress(update.position)["train/epoch"])
                yield update

        update_seconds = [_seconds_per_update(engine, watched(), share, seconds) for share in shares]
    validation = start.validation.expected_seconds(start.predictor(engine.whole_model()), ranks)
    if train.ema:
        validation *= 2
    full = update_seconds[0] + validation / train.eval_every
    plain = update_seconds[-1] + validation / train.eval_every
    pace = (epochs[-1] - epochs[0]) / (len(epochs) - 1)
    before_dropout = max(0, first_dropout_epoch(config) - epochs[0]) / pace if pace > 0 else inf
    closing_seconds = _EXIT_SECONDS + _WANDB_SECONDS * (asked_mode(config) != "disabled")
    closing_seconds += engine.parameters / _SAVED_PARAMETERS_PER_SECOND
    validations = 1 + (train.average > 1) + start.validates_origin
    left = budget - (monotonic() - began) - validation * validations - closing_seconds

    early = min(left / plain, before_dropout)
    more = ranks.gather(int(early + (left - early * plain) / full))[0]
    if start.has_results:  # an extension keeps the warm-up, and comes after the updates that are paid for
        planned = max(start.step, train.steps) if start.budget.spent else start.step
        return config.with_settings("train", steps=planned + max(1, more), minutes=None)
    if more < 1:
        raise SeqloomError(
            f"train.minutes: starting, one update and validating take {(budget - left + plain) / 60:.2f} minutes"
        )
    return with_steps(config, start.step + more)


def _seconds_per_update(engine: Engine, updates: Iterator[Update], dropout_share: float, seconds: float) -> float:
    """Times updates for about `seconds`, but not those that record a CUDA graph, which the run does seldom."""
    engine.model.scale_dropout(dropout_share)
    times: list[float] = []
    while True:
        update, recordings, before = next(updates), engine.strategy.recordings, monotonic()
        enough = len(times) >= _LEAST_TIMED_UPDATES and sum(times[1:]) > seconds  # the first may compile
        stop = engine.step(1, update, stop=enough and engine.ranks.is_main).stop
        taken = monotonic() - before
        if not any(engine.ranks.gather(engine.strategy.recordings > recordings)):
            times.append(taken)
        if stop:
            # Early updates also build kernels and touch new memory, so the quicker ones tell of the rest.
            return sorted(times)[len(times) // 4]
