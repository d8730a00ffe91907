"""Which weights are the best so far, and when to stop looking for better. All ranks come to the same answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from seqloom.config import TrainConfig
from seqloom.inference.folder import read_weight
from seqloom.trainer.checkpoint import Checkpoint

Scores = dict[str, Any]  # of one validation: its `step`, its kind of `weights`, and its `valid/` metrics

_METRIC_PREFIXES = {"model": "valid/", "ema": "valid_ema/", "average": "valid_average/"}


@dataclass
class Selection:
    config: TrainConfig
    best: Scores | None = None
    stale: int = 0  # validations since
    origin: Scores | None = None  # of a fine-tuned model, before the first update

    @property
    def best_step(self) -> int | None:
        return self.best["step"] if self.best else None

    @property
    def out_of_patience(self) -> bool:
        return self.config.patience is not None and self.stale >= self.config.patience

    def consider(self, step: int, weights: str, scores: dict[str, float]) -> bool:
        """Whether these are now the best."""
        better = not self.best or self.merit(scores) > self.merit(self.best)
        if better:
            self.best = {"step": step, "weights": weights, **scores}
        return better

    def averaged_steps(self, step: int) -> list[int]:
        """The routine saves that an average at `step` takes in. Others come and go with interruptions."""
        every = self.config.save_every
        return list(range(every, step, every))[::-1][: self.config.average - 1]

    def merit(self, scores: Scores) -> tuple[float, float]:
        """Higher is better. The loss breaks ties, and decides alone under `best_by=loss`."""
        return scores.get(f"valid/{self.config.best_by}", 0), -scores["valid/nll"]

    def best_logged(self, rows: Iterable[dict[str, Any]]) -> Scores | None:
        """The best validation in these rows of metrics."""
        found = []
        for row in rows:
            for weights, prefix in _METRIC_PREFIXES.items():
                scores = {key.replace(prefix, "valid/", 1): row[key] for key in row if key.startswith(prefix)}
                if scores.get("valid/nll") is not None:
                    found.append({"step": row["step"], "weights": weights, **scores})
        return max(found, key=self.merit, default=None)


def averaged(weights: dict[str, Tensor], checkpoints: Sequence[Checkpoint]) -> dict[str, Tensor]:
    for name, value in weights.items():
        for checkpoint in checkpoints:
            value += read_weight(checkpoint.folder, name).to(value.device)
        value /= len(checkpoints) + 1
    return weights
