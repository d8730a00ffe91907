"""What a run shows in W&B: its rows, sample translations, attention, alerts and weights."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from math import ceil
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any

from seqloom.config import RunConfig
from seqloom.errors import Interrupted
from seqloom.files import write_text
from seqloom.inference.predictor import Predictor
from seqloom.inference.translator import Attention, Translator
from seqloom.tracking import session
from seqloom.tracking.artifacts import Uploader
from seqloom.tracking.session import sparing

Sample = tuple[str, str, str, str]  # the set, a source, its reference and its translation

_COLUMNS: list[str | int] = ["step", "set", "source", "reference", "translation"]
_MOST_TABLE_STEPS = 25
_SECONDS_BETWEEN_PICTURES = 300  # one takes a quarter of a second


@contextmanager
def open_dashboard(config: RunConfig, run_id: str, facts: dict[str, Any]) -> Iterator["Dashboard"]:
    if session.asked_mode(config) == "disabled":
        yield Dashboard(None, config)
        return
    with session.client_files_in(config.out / "wandb"):
        run = None
        with sparing("start, so this run goes on without it"):
            run = session.start(config, run_id, facts)
        dashboard, failed = Dashboard(run, config), False
        try:
            yield dashboard
        except Exception as error:
            dashboard.alert("Training stopped", str(error))
            failed = True
            raise
        finally:
            dashboard.close(failed)


class Dashboard:
    """The client is called on a thread of its own, so training never waits for it. Without a `run`, it does nothing."""

    def __init__(self, run: Any, config: RunConfig) -> None:
        self._run, self._config, self._folder = run, config, config.out / "wandb"
        self._uploader = Uploader(run, config) if run and config.wandb.weights else None
        self._drawn, self._ending = monotonic(), False
        self.interruption: Interrupted | None = None  # that ends this start
        self._media: dict[str, Any] = {}  # for the next row
        self._errands: SimpleQueue[tuple[str, Callable[[], object]] | None] = SimpleQueue()
        self._thread = Thread(target=self._run_errands, name="dashboard", daemon=True)
        if run:
            self._thread.start()

    def log(self, row: dict[str, float]) -> None:
        self._later(f"take update {row['step']}", lambda: self._log(row))

    def show(self, step: int, samples: Sequence[Sample], predictor: Predictor[Any], last: bool) -> None:
        """They go with the next row."""
        if self._run and self._config.wandb.samples and samples:
            self._later("take the samples", lambda: self._add_table(step, samples))
            if isinstance(predictor, Translator) and (last or monotonic() - self._drawn >= _SECONDS_BETWEEN_PICTURES):
                self._drawn = monotonic()
                with sparing("get the attention"):
                    self._later("take the picture", partial(self._add_picture, predictor.attention(samples[0][1])))

    def alert(self, title: str, text: str) -> None:
        self._later("send an alert", lambda: self._run.alert(title, text[:4000], level="WARN"))

    def saved(self, checkpoint: Path, best: Path | None, model: Path, final: bool) -> None:
        if self._uploader:
            self._ending = final
            with sparing("take the weights"):
                self._uploader.offer(checkpoint, best, model, final)

    def close(self, failed: bool) -> None:
        if self._run:
            if self._uploader and self._ending:  # a run that is being stopped has no time to wait
                self._uploader.wait()
            self._later("finish", partial(session.finish, self._run, failed, self.interruption))
            self._errands.put(None)
            self._thread.join(2 * session.FINISH_SECONDS)

    def _later(self, what: str, errand: Callable[[], object]) -> None:
        if self._run:
            self._errands.put((what, errand))

    def _run_errands(self) -> None:
        for what, errand in iter(self._errands.get, None):
            with sparing(what):
                errand()

    @cached_property
    def _first_row(self) -> int:
        return 0 if self._run.offline else self._run.step

    def _log(self, row: dict[str, float]) -> None:
        media, self._media = self._media, {}
        # W&B's own step must rise across restarts, and offline only this file, with a byte a row, knows it.
        with (self._folder / "rows").open("ab") as rows:
            step = max(rows.tell(), self._first_row)
            rows.write(b"." * (step + 1 - rows.tell()))
        self._run.log(row | media, step=step, commit=True)

    def _add_table(self, step: int, samples: Sequence[Sample]) -> None:
        import wandb

        self._media["samples/translations"] = wandb.Table(_COLUMNS, self._with_earlier(step, samples))

    def _add_picture(self, attention: Attention) -> None:
        import wandb

        from seqloom.pictures import heatmaps

        weights = attention.weights[-1].mean(0)
        panel = {"Last layer, all heads": (weights, attention.target, attention.source)}
        heatmaps(panel, "translation", "source", float(weights.max())).savefig(path := self._folder / "attention.png")
        self._media["samples/attention"] = wandb.Image(str(path))

    def _with_earlier(self, step: int, samples: Sequence[Sample]) -> list[list[Any]]:
        """The whole table is sent each time, so it has a bounded number of steps, evenly spread."""
        path = self._folder / "samples.json"
        earlier = [row for row in json.loads(path.read_bytes()) if row[0] < step] if path.exists() else []
        rows = earlier + [[step, *sample] for sample in samples]
        write_text(path, json.dumps(rows))
        steps = sorted({row[0] for row in rows}, reverse=True)
        shown = set(steps[:: ceil(len(steps) / _MOST_TABLE_STEPS)])
        return [row for row in rows if row[0] in shown]
