"""Turns `train.minutes` into a number of updates, by timing some that change nothing."""

from collections.abc import Callable
from contextlib import closing
from time import monotonic

from seqloom.config import RunConfig
from seqloom.errors import SeqloomError
from seqloom.tracking.session import asked_mode
from seqloom.trainer.engine import Engine
from seqloom.trainer.schedule import with_steps
from seqloom.trainer.start import Start

_TRIAL_SHARE, _MOST_TRIAL_SECONDS, _LEAST_TRIALS = 0.03, 60, 4
_EXIT_SECONDS, _WANDB_SECONDS = 0.5, 2  # to start the client, draw its picture and close it
_SAVED_PARAMETERS_PER_SECOND = 10**7


def fit_to_budget(engine: Engine, start: Start, began: float, beat: Callable[[], None]) -> RunConfig:
    """`began` is the time at which the command did. The main rank's clock decides."""
    config, ranks = start.config, engine.ranks
    train, budget = config.train, 60 * (config.train.minutes or 0)
    times: list[float] = []
    with engine.rehearsal(), closing(engine.updates(start.data, start.position)) as updates:
        for update in updates:
            beat()
            before = monotonic()
            # The first update compiles, and does not count.
            enough = len(times) >= _LEAST_TRIALS and sum(times[1:]) > min(_TRIAL_SHARE * budget, _MOST_TRIAL_SECONDS)
            stop = engine.step(1, update, stop=enough and ranks.is_main).stop
            times.append(monotonic() - before)
            if stop:
                break
    validation = start.validation.expected_seconds(engine.whole_model(), ranks) * (2 if train.ema else 1)
    # Early updates also build kernels and touch new memory, so the quicker ones tell of the rest.
    each = sorted(times)[len(times) // 4] + validation / train.eval_every
    closing_seconds = _EXIT_SECONDS + _WANDB_SECONDS * (asked_mode(config) != "disabled")
    closing_seconds += engine.parameters / _SAVED_PARAMETERS_PER_SECOND
    left = budget - (monotonic() - began) - validation * (1 + (train.average > 1)) - closing_seconds

    more = ranks.gather(int(left / each))[0]
    if more < 1:
        raise SeqloomError(
            f"train.minutes: starting, one update and validating take {(budget - left + each) / 60:.2f} minutes"
        )
    return with_steps(config, start.step + more)
