"""Calls to SLURM's commands."""

import subprocess
import time

from seqloom.utils.errors import SeqloomError, TemporaryFailure

_RETRY_SECONDS = 1, 2, 4, 8, 15, 30, 30


def slurm(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SeqloomError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout.strip()


def slurm_with_retries(*command: str) -> str:
    """Runs a command that may safely run twice, until it succeeds. A busy controller often times out."""
    waits = iter(_RETRY_SECONDS)
    while True:
        try:
            return slurm(*command)
        except SeqloomError as error:
            if (seconds := next(waits, None)) is None:
                raise TemporaryFailure(str(error)) from None
            time.sleep(seconds)
