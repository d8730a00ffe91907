"""Keeps a GPU busy, by queueing the next update while it still works on the last."""

from collections import deque
from collections.abc import Callable

from seqloom.data.loader import Update
from seqloom.trainer.engine.engine import Engine, StepResult


class StepQueue:
    """Runs updates, and gives each result at most one update late. All ranks get the same results at the same call."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._pending: deque[tuple[int, Callable[[], StepResult]]] = deque()
        self.is_stopping = False  # some rank has asked to stop. No update is pending then

    def push(self, step: int, update: Update, lr: float, stop: bool, wait: bool = False) -> dict[int, StepResult]:
        """Starts an update, and returns the results that have come in, by step. With `wait`, its own is among them."""
        self._pending.append((step, self._engine.start_step(step, update, lr, stop)))
        may_stay_pending = self._engine.can_run_ahead and not wait
        results = {}
        while len(self._pending) > (1 if may_stay_pending and not self.is_stopping else 0):
            finished_step, finish = self._pending.popleft()
            results[finished_step] = finish()
            self.is_stopping = self.is_stopping or results[finished_step].stop
        return results
