"""Model selection and early stopping. All ranks come to the same answer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

from seqloom.config import TrainConfig

Scores = dict[str, Any]  # of one validation: its `step`, its kind of `weights`, and its `valid/` metrics

_METRIC_PREFIXES = {"model": "valid/", "ema": "valid_ema/", "average": "valid_average/"}


@dataclass(frozen=True)
class Selection:
    """Which weights have validated best so far."""

    config: TrainConfig
    best: Scores | None = None
    stale: int = 0  # validations since the best
    initial: Scores | None = None  # of a fine-tuned model, before the first update

    @property
    def best_step(self) -> int | None:
        return self.best["step"] if self.best else None

    @property
    def is_out_of_patience(self) -> bool:
        return self.config.patience is not None and self.stale >= self.config.patience

    def sort_key(self, scores: Scores) -> tuple[float, float]:
        """Higher is better. The loss breaks ties, and decides alone under `best_by=loss`."""
        return scores.get(f"valid/{self.config.best_by}", 0), -scores["valid/nll"]

    def is_beaten_by(self, scores: dict[str, float]) -> bool:
        return not self.best or self.sort_key(scores) > self.sort_key(self.best)

    def considering(self, step: int, weights: str, scores: dict[str, float]) -> Self:
        """A copy in which these scores are the best, if they are. `weights` is `model`, `ema` or `average`."""
        return replace(self, best={"step": step, "weights": weights, **scores}) if self.is_beaten_by(scores) else self

    def after_validation(self, step: int) -> Self:
        return replace(self, stale=0 if self.best_step == step else self.stale + 1)

    def averaged_steps(self, step: int) -> list[int]:
        """The routine checkpoints that an average at `step` takes in. Others come and go with interruptions."""
        every = self.config.save_every
        newest_first = list(range(every, step, every))[::-1]
        return newest_first[: self.config.average - 1]

    def best_logged(self, rows: Iterable[dict[str, Any]]) -> Scores | None:
        """The best validation in these rows of metrics."""
        found = []
        for row in rows:
            for weights, prefix in _METRIC_PREFIXES.items():
                scores = {key.replace(prefix, "valid/", 1): row[key] for key in row if key.startswith(prefix)}
                if scores.get("valid/nll") is not None:
                    found.append({"step": row["step"], "weights": weights, **scores})
        return max(found, key=self.sort_key, default=None)
