"""Plots over the course of a run: its metrics, and its learning rate schedule."""

import os
from collections.abc import Sequence
from math import nan
from pathlib import Path

from matplotlib.figure import Figure

from seqloom.config import RunConfig
from seqloom.tracking.jsonl import METRICS, read_rows
from seqloom.trainer.schedule import learning_rate
from seqloom.utils import figures
from seqloom.utils.errors import SeqloomError

_USUAL = "train/loss", "valid/nll", "valid/bleu", "valid/accuracy", "train/lr", "train/grad_norm", "speed/tokens_per_s"
_SCHEDULE_POINTS = 2000


def draw_curves(runs: Sequence[Path], metrics: Sequence[str] | None) -> Figure:
    paths = [run.expanduser().resolve() for run in runs]
    shared = os.path.commonpath([path.parent for path in paths])
    logs = {str(path.relative_to(shared)): _rows(path / METRICS) for path in paths}
    known = sorted({key for rows in logs.values() for row in rows for key in row} - {"step"})
    if unknown := [name for name in metrics or () if name not in known]:
        raise SeqloomError(f"no run has {unknown[0]}; there are {', '.join(known)}")
    names = metrics or [name for name in _USUAL if name in known]
    return figures.curves({name: {run: _curve(rows, name) for run, rows in logs.items()} for name in names})


def draw_schedule(config: RunConfig) -> Figure:
    train = config.train
    if train.minutes:
        raise SeqloomError("train.minutes has no schedule until it is run: plot the run's config.yaml")
    corners = {min(train.warmup, train.steps), max(1, train.cooldown_start), train.steps}
    steps = sorted({*range(1, train.steps, train.steps // _SCHEDULE_POINTS + 1), *corners})
    return figures.curves({"Learning rate": {"lr": (steps, [learning_rate(config, step) for step in steps])}})


def _rows(path: Path) -> list[dict[str, float | None]]:
    rows = read_rows(path)
    if not rows:
        raise SeqloomError(f"{path} has no rows yet")
    return rows


def _curve(rows: list[dict[str, float | None]], name: str) -> figures.Curve:
    rows = [row for row in rows if name in row]
    return [row["step"] or 0 for row in rows], [nan if (value := row[name]) is None else value for row in rows]
