"""The start-up trial: proves each fast path against plain fp32 on the device at hand, and keeps the fastest.

`search` decides what to try, and `micro_batch` at what size. `worker` runs `measure` in a child process, and
`agreement` judges what comes back. `report` is the outcome, as it is printed and stored.
"""

from seqloom.trainer.trial.report import Report
from seqloom.trainer.trial.search import run_trial
from seqloom.trainer.trial.workload import Workload

__all__ = ["Report", "Workload", "run_trial"]
