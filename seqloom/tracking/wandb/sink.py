"""What a run shows in W&B: its metrics, sample translations, attention, alerts and weights."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import ceil
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import TYPE_CHECKING, Any

from seqloom.config import RunConfig
from seqloom.tracking.sink import AttentionOf, Row, RunInfo, Sample, Sink
from seqloom.tracking.wandb import session
from seqloom.tracking.wandb.artifacts import Uploader
from seqloom.tracking.wandb.session import warn_on_failure
from seqloom.utils.errors import Interrupted
from seqloom.utils.files import write_text

if TYPE_CHECKING:
    from seqloom.inference.translator import Attention

_COLUMNS: list[str | int] = ["step", "set", "source", "reference", "translation"]
_MAX_TABLE_STEPS = 25
_MAX_ALERT_CHARACTERS = 4000
_SECONDS_BETWEEN_PICTURES = 300  # one takes a quarter of a second


class WandbSink(Sink):
    """Calls the client on a thread of its own, so training never waits for it."""

    def __init__(self, run: Any, config: RunConfig) -> None:
        self._run = run
        self._config = config
        self._folder = config.out / "wandb"
        self._uploader = Uploader(run, config) if config.wandb.weights else None
        self._last_picture_time = monotonic()
        self._has_last_checkpoint = False
        self._next_wandb_step: int | None = None
        self._media: dict[str, Any] = {}  # for the next row
        self._queue: SimpleQueue[tuple[str, Callable[[], object]] | None] = SimpleQueue()
        self._thread = Thread(target=self._work_through_queue, name="wandb", daemon=True)
        self._thread.start()

    @classmethod
    @contextmanager
    def open(cls, run: RunInfo) -> Iterator[Sink]:
        config = run.config
        if session.asked_mode(config) == "disabled":
            yield Sink()
            return
        with session.client_files_in(config.out / "wandb"):
            client_run = None
            with warn_on_failure("start, so this run goes on without it"):
                client_run = session.start(config, run.run_id, run.facts)
            if client_run is None:
                yield Sink()
                return
            sink = cls(client_run, config)
            ending: Exception | Interrupted | None = None
            try:
                yield sink
            except (Exception, Interrupted) as error:
                ending = error
                raise
            finally:
                sink.close(ending)

    def log(self, row: Row) -> None:
        self._enqueue(f"take update {row['step']}", partial(self._log, row))

    def log_samples(
        self, step: int, samples: Sequence[Sample], attention_of: AttentionOf | None, is_last: bool
    ) -> None:
        if not (self._config.wandb.samples and samples):
            return
        self._enqueue("take the samples", partial(self._add_table, step, samples))
        if attention_of and (is_last or monotonic() - self._last_picture_time >= _SECONDS_BETWEEN_PICTURES):
            self._last_picture_time = monotonic()
            with warn_on_failure("get the attention"):
                self._enqueue("take the picture", partial(self._add_picture, attention_of(samples[0].source)))

    def alert(self, title: str, text: str) -> None:
        self._enqueue("send an alert", partial(self._run.alert, title, text[:_MAX_ALERT_CHARACTERS], level="WARN"))

    def checkpoint_saved(self, checkpoint: Path, best: Path | None, model: Path, is_last: bool) -> None:
        if self._uploader:
            self._has_last_checkpoint = is_last
            with warn_on_failure("take the weights"):
                self._uploader.offer(checkpoint, best, model, is_last)

    def close(self, ending: Exception | Interrupted | None) -> None:
        if isinstance(ending, Exception):
            self.alert("Training stopped", str(ending))
        if self._uploader and self._has_last_checkpoint:  # a run that is being stopped has no time to wait
            self._uploader.wait()
        self._enqueue("finish", partial(session.finish, self._run, ending))
        self._queue.put(None)
        self._thread.join(2 * session.FINISH_SECONDS)

    def _enqueue(self, what: str, call: Callable[[], object]) -> None:
        self._queue.put((what, call))

    def _work_through_queue(self) -> None:
        for what, call in iter(self._queue.get, None):
            with warn_on_failure(what):
                call()

    def _log(self, row: Row) -> None:
        media = self._media
        self._media = {}
        self._run.log(row | media, step=self._take_wandb_step(), commit=True)

    def _take_wandb_step(self) -> int:
        """W&B's own step must rise across restarts. Offline, only a file of ours can know how far it has come."""
        path = self._folder / "next-step.txt"
        if self._next_wandb_step is None:
            format_2_counter = self._folder / "rows"  # it has a byte for each step
            self._next_wandb_step = max(
                int(path.read_text()) if path.exists() else 0,
                format_2_counter.stat().st_size if format_2_counter.exists() else 0,
                0 if self._run.offline else self._run.step,
            )
        step = self._next_wandb_step
        self._next_wandb_step += 1
        write_text(path, f"{self._next_wandb_step}\n")
        return step

    def _add_table(self, step: int, samples: Sequence[Sample]) -> None:
        import wandb

        self._media["samples/translations"] = wandb.Table(_COLUMNS, self._table_rows(step, samples))

    def _add_picture(self, attention: "Attention") -> None:
        import wandb

        from seqloom.utils.figures import heatmaps

        weights = attention.weights[-1].mean(0)
        panel = {"Last layer, all heads": (weights, attention.target, attention.source)}
        path = self._folder / "attention.png"
        heatmaps(panel, "translation", "source", float(weights.max())).savefig(path)
        self._media["samples/attention"] = wandb.Image(str(path))

    def _table_rows(self, step: int, samples: Sequence[Sample]) -> list[list[Any]]:
        """These samples and earlier ones. The whole table is sent each time, so it has a bounded number of steps."""
        path = self._folder / "samples.json"
        earlier = [row for row in json.loads(path.read_bytes()) if row[0] < step] if path.exists() else []
        rows = earlier + [[step, *sample] for sample in samples]
        write_text(path, json.dumps(rows))
        steps = sorted({row[0] for row in rows}, reverse=True)
        shown = set(steps[:: ceil(len(steps) / _MAX_TABLE_STEPS)])
        return [row for row in rows if row[0] in shown]
