"""Watches the updates for signs of divergence."""

from collections import deque
from math import inf, isfinite
from typing import NamedTuple

from seqloom.trainer.engine import StepResult
from seqloom.utils.errors import SeqloomError

_MAX_SKIPS_IN_A_ROW = 20  # enough for fp16's loss scale to fall from 65,536 to below 1
_MAX_OVERFLOWS = 5  # in fp16's forward pass
_OVERFLOW_UPDATES = 200  # within which they count
_RISE = 1.0  # of the loss's running mean, in nats per token
_SMOOTHING = 0.1


class Symptom(NamedTuple):
    text: str
    is_worrying: bool


class Health:
    """Counts skipped updates, warns of a rising loss, and stops a run that has diverged."""

    def __init__(self, skipped: int, has_loss_scale: bool) -> None:
        self.skipped = skipped
        self._has_loss_scale = has_loss_scale
        self._in_a_row = 0
        self._lowest = inf
        self._loss: float | None = None
        self._overflows: deque[int] = deque(maxlen=_MAX_OVERFLOWS)

    def check(self, step: int, result: StepResult) -> Symptom | None:
        self._in_a_row = self._in_a_row + 1 if result.skipped else 0
        if self._in_a_row == _MAX_SKIPS_IN_A_ROW:
            raise diverged(f"{self._in_a_row} updates in a row, up to {step}, had no finite gradient")
        if result.skipped:
            self.skipped += 1
            if self._has_loss_scale and not isfinite(result.loss):
                return self._forward_overflow(step)
            # A loss scale finds its level by overflowing now and then.
            worrying = self._in_a_row == (_MAX_SKIPS_IN_A_ROW // 2 if self._has_loss_scale else 1)
            return Symptom(f"Skipped update {step}: its gradient is not finite", worrying)
        self._loss = result.loss if self._loss is None else self._loss + _SMOOTHING * (result.loss - self._loss)
        lowest = self._lowest
        self._lowest = min(lowest, self._loss)
        if self._loss > lowest + max(_RISE, lowest / 4):
            self._lowest = self._loss  # so it takes another such rise to warn again
            return Symptom(f"warning: by update {step} the loss has risen from {lowest:.2f} to {self._loss:.2f}", True)
        return None

    def _forward_overflow(self, step: int) -> Symptom:
        """No loss scale mends this, and skipping such updates for ever would leave their sentences unlearned."""
        self._overflows.append(step)
        if len(self._overflows) == _MAX_OVERFLOWS and step - self._overflows[0] < _OVERFLOW_UPDATES:
            raise SeqloomError(
                f"the model's activations overflowed fp16 in {_MAX_OVERFLOWS} updates, up to {step}. "
                "Resume with hardware.precision=bf16, or with fp32 on a card that lacks it"
            )
        return Symptom(f"Skipped update {step}: the model's activations overflowed fp16", True)


def diverged(symptom: str) -> SeqloomError:
    return SeqloomError(
        f"training diverged: {symptom}. "
        "Try a lower train.lr in another `out`, with train.from=CHECKPOINT if there is one"
    )
