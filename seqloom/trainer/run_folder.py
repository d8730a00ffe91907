"""The `out` folder: who may write to it, what it records, and which checkpoints it keeps."""

import json
import re
import shutil
from collections.abc import Collection
from contextlib import ExitStack, suppress
from datetime import datetime
from itertools import takewhile
from math import isfinite
from pathlib import Path
from typing import Any
from uuid import uuid4

from seqloom.config import HardwareConfig, RunConfig, dump_config
from seqloom.console import say
from seqloom.errors import NewerFormat, SeqloomError
from seqloom.files import discard, lock, move_folder, read_json, sweep_partials, write_json, write_text
from seqloom.trainer.checkpoint import Checkpoint
from seqloom.trainer.published import PublishedModel
from seqloom.trainer.selection import Selection


class RunFolder:
    """Used by the main rank alone."""

    def __init__(self, config: RunConfig) -> None:
        self.config, self.out = config, config.out
        self.checkpoints, self.model = self.out / "checkpoints", self.out / "model"
        self.metrics, self.resolved = self.out / "metrics.jsonl", self.out / "config.yaml"
        self._record, self._owner = self.out / "run.json", uuid4().hex
        self.published = PublishedModel(self.model)

    def lock(self, until: ExitStack) -> None:
        self._refuse_others_files()
        self.out.mkdir(parents=True, exist_ok=True)
        if not lock(until.enter_context((self.out / ".lock").open("a"))):
            raise SeqloomError(f"another process is training in {self.out}")

    def check_owner(self) -> None:
        """Some mounts keep locks within a machine. There the newest start wins, and an earlier one must stop."""
        if read_json(self._record).get("owner") != self._owner:
            raise SeqloomError(f"another process has begun to train in {self.out}, so this one stops")

    def recorded(self) -> dict[str, Any] | None:
        """What `record` wrote, unless that run left no results to protect."""
        self._refuse_others_files()
        has_results = self._saved() or self.model.exists() or (self.metrics.exists() and self.metrics.stat().st_size)
        return read_json(self._record) if has_results else None

    @property
    def has_saved(self) -> bool:
        return bool(self._saved())

    def record(self, config: RunConfig, hardware: HardwareConfig, **facts: Any) -> None:
        # config.yaml is for people, who may edit it; a restart is compared with run.json.
        resolved = config.model_copy(update={"hardware": hardware})
        write_json(self._record, facts | {"owner": self._owner, "config": resolved.as_dict()})
        write_text(self.resolved, dump_config(resolved))

    def record_plan(self, config: RunConfig, hardware: HardwareConfig, budget: dict[str, Any]) -> None:
        """`config` has the steps that a time budget came to."""
        self.check_owner()
        facts = read_json(self._record) | budget
        self.record(config, hardware, **{name: facts[name] for name in facts if name != "config"})
        say(f"train.minutes comes to {config.train.steps:,} updates, with a warm-up of {config.train.warmup:,}")

    def whole_checkpoints(self, steps: Collection[int]) -> list[Checkpoint]:
        found = []
        for step in steps:
            try:
                checkpoint = Checkpoint.open(self.checkpoint_path(step))
                checkpoint.verify()
                found.append(checkpoint)
            except SeqloomError as damage:
                say(f"Passing over update {step}: {damage}")
        return found

    def newest_checkpoint(self) -> Checkpoint | None:
        """The newest that is whole."""
        damaged = []
        for folder in reversed(self._saved().values()):
            try:
                checkpoint = Checkpoint.open(folder)
                checkpoint.verify()
                return checkpoint
            except NewerFormat:
                raise
            except SeqloomError as damage:
                say(f"Passing over {folder.name}: {damage}")
                damaged.append(folder)
        if damaged:
            raise SeqloomError(f"{self.checkpoints} has no whole checkpoint to resume from")
        if self.model.exists():
            raise SeqloomError(
                f"{self.out} has a model but no checkpoint to resume from. "
                f"Set another `out`; with model.init={self.model}, the new run goes on from that model"
            )
        return None

    def rewind(self, last: Checkpoint | None, selection: Selection) -> None:
        """Make that checkpoint the run's last. Later ones are damaged, and are set aside with their metrics."""
        step = last.step if last else -1
        for folder in (self.out, self.checkpoints, self.model):
            sweep_partials(folder)
        self.metrics.touch()
        rows = filter(None, map(_parsed, self.metrics.read_bytes().splitlines()))
        self.published.recover_scores(self._saved().values(), selection.best_logged(rows))
        if later := [folder for saved, folder in self._saved().items() if saved > step]:
            aside = self.out / "earlier" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
            aside.mkdir(parents=True)
            shutil.copy(self.metrics, aside)
            for folder in later:
                move_folder(folder, aside / folder.name)
            say(f"Moved the checkpoints after update {step} to {aside}")
        self._cut_metrics_after(step)

    def append_metrics(self, row: dict[str, float]) -> None:
        self.check_owner()
        with self.metrics.open("a") as file:  # JSON has no NaN
            file.write(json.dumps({key: value if isfinite(value) else None for key, value in row.items()}) + "\n")

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

    def prune(self, kept: set[int | None]) -> None:
        """Keep these and the newest."""
        for older, folder in list(self._saved().items())[: -self.config.train.keep_checkpoints]:
            if older not in kept:
                discard(folder)

    def _refuse_others_files(self) -> None:
        """Another tool's run.json and config.yaml, or the user's own, would be overwritten."""
        ours = self._record, self.resolved, self.metrics, self.checkpoints, self.model
        taken = [path.name for path in ours if path.exists()]
        if taken and not self._has_own_record():
            raise SeqloomError(f"{self.out} is not a run folder, but holds {', '.join(taken)}: set another `out`")

    def _has_own_record(self) -> bool:
        """One that is damaged, or of a newer format, is refused as such."""
        return self._record.exists() and {"config", "digests"} <= read_json(self._record).keys()

    def _cut_metrics_after(self, step: int) -> None:
        """Earlier rows stay as they are, however an editor has saved them."""
        rows = self.metrics.read_bytes().splitlines(keepends=True)
        kept = list(takewhile(lambda row: (_step_of(row) or 0) <= step, rows))
        if kept and not kept[-1].endswith((b"\n", b"\r")) and _step_of(kept[-1]) is None:
            kept.pop()  # the half of a row that a kill has left
        with self.metrics.open("r+b") as file:
            file.seek(file.truncate(sum(map(len, kept))))
            if kept and not kept[-1].endswith((b"\n", b"\r")):
                file.write(b"\n")

    def _saved(self) -> dict[int, Path]:
        folders = (path for path in self.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return dict(sorted((int(folder.name.removeprefix("step-")), folder) for folder in folders))


def _parsed(row: bytes) -> dict[str, Any] | None:
    """None for whatever else an editor or a kill has left in the metrics."""
    with suppress(ValueError, KeyError, TypeError):
        fields = json.loads(row)
        return fields | {"step": int(fields["step"])}
    return None


def _step_of(row: bytes) -> int | None:
    fields = _parsed(row)
    return fields["step"] if fields else None
