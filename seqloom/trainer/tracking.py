"""Scalars to Weights & Biases. Nothing leaves the machine unless the user names a project or asks."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from seqloom.config import RunConfig
from seqloom.console import say
from seqloom.errors import SeqloomError

_CONNECT_SECONDS = 15


@contextmanager
def wandb_log(config: RunConfig, run_id: str) -> Iterator[Callable[[dict[str, float]], None]]:
    """Yields the function that logs a row."""
    asked = config.wandb.mode
    if asked == "auto":
        asked = os.environ.get("WANDB_MODE") or asked  # type: ignore[assignment]
    if asked == "disabled":
        yield lambda row: None
        return

    # The client would report its errors to its makers even offline, and keep files in the home folder.
    home = str(config.out / "wandb")
    defaults = {"WANDB_ERROR_REPORTING": "false", "WANDB_CACHE_DIR": home, "WANDB_DATA_DIR": home}
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        with _start(config, run_id, asked) as run:
            # W&B's own step would drop the rows of a run that goes back to a checkpoint.
            run.define_metric("*", step_metric="step")
            yield lambda row: _log(run, row)
    finally:
        for name in added:
            del os.environ[name]


def _start(config: RunConfig, run_id: str, mode: str) -> Any:
    import wandb

    def init(**options: Any) -> Any:
        return wandb.init(
            id=run_id,
            project=config.wandb.project or "seqloom",
            entity=config.wandb.entity,
            name=config.wandb.name or config.out.name,
            dir=config.out,
            config=config.as_dict(),
            reinit="create_new",
            settings=wandb.Settings(silent=True, console="off", init_timeout=_CONNECT_SECONDS),
            **options,
        )

    if mode == "online" or (mode == "auto" and config.wandb.project):
        try:
            if not wandb.login(prompt=False, verify=False):
                raise wandb.Error("not logged in: run `wandb login`")
            run = init(mode="online", resume="allow")
            say(f"W&B: {run.url}")
            return run
        except wandb.Error as error:
            if mode == "online":
                raise SeqloomError(f"W&B cannot go online: {error}") from None
            say(f"W&B cannot go online: {error}")
            wandb.teardown()  # or the failed attempt keeps hold of the run's id
    run = init(mode="offline")
    say(f"W&B is offline. To upload: wandb sync {shlex.quote(str(Path(run.dir).parent))}")
    return run


def _log(run: Any, row: dict[str, float]) -> None:
    try:
        run.log(row)
    except Exception as error:  # metrics.jsonl has the row, and a dashboard is not worth a run
        say(f"W&B did not take update {row['step']}: {error}")
