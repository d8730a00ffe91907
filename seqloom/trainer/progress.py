"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from seqloom.console import say
from seqloom.inference.metrics import as_line, scores_by_set


@contextmanager
def show_progress(first: int, steps: int) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yields the function that shows a row of metrics."""
    bar = Progress(
        MofNCompleteColumn(),
        BarColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        refresh_per_second=2,
    )
    task = bar.add_task("", total=steps, completed=first)

    def show_training(step: int, row: dict[str, float]) -> None:
        left = timedelta(seconds=round(row["speed/eta_s"]))
        status = (
            f"loss {row['train/loss']:.3f}  lr {row['train/lr']:.2e}  "
            f"{row['speed/tokens_per_s']:,.0f} tokens/s  ETA {left}"
        )
        bar.update(task, completed=step, description=status)
        if bar.disable:
            say(f"step {step}/{steps}  {status}")

    def show(row: dict[str, float]) -> None:
        step = int(row["step"])
        if step:  # a fine-tuning begins with a row of validation alone
            show_training(step, row)
        for name, scores in scores_by_set(row).items():
            say(f"step {step}/{steps}  {name} {as_line(scores)}")

    with bar:
        yield show
