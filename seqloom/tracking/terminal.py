"""Progress on standard error: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from seqloom.metrics import format_scores, scores_by_set
from seqloom.tracking.sink import Row, RunInfo, Sink
from seqloom.utils.console import say


class TerminalSink(Sink):
    def __init__(self, bar: Progress, first_step: int, steps: int) -> None:
        self._bar = bar
        self._steps = steps
        self._task = bar.add_task("", total=steps, completed=first_step)

    @classmethod
    @contextmanager
    def open(cls, run: RunInfo) -> Iterator[Sink]:
        columns = MofNCompleteColumn(), BarColumn(), TextColumn("{task.description}")
        console = Console(stderr=True)
        with Progress(*columns, console=console, disable=not sys.stderr.isatty(), refresh_per_second=2) as bar:
            yield cls(bar, run.first_step, run.config.train.steps)

    def log(self, row: Row) -> None:
        step = int(row["step"])
        if step:  # a fine-tuning begins with a row of validation alone
            self._log_training(step, row)
        for name, scores in scores_by_set(row).items():
            say(f"step {step}/{self._steps}  {name} {format_scores(scores)}")

    def _log_training(self, step: int, row: Row) -> None:
        time_left = timedelta(seconds=round(row["speed/eta_s"]))
        status = (
            f"loss {row['train/loss']:.3f}  lr {row['train/lr']:.2e}  "
            f"{row['speed/tokens_per_s']:,.0f} tokens/s  ETA {time_left}"
        )
        self._bar.update(self._task, completed=step, description=status)
        if self._bar.disable:
            say(f"step {step}/{self._steps}  {status}")
