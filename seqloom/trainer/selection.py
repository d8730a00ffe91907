"""Which weights are the best so far, and when to stop looking for better. All ranks come to the same answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from seqloom.config import TrainConfig
from seqloom.inference.folder import read_weight
from seqloom.trainer.checkpoint import Checkpoint


@dataclass
class Selection:
    config: TrainConfig
    best: dict[str, Any] | None = None  # its `step`, its kind of `weights`, and its scores
    stale: int = 0  # validations since

    @property
    def best_step(self) -> int | None:
        return self.best["step"] if self.best else None

    @property
    def out_of_patience(self) -> bool:
        return self.config.patience is not None and self.stale >= self.config.patience

    def consider(self, step: int, weights: str, scores: dict[str, float]) -> bool:
        """Whether these are now the best."""
        better = not self.best or self._merit(scores) > self._merit(self.best)
        if better:
            self.best = {"step": step, "weights": weights, **scores}
        return better

    def averaged_steps(self, step: int) -> list[int]:
        """The routine saves that an average at `step` takes in. Others come and go with interruptions."""
        every = self.config.save_every
        return list(range(every, step, every))[::-1][: self.config.average - 1]

    def _merit(self, scores: dict[str, float]) -> tuple[float, float]:
        return scores.get(f"valid/{self.config.best_by}", 0), -scores["valid/nll"]


def averaged(weights: dict[str, Tensor], checkpoints: Sequence[Checkpoint]) -> dict[str, Tensor]:
    for name, value in weights.items():
        for checkpoint in checkpoints:
            value += read_weight(checkpoint.folder, name).to(value.device)
        value /= len(checkpoints) + 1
    return weights
