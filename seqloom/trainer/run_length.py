"""What `train.steps` and `train.minutes` mean for a run that has begun."""

from dataclasses import dataclass
from typing import Any, Self

from seqloom.config import RunConfig
from seqloom.trainer.schedule import with_steps


@dataclass(frozen=True)
class TimeBudget:
    """What a run's `train.minutes` has come to so far."""

    minutes: float | None = None  # the largest that has been turned into updates
    first_steps: int | None = None  # what the first came to. The warm-up was fitted to these

    @classmethod
    def of(cls, record: dict[str, Any] | None) -> Self:
        if not record or not record.get("minutes"):
            return cls()
        return cls(record["minutes"], record.get("first_steps", record["config"]["train"]["steps"]))

    def resumed(self, asked: RunConfig, planned_steps: int) -> RunConfig:
        """`asked` with the run's warm-up and steps. `train.minutes` stays only if it asks for more time."""
        config = with_steps(asked, self.first_steps) if self.first_steps else asked
        minutes = asked.train.minutes
        if minutes is None:
            return config.with_settings("train", steps=asked.train.steps)
        return config.with_settings("train", steps=planned_steps, minutes=minutes if minutes > self.spent else None)

    @property
    def spent(self) -> float:
        return self.minutes or 0
