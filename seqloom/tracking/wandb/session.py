"""Opens and closes a run's W&B session. Nothing leaves the machine unless the user names a project or asks."""

import os
import platform
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import urlopen

from seqloom.config import RunConfig
from seqloom.utils.console import say
from seqloom.utils.errors import Interrupted, SeqloomError
from seqloom.utils.private import WANDB_SETTINGS

_ANSWER_SECONDS = 5
_CONNECT_SECONDS = 15
FINISH_SECONDS = 120
_KILLED = 255  # the client's own exit code for Ctrl-C
_LIBRARIES = "seqloom", "torch", "accelerate", "deepspeed", "datasets", "sentencepiece", "sacrebleu", "wandb"


def sweep_run_id() -> str | None:
    """The run id that `wandb agent` has given this process."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None


def asked_mode(config: RunConfig) -> str:
    """The mode that the config and the environment ask for: `online`, `offline` or `disabled`."""
    mode = config.wandb.mode if config.wandb.mode != "auto" else os.environ.get("WANDB_MODE")
    return mode or ("online" if config.wandb.project or sweep_run_id() else "offline")


def is_logged_in() -> bool:
    import wandb

    if wandb.run is not None:  # the caller's own. While there is one, `login` only ever says no
        return bool(wandb.setup().settings.api_key) or not wandb.run.offline
    with suppress(wandb.Error):
        return wandb.login(prompt=False, verify=False)
    return False


def offline_reason() -> str | None:
    """What stands in the way of going online. The client itself would try for half a minute."""
    import wandb

    if not is_logged_in():
        return "not logged in: run `wandb login`"
    server = wandb.setup().settings.base_url
    try:
        urlopen(server, timeout=_ANSWER_SECONDS).close()
    except HTTPError:
        pass  # an answer all the same
    except Exception as error:
        return f"the server does not answer ({getattr(error, 'reason', error)})"
    return None


@contextmanager
def client_files_in(folder: Path) -> Iterator[None]:
    """Keeps the client's files out of the home folder, and its error reports off the network."""
    defaults = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_DATA_DIR", "MPLCONFIGDIR"), str(folder))
    defaults |= {"WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextmanager
def warn_on_failure(what: str) -> Iterator[None]:
    """Turns an error into a warning. metrics.jsonl and the checkpoints have everything, so the run goes on."""
    try:
        yield
    except Exception as error:
        say(f"W&B failed to {what}: {error}")


def start(config: RunConfig, run_id: str, facts: dict[str, Any]) -> Any:
    """The client's run, online if that is asked for and possible."""
    import wandb

    def init(**options: Any) -> Any:
        run = wandb.init(
            id=run_id,
            project=config.wandb.project or os.environ.get("WANDB_PROJECT") or "seqloom",
            entity=config.wandb.entity,
            name=config.wandb.name or config.out.name,
            dir=config.out,
            config=config.as_dict() | {"versions": _versions(), "slurm_job_id": os.environ.get("SLURM_JOB_ID")} | facts,
            allow_val_change=True,
            reinit="create_new",
            settings=wandb.Settings(
                silent=True,
                console="off",
                git_remote="",  # its address may hold a token, which the client would send
                init_timeout=_CONNECT_SECONDS,
                finish_timeout=FINISH_SECONDS,
                **WANDB_SETTINGS,
            ),
            **options,
        )
        # W&B's own step would drop the rows of a run that goes back to a checkpoint.
        run.define_metric("*", step_metric="step")
        return run

    if asked_mode(config) == "online":
        try:
            if reason := offline_reason():
                raise SeqloomError(reason)
            run = init(mode="online", resume="allow")
            say(f"W&B: {run.url}")
            return run
        except (SeqloomError, wandb.Error) as error:
            say(f"warning: W&B cannot go online: {error}")
            _tear_down()  # or the failed attempt keeps hold of the run's id
    run = init(mode="offline")
    say(f"W&B is offline. To upload, while it trains or after: {_sync_command(Path(run.dir).parent)}")
    return run


def finish(run: Any, ending: Exception | Interrupted | None) -> None:
    """Ends the client's run as finished, failed, killed or pre-empted."""
    exit_code = 0 if ending is None else 1
    try:
        if isinstance(ending, Interrupted) and ending.is_deliberate:
            exit_code = _KILLED
        elif isinstance(ending, Interrupted):
            run.mark_preempting()  # it takes effect with an exit code other than 0
            exit_code = 128 + ending.signal_number
        run.finish(exit_code=exit_code)
    except Exception:
        with suppress(Exception):
            _tear_down()  # or its exit hook prints the same error again, with a traceback
        raise


def _tear_down() -> None:
    """Stops the client's service, unless the caller has a run of its own in it."""
    import wandb

    if wandb.run is None:
        wandb.teardown()


def _sync_command(current: Path) -> str:
    """The command that uploads every start. It follows only the newest, since a killed one would never end."""
    earlier = [path for path in sorted(current.parent.glob("offline-run-*")) if path != current]
    unsent = [str(path) for path in earlier if not any(path.glob("*.synced"))]
    live_sync = shlex.join(["wandb", "beta", "sync", "--live", str(current)])
    return f"{shlex.join(['wandb', 'sync', *unsent])}; {live_sync}" if unsent else live_sync


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions
