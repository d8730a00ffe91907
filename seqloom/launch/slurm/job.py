"""Runs inside a SLURM allocation: starts the ranks, and requeues the job if the run should go on."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from seqloom.config import RunConfig
from seqloom.utils.console import say
from seqloom.utils.errors import Interrupted, SeqloomError, TemporaryFailure
from seqloom.utils.files import delete, write_text
from seqloom.utils.slurm import slurm_with_retries

_MAX_FAULTS_IN_A_ROW = 3
# srun's one exit status cannot tell a rank's own error from the deaths that it causes, so ranks leave a file.
_EXIT_REASONS = "SEQLOOM_EXIT_REASONS"


def supervise(config: RunConfig, train_arguments: Sequence[str]) -> int:
    """Runs the ranks once, and requeues the job if the run is unfinished. Returns the job's exit status."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:
        raise SeqloomError("`seqloom job` belongs in a batch script; `seqloom submit` writes one")
    folder = config.out / "slurm" / job
    exit_reasons = folder / "exit-reasons"
    counter = folder / "faults"
    # A start counts as a fault until it ends well, because a lost node takes this process with it.
    restarted = int(os.environ.get("SLURM_RESTART_COUNT", 0)) and counter.exists()
    faults = int(counter.read_text()) if restarted else 0
    if faults > _MAX_FAULTS_IN_A_ROW:
        raise SeqloomError(f"giving up after {faults} faults in a row")
    write_text(counter, str(faults + 1))
    delete(exit_reasons)
    exit_reasons.mkdir()

    prepared_before = _bytes_in(config.cache)
    status = _srun(train_arguments, exit_reasons)
    if status == 0:
        return 0
    if (exit_reasons / "failed").exists():
        return 1
    if (exit_reasons / "stopped").exists():
        return 128 + signal.SIGINT
    # A large corpus may take several starts to prepare, and each goes on where the last one ended.
    is_preparing = not (config.out / "metrics.jsonl").exists() and _bytes_in(config.cache) > prepared_before
    if is_preparing or (exit_reasons / "saved").exists():
        write_text(counter, "0")
    elif faults == _MAX_FAULTS_IN_A_ROW:
        say(f"error: giving up after {faults + 1} faults in a row")
        return status
    # A running job shows as SIGNALING while it is sent a signal. In any other state, it
    # was cancelled or SLURM is requeueing it already.
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):  # one task has the array's own id, which names them all
        job = f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if slurm_with_retries("squeue", "--noheader", f"--jobs={job}", "--format=%T") in ("RUNNING", "SIGNALING"):
        say(f"Requeueing job {job}")
        slurm_with_retries("scontrol", "requeue", job)
    return status


@contextmanager
def reporting_exit_reason() -> Iterator[None]:
    """Tell the supervisor, if there is one, how this rank ended."""
    try:
        yield
    except TemporaryFailure:
        raise
    except (Interrupted, Exception) as ending:
        if folder := os.environ.get(_EXIT_REASONS):
            Path(folder, _exit_reason(ending)).touch()
        raise


def _exit_reason(ending: BaseException) -> str:
    if isinstance(ending, Interrupted):
        return "stopped" if ending.is_deliberate else "saved"
    return "failed"


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*/*"))


def _srun(train_arguments: Sequence[str], exit_reasons: Path) -> int:
    # The ranks get these signals from SLURM too, and need the time to save.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    environment = os.environ | {_EXIT_REASONS: str(exit_reasons), "SLURM_EXPORT_ENV": "ALL"}
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # some releases of srun do not inherit it
        environment = {"SRUN_CPUS_PER_TASK": cpus} | environment
    command = ["srun", "--kill-on-bad-exit=1", sys.executable, "-m", "seqloom", "train", *train_arguments]
    status = subprocess.run(command, env=environment).returncode
    return 128 - status if status < 0 else status
