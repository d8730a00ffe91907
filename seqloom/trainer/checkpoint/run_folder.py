"""The `out` folder: who may write to it, what it records, and which checkpoints it keeps."""

import re
import shutil
from collections.abc import Collection
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from uuid import uuid4

from seqloom.config import dump_config
from seqloom.tracking.jsonl import METRICS, cut_after, read_rows
from seqloom.trainer.checkpoint.format import Checkpoint
from seqloom.trainer.checkpoint.published import PublishedModel
from seqloom.trainer.checkpoint.record import RECORD, RunRecord
from seqloom.trainer.selection import Selection
from seqloom.utils.console import say
from seqloom.utils.errors import NewerFormat, SeqloomError
from seqloom.utils.files import discard, lock, move_folder, read_json, sweep_partials, write_text


class RunFolder:
    """A run's files. Only the main rank touches them through this."""

    def __init__(self, out: Path) -> None:
        self.out = out
        self.checkpoints = out / "checkpoints"
        self.model = out / "model"
        self.published = PublishedModel(self.model)
        self._metrics = out / METRICS
        self._config = out / "config.yaml"
        self._record = out / RECORD
        self._owner = uuid4().hex

    # Ownership

    def lock(self, exit_stack: ExitStack) -> None:
        self._refuse_foreign_files()
        self.out.mkdir(parents=True, exist_ok=True)
        if not lock(exit_stack.enter_context((self.out / ".lock").open("a"))):
            raise SeqloomError(f"another process is training in {self.out}")

    def check_owner(self) -> None:
        """Some mounts keep locks within a machine. There the newest start wins, and an earlier one must stop."""
        if read_json(self._record).get("owner") != self._owner:
            raise SeqloomError(f"another process has begun to train in {self.out}, so this one stops")

    def _refuse_foreign_files(self) -> None:
        """Another tool's run.json and config.yaml, or the user's own, would be overwritten."""
        paths = self._record, self._config, self._metrics, self.checkpoints, self.model
        taken = [path.name for path in paths if path.exists()]
        is_ours = self._record.exists() and {"config", "digests"} <= read_json(self._record).keys()
        if taken and not is_ours:
            raise SeqloomError(f"{self.out} is not a run folder, but holds {', '.join(taken)}: set another `out`")

    # The record

    def read_record(self) -> RunRecord | None:
        """The record of the last start, unless the run has no results to protect."""
        self._refuse_foreign_files()
        has_metrics = self._metrics.exists() and self._metrics.stat().st_size > 0
        has_results = self.has_checkpoints or self.model.exists() or has_metrics
        return RunRecord.read(self._record) if has_results else None

    def write_record(self, record: RunRecord) -> None:
        """Makes this process the run's owner. config.yaml is a copy for people, who may edit it."""
        record.write(self._record, self._owner)
        write_text(self._config, dump_config(record.config))

    def update_record(self, record: RunRecord) -> None:
        self.check_owner()
        self.write_record(record)

    # Checkpoints

    @property
    def has_checkpoints(self) -> bool:
        return bool(self._checkpoint_folders())

    def checkpoint_path(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:06d}"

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
        """The newest checkpoint that is whole."""
        folders = self._checkpoint_folders()
        for folder in reversed(folders.values()):
            try:
                checkpoint = Checkpoint.open(folder)
                checkpoint.verify()
                return checkpoint
            except NewerFormat:
                raise
            except SeqloomError as damage:
                say(f"Passing over {folder.name}: {damage}")
        if folders:
            raise SeqloomError(f"{self.checkpoints} has no whole checkpoint to resume from")
        if self.model.exists():
            raise SeqloomError(
                f"{self.out} has a model but no checkpoint to resume from. "
                f"Set another `out`; with model.init={self.model}, the new run goes on from that model"
            )
        return None

    def rewind(self, last: Checkpoint | None, selection: Selection) -> None:
        """Makes that checkpoint the run's last. Later ones are damaged, and are set aside with their metrics."""
        step = last.step if last else -1
        for folder in (self.out, self.checkpoints, self.model):
            sweep_partials(folder)
        self._metrics.touch()
        folders = self._checkpoint_folders()
        self.published.recover_scores(folders.values(), selection.best_logged(read_rows(self._metrics)))
        later = [folder for saved_step, folder in folders.items() if saved_step > step]
        if later:
            aside = self.out / "earlier" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
            aside.mkdir(parents=True)
            shutil.copy(self._metrics, aside)
            for folder in later:
                move_folder(folder, aside / folder.name)
            say(f"Moved the checkpoints after update {step} to {aside}")
        cut_after(self._metrics, step)

    def prune(self, newest: int, also_keep: Collection[int | None]) -> None:
        """Deletes all checkpoints but the `newest` few, and those of the steps in `also_keep`."""
        for step, folder in list(self._checkpoint_folders().items())[:-newest]:
            if step not in also_keep:
                discard(folder)

    def _checkpoint_folders(self) -> dict[int, Path]:
        """By step, oldest first."""
        folders = (path for path in self.checkpoints.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return dict(sorted((int(folder.name.removeprefix("step-")), folder) for folder in folders))
