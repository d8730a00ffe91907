"""Turns `train.minutes` into a number of updates, by timing some that change nothing."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from math import inf
from time import monotonic

from seqloom.config import RunConfig
from seqloom.data.loader import Update
from seqloom.tracking.wandb.session import asked_mode
from seqloom.trainer.checkpoint.record import RunRecord
from seqloom.trainer.engine import Engine
from seqloom.trainer.engine.step_queue import StepQueue
from seqloom.trainer.plan.run_plan import RunPlan
from seqloom.trainer.schedule import first_dropout_epoch, with_steps
from seqloom.utils.errors import SeqloomError

_TIMING_SHARE = 0.03  # of the budget
_MAX_TIMING_SECONDS = 60
_MIN_TIMED_UPDATES = 3
_EXIT_SECONDS = 0.5
_WANDB_SECONDS = 2  # to start the client, draw its picture and close it
_SAVED_PARAMETERS_PER_SECOND = 10**7


def with_recorded_budget(asked: RunConfig, previous: RunRecord) -> RunConfig:
    """`asked` with the warm-up and steps of the run so far. `train.minutes` stays only if it asks for more time."""
    config = with_steps(asked, previous.first_steps) if previous.first_steps else asked
    minutes = asked.train.minutes
    if minutes is None:
        return config.with_settings("train", steps=asked.train.steps)
    asks_for_more = minutes > (previous.minutes or 0)
    return config.with_settings("train", steps=previous.config.train.steps, minutes=minutes if asks_for_more else None)


def fit_to_budget(plan: RunPlan, engine: Engine, start_time: float, heartbeat: Callable[[], None]) -> RunPlan:
    """A plan with `train.steps` in place of `train.minutes`. The command began at `start_time`."""
    config = plan.config
    record = plan.record
    more_steps = _affordable_steps(plan, engine, start_time, heartbeat)
    if plan.has_results:  # an extension keeps the warm-up, and comes after the updates that are paid for
        paid_steps = max(plan.start.step, config.train.steps) if record.minutes else plan.start.step
        fitted = config.with_settings("train", steps=paid_steps + max(1, more_steps), minutes=None)
        first_steps = record.first_steps
    else:
        fitted = with_steps(config, plan.start.step + more_steps)
        first_steps = fitted.train.steps
    recorded_config = fitted.model_copy(update={"hardware": record.config.hardware})
    record = replace(record, config=recorded_config, minutes=config.train.minutes, first_steps=first_steps)
    return replace(plan, experiment=plan.experiment.with_config(fitted), record=record)


def _affordable_steps(plan: RunPlan, engine: Engine, start_time: float, heartbeat: Callable[[], None]) -> int:
    """How many updates fit what is left of the budget, by the main rank's clock."""
    config = plan.config
    train = config.train
    data = plan.experiment.data
    budget = 60 * ((train.minutes or 0) - (plan.record.minutes or 0))

    # Updates with and without dropout are timed in one stretch each, since a change drops the CUDA graphs.
    dropout_scales = [1, 0] if train.dropout_epochs else [1]
    timing_seconds = min(_TIMING_SHARE * budget, _MAX_TIMING_SECONDS) / len(dropout_scales)
    epochs: list[float] = []
    with closing(plan.loader(engine.ranks).updates(data, plan.start.position)) as updates:

        def watched() -> Iterator[Update]:
            for update in updates:
                heartbeat()
                epochs.append(data.progress(update.position)["train/epoch"])
                yield update

        update_seconds = [_seconds_per_update(engine, watched(), scale, timing_seconds) for scale in dropout_scales]
    engine.reset_optimizer()

    trained = plan.experiment.trained(engine.whole_model(), plan.length_stats)
    validation_seconds = plan.validation.expected_seconds(trained, engine.ranks) * (2 if train.ema else 1)
    with_dropout = update_seconds[0] + validation_seconds / train.eval_every
    without_dropout = update_seconds[-1] + validation_seconds / train.eval_every

    fixed_seconds = validation_seconds + _EXIT_SECONDS + engine.parameters / _SAVED_PARAMETERS_PER_SECOND
    if train.average > 1:
        fixed_seconds += validation_seconds
    if plan.validates_initial_model:
        fixed_seconds += validation_seconds
    if asked_mode(config) != "disabled":
        fixed_seconds += _WANDB_SECONDS
    seconds_left = budget - (monotonic() - start_time) - fixed_seconds

    epochs_per_update = (epochs[-1] - epochs[0]) / (len(epochs) - 1)
    epochs_before_dropout = max(0, first_dropout_epoch(config) - epochs[0])
    steps_before_dropout = epochs_before_dropout / epochs_per_update if epochs_per_update > 0 else inf
    early_steps = min(seconds_left / without_dropout, steps_before_dropout)
    later_steps = (seconds_left - early_steps * without_dropout) / with_dropout
    steps = engine.ranks.gather(int(early_steps + later_steps))[0]
    if steps < 1 and not plan.has_results:
        minutes = (budget - seconds_left + without_dropout) / 60
        raise SeqloomError(f"train.minutes: starting, one update and validating take {minutes:.2f} minutes")
    return steps


def _seconds_per_update(engine: Engine, updates: Iterator[Update], dropout_scale: float, seconds: float) -> float:
    """Times updates for about `seconds`, but not those that capture a CUDA graph, which the run does seldom."""
    engine.model.scale_dropout(dropout_scale)
    queue = StepQueue(engine)
    times: list[float] = []
    while True:
        update = next(updates)
        captures_before = engine.strategy.graph_captures
        has_enough = len(times) >= _MIN_TIMED_UPDATES and sum(times[1:]) > seconds  # the first may compile
        began = monotonic()
        results = queue.push(1, update, lr=0.0, stop=has_enough and engine.ranks.is_main)
        taken = monotonic() - began
        has_captured = any(engine.ranks.gather(engine.strategy.graph_captures > captures_before))
        if results and not has_captured and not queue.is_stopping:
            times.append(taken)
        if queue.is_stopping:
            # Early updates also build kernels and touch new memory, so the quicker ones tell of the rest.
            return sorted(times)[len(times) // 4]
