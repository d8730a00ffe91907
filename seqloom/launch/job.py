"""Runs inside a SLURM allocation: starts the ranks, and requeues the job if the run should go on."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from seqloom.console import say
from seqloom.errors import Interrupted, LostContact, SeqloomError
from seqloom.files import delete, write_text
from seqloom.slurm import slurm

_MOST_FAULTS_IN_A_ROW = 3
# srun's one exit status cannot tell a rank's own error from the deaths that it causes, so ranks leave a file.
_VERDICTS = "SEQLOOM_VERDICTS"


def supervise(out: Path, train_arguments: Sequence[str]) -> int:
    """Returns the job's exit status."""
    job = os.environ.get("SLURM_JOB_ID")
    if job is None:
        raise SeqloomError("`seqloom job` belongs in a batch script; `seqloom submit` writes one")
    folder = out / "slurm" / job
    verdicts, counter = folder / "verdicts", folder / "faults"
    # A start counts as a fault until it ends well, because a lost node takes this process with it.
    restarted = int(os.environ.get("SLURM_RESTART_COUNT", 0)) and counter.exists()
    faults = int(counter.read_text()) if restarted else 0
    if faults > _MOST_FAULTS_IN_A_ROW:
        raise SeqloomError(f"giving up after {faults} faults in a row")
    write_text(counter, str(faults + 1))
    delete(verdicts)
    verdicts.mkdir()

    status = _srun(train_arguments, verdicts)
    if status == 0:
        return 0
    if (verdicts / "failed").exists():
        return 1
    if (verdicts / "saved").exists():
        write_text(counter, "0")
    elif faults == _MOST_FAULTS_IN_A_ROW:
        say(f"error: giving up after {faults + 1} faults in a row")
        return status
    # A running job shows as SIGNALING while it is sent a signal. In any other state, it
    # was cancelled or SLURM is requeueing it already.
    if slurm("squeue", "--noheader", f"--jobs={job}", "--format=%T") in ("RUNNING", "SIGNALING"):
        say(f"Requeueing job {job}")
        slurm("scontrol", "requeue", job)
    return status


@contextmanager
def leaving_verdict() -> Iterator[None]:
    """Tell the supervisor, if there is one, how this rank ended."""
    try:
        yield
    except LostContact:
        raise
    except (Interrupted, Exception) as ending:
        if folder := os.environ.get(_VERDICTS):
            Path(folder, "saved" if isinstance(ending, Interrupted) else "failed").touch()
        raise


def _srun(train_arguments: Sequence[str], verdicts: Path) -> int:
    # The ranks get these signals from SLURM too, and need the time to save.
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: None)
    environment = os.environ | {_VERDICTS: str(verdicts), "SLURM_EXPORT_ENV": "ALL"}
    if cpus := os.environ.get("SLURM_CPUS_PER_TASK"):  # some releases of srun do not inherit it
        environment = {"SRUN_CPUS_PER_TASK": cpus} | environment
    command = ["srun", "--kill-on-bad-exit=1", sys.executable, "-m", "seqloom", "train", *train_arguments]
    status = subprocess.run(command, env=environment).returncode
    return 128 - status if status < 0 else status
