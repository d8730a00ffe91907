"""Checkpoints and models as W&B artifacts."""

import re
import shutil
import threading
from datetime import timedelta
from functools import partial
from pathlib import Path
from time import monotonic, time_ns
from typing import Any

from seqloom.config import RunConfig
from seqloom.config.types import ARTIFACT
from seqloom.tracking.wandb.session import FINISH_SECONDS, client_files_in, offline_reason, warn_on_failure
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import delete

_STAGED_SETS = 2
_CHECKPOINT_TTL = timedelta(days=30)  # of those sent before the end
_SLOWEST_BYTES_PER_SECOND = 2**20


def is_artifact(name: object) -> bool:
    return isinstance(name, str) and name.startswith(ARTIFACT)


def download(name: str, under: Path) -> Path:
    """The folder of `wandb://ENTITY/PROJECT/NAME:ALIAS`."""
    with client_files_in(under):
        import wandb

        try:
            if reason := offline_reason():
                raise SeqloomError(reason)
            artifact = wandb.Api(timeout=30).artifact(name.removeprefix(ARTIFACT))
            folder = under / re.sub(r"[^\w.-]", "-", artifact.name.partition(":")[0] + "-" + artifact.digest)
            return Path(artifact.download(str(folder), skip_cache=True))
        except (SeqloomError, wandb.Error, ValueError) as error:
            raise SeqloomError(f"cannot fetch {name}: {error}") from None


class Uploader:
    """Sends one set at a time, from copies, since the run prunes its checkpoints and the client deletes what it sent.

    Offline, a copy has to stay until it is synced, so only the set at the end of a run is made.
    """

    def __init__(self, run: Any, config: RunConfig) -> None:
        self._run = run
        self._config = config
        self._staged = config.out / "wandb" / "staged"
        self._last = monotonic()
        self._sent_best: Path | None = None
        self._bytes = 0  # still to be sent
        self._thread: threading.Thread | None = None

    def offer(self, checkpoint: Path, best: Path | None, model: Path, final: bool) -> None:
        """Starts an upload if one is due. It is called on the thread that writes and prunes checkpoints."""
        due = not self._run.offline and monotonic() - self._last >= 60 * self._config.wandb.artifact_minutes
        if not (final or (due and not (self._thread and self._thread.is_alive()))):
            return
        sets = [(checkpoint, "checkpoint", ["latest", "best"] if best == checkpoint else ["latest"])]
        if best and best not in (checkpoint, self._sent_best) and best.exists():
            sets.insert(0, (best, "checkpoint", ["best"]))  # first, as the newest version always becomes `latest`
        if final or not best or best != self._sent_best:
            sets.append((model, "model", ["latest", "best"]))
        for older in sorted(self._staged.glob("*"))[: 1 - _STAGED_SETS]:
            delete(older)
        folder = self._staged / str(time_ns())
        copies = [(shutil.copytree(path, folder / path.name), kind, aliases) for path, kind, aliases in sets]
        self._last = monotonic()
        self._sent_best = best
        size = sum(path.stat().st_size for path in folder.rglob("*"))
        self._bytes = size + (self._bytes if self._thread and self._thread.is_alive() else 0)
        send = partial(self._send, folder, copies, None if final else _CHECKPOINT_TTL, self._thread)
        self._thread = threading.Thread(target=send, name="artifacts", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        if self._thread:
            self._thread.join(FINISH_SECONDS + self._bytes / _SLOWEST_BYTES_PER_SECOND)

    def _send(
        self,
        folder: Path,
        copies: list[tuple[Path, str, list[str]]],
        ttl: timedelta | None,
        earlier: threading.Thread | None,
    ) -> None:
        import wandb

        if earlier:  # waited for here, since the checkpoint's thread would hold up training
            earlier.join()
        with warn_on_failure("take the weights"):
            for path, kind, aliases in copies:
                artifact = wandb.Artifact(f"{kind}-{self._run.id}", kind, metadata={"folder": path.name})
                if ttl and kind == "checkpoint":
                    artifact.ttl = ttl
                artifact.add_dir(str(path), skip_cache=True, policy="immutable")
                logged = self._run.log_artifact(artifact, aliases=aliases)
                if not self._run.offline:
                    logged.wait()
            if not self._run.offline:
                delete(folder)
