"""A progress bar on a terminal, and plain lines anywhere else."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from seqloom.console import say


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

    def show(row: dict[str, float]) -> None:
        step = int(row["step"])
        left = timedelta(seconds=round(row["speed/eta_s"]))
        status = (
            f"loss {row['train/loss']:.3f}  lr {row['train/lr']:.2e}  "
            f"{row['speed/tokens_per_s']:,.0f} tokens/s  ETA {left}"
        )
        bar.update(task, completed=step, description=status)
        if bar.disable:
            say(f"step {step}/{steps}  {status}")
        for name in (key.removesuffix("/bleu") for key in row if key.endswith("/bleu")):
            nll, bleu, chrf = (row[f"{name}/{score}"] for score in ("nll", "bleu", "chrf"))
            say(f"step {step}/{steps}  {name} nll {nll:.3f}  BLEU {bleu:.2f}  chrF {chrf:.2f}")

    with bar:
        yield show
