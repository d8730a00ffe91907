"""A run's `metrics.jsonl`, with a JSON object on each line."""

import json
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import takewhile
from math import isfinite
from pathlib import Path
from typing import Any

from seqloom.tracking.sink import Row, RunInfo, Sink

METRICS = "metrics.jsonl"


class JsonlSink(Sink):
    def __init__(self, path: Path) -> None:
        self._path = path

    @classmethod
    def open(cls, run: RunInfo) -> AbstractContextManager[Sink]:
        return nullcontext(cls(run.config.out / METRICS))

    def log(self, row: Row) -> None:
        finite = {key: value if isfinite(value) else None for key, value in row.items()}  # JSON has no NaN
        with self._path.open("a") as file:
            file.write(json.dumps(finite) + "\n")


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The rows, without whatever else an editor or a kill has left in the file."""
    return [row for row in map(_parse, path.read_bytes().splitlines()) if row]


def cut_after(path: Path, step: int) -> None:
    """Removes the rows after `step`. Earlier lines stay as they are, however an editor has saved them."""

    def is_not_later(line: bytes) -> bool:
        row = _parse(line)
        return (row["step"] if row else 0) <= step

    kept = list(takewhile(is_not_later, path.read_bytes().splitlines(keepends=True)))
    if kept and not _is_ended(kept[-1]) and _parse(kept[-1]) is None:
        kept.pop()  # the half of a row that a kill has left
    with path.open("r+b") as file:
        file.seek(file.truncate(sum(map(len, kept))))
        if kept and not _is_ended(kept[-1]):
            file.write(b"\n")


def _is_ended(line: bytes) -> bool:
    return line.endswith((b"\n", b"\r"))


def _parse(line: bytes) -> dict[str, Any] | None:
    with suppress(ValueError, KeyError, TypeError):
        row = json.loads(line)
        return row | {"step": int(row["step"])}
    return None
