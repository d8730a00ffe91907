"""Calls to SLURM's commands."""

import subprocess

from seqloom.errors import SeqloomError


def slurm(*command: str) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise SeqloomError(f"{command[0]} failed: {result.stderr.strip()}")
    return result.stdout.strip()
