"""The learning rate, as a pure function of the update number."""

from seqloom.config import RunConfig


def learning_rate(config: RunConfig, step: int) -> float:
    """Noam's rate for update `step`, counted from 1, times a linear cool-down.

    The cool-down reaches zero just after the last update, so that update still learns.
    """
    train = config.train
    peak = train.lr or (train.lr_factor or 0) * (config.model.d_model * train.warmup) ** -0.5
    noam = min(step / train.warmup, (train.warmup / step) ** 0.5)
    return peak * noam * min(1.0, (train.steps + 1 - step) / (train.steps + 1 - train.cooldown_start))
