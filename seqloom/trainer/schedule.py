"""The learning rate and dropout, as pure functions of the place in a run."""

from seqloom.config import RunConfig

_MAX_WARMUP_SHARE = 0.2
_DROPOUT_STEPS = 6


def peak_learning_rate(config: RunConfig) -> float:
    train = config.train
    return train.lr or (train.lr_factor or 0) * (config.model.d_model * train.warmup) ** -0.5


def learning_rate(config: RunConfig, step: int) -> float:
    """The learning rate for update `step`, counted from 1: the warm-up and the schedule, times a linear cool-down.

    The cool-down reaches zero just after the last update, so that update still learns.
    """
    train = config.train
    warmup = step / train.warmup
    decay = (train.warmup / step) ** 0.5 if train.schedule == "noam" else 1
    cooldown = min(1.0, (train.steps + 1 - step) / (train.steps + 1 - train.cooldown_start))
    return peak_learning_rate(config) * min(warmup, decay) * cooldown


def with_steps(config: RunConfig, steps: int) -> RunConfig:
    """A time budget as a number of updates. The warm-up shrinks to fit them, and its peak stays."""
    warmup = min(config.train.warmup, max(1, round(_MAX_WARMUP_SHARE * steps)))
    peak = {"lr": peak_learning_rate(config), "lr_factor": None} if warmup < config.train.warmup else {}
    return config.with_settings("train", steps=steps, minutes=None, warmup=warmup, **peak)


def dropout_scale(config: RunConfig, epoch: float) -> float:
    """The share of the configured dropout at this epoch. Text seen for the first time cannot be overfitted.

    It rises in a few steps, since each new dropout rate needs CUDA graphs of its own.
    """
    ramp = config.train.dropout_epochs
    return min(1.0, int(_DROPOUT_STEPS * epoch / ramp) / _DROPOUT_STEPS) if ramp else 1.0


def first_dropout_epoch(config: RunConfig) -> float:
    return config.train.dropout_epochs / _DROPOUT_STEPS
