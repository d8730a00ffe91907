"""How many CPU cores this process may use."""

import os
import sys


def usable_cores() -> int:
    """The cores in this process's affinity mask. SLURM may give a job 4 of a node's 256."""
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1
