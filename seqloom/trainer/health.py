"""Watches the updates for signs of divergence."""

from math import inf
from typing import NamedTuple

from seqloom.errors import SeqloomError
from seqloom.trainer.engine import Outcome

_MOST_SKIPS_IN_A_ROW = 20  # enough for fp16's loss scale to fall from 65,536 to below 1
_RISE, _SMOOTHING = 1.0, 0.1  # in nats per token, of a running mean


class Symptom(NamedTuple):
    text: str
    worrying: bool


class Health:
    def __init__(self, skipped: int, scales_loss: bool) -> None:
        self.skipped, self._scales_loss = skipped, scales_loss
        self._in_a_row, self._lowest = 0, inf
        self._loss: float | None = None

    def check(self, step: int, outcome: Outcome) -> Symptom | None:
        self._in_a_row = self._in_a_row + 1 if outcome.skipped else 0
        if self._in_a_row == _MOST_SKIPS_IN_A_ROW:
            raise diverged(f"{self._in_a_row} updates in a row, up to {step}, had no finite gradient")
        if outcome.skipped:
            self.skipped += 1
            # A loss scale finds its level by overflowing now and then.
            worrying = self._in_a_row == (_MOST_SKIPS_IN_A_ROW // 2 if self._scales_loss else 1)
            return Symptom(f"Skipped update {step}: its gradient is not finite", worrying)
        self._loss = outcome.loss if self._loss is None else self._loss + _SMOOTHING * (outcome.loss - self._loss)
        lowest, self._lowest = self._lowest, min(self._lowest, self._loss)
        if self._loss > lowest + max(_RISE, lowest / 4):
            self._lowest = self._loss  # so it takes another such rise to warn again
            return Symptom(f"warning: by update {step} the loss has risen from {lowest:.2f} to {self._loss:.2f}", True)
        return None


def diverged(symptom: str) -> SeqloomError:
    return SeqloomError(
        f"training diverged: {symptom}. "
        "Try a lower train.lr in another `out`, with train.from=CHECKPOINT if there is one"
    )
