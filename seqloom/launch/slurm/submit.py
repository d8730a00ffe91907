"""Writes a run's batch script, with a frozen copy of its config, and hands it to sbatch."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from seqloom.config import RunConfig, dump_config
from seqloom.data.sources import open_corpora
from seqloom.tasks import find_task
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import write_text
from seqloom.utils.slurm import slurm

_MAX_NOTICE_SECONDS = 300


@dataclass(frozen=True)
class Resources:
    """What a job asks SLURM for."""

    nodes: int
    gpus_per_node: int
    time: str
    tasks_per_node: int | None = None
    cpus_per_task: int | None = None
    partition: str | None = None
    account: str | None = None
    sbatch: Sequence[str] = ()
    setup: Sequence[str] = ()


class Submission:
    """One batch script for a run, in a folder of its own under `out`."""

    def __init__(self, config: RunConfig, resources: Resources) -> None:
        task = find_task(config.task)(config.model)
        open_corpora(config.data, task.open_corpus)  # a missing file is found before the queue
        self.config = config
        self.resources = resources
        self.folder = config.out / "slurm" / f"{datetime.now():%Y%m%d-%H%M%S-%f}"

    def script(self) -> str:
        command = shlex.join([sys.executable, "-m", "seqloom", "job", str(self.folder / "config.yaml")])
        lines = [
            "#!/bin/bash",
            *(f"#SBATCH {_directive(option)}" for option in self._options()),
            "set -e",
            f"cd {shlex.quote(str(Path.cwd()))}",
            *self.resources.setup,
            f"exec {command}",
        ]
        return "\n".join(lines) + "\n"

    def submit(self) -> str:
        """Writes the script, queues it, and returns the job's id."""
        script = self.script()
        if not shutil.which("sbatch"):
            raise SeqloomError("sbatch is not on this machine; --dry-run prints the script")
        write_text(self.folder / "config.yaml", dump_config(self.config))
        write_text(self.folder / "job.sh", script)
        # SBATCH_* variables beat the script's options, and yield to the command line's.
        return slurm("sbatch", "--parsable", *self._options(), str(self.folder / "job.sh")).partition(";")[0]

    def _options(self) -> list[str]:
        asked = self.resources
        log = str(self.folder / "job.log")
        values = {
            "job-name": self.config.out.name,
            "nodes": asked.nodes,
            "ntasks-per-node": asked.tasks_per_node or asked.gpus_per_node or 1,
            "gpus-per-node": asked.gpus_per_node or None,
            "cpus-per-task": asked.cpus_per_task or (4 if asked.gpus_per_node else None),
            "time": asked.time,
            "partition": asked.partition,
            "account": asked.account,
            # SLURM may signal up to a minute early, and a short job must not spend its time saving.
            "signal": f"USR1@{min(_MAX_NOTICE_SECONDS, _seconds(asked.time) // 4)}",
            # `%` starts a pattern, unless the path has a backslash, which then needs escaping itself.
            "output": log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%"),
            "open-mode": "append",
        }
        options = [f"--{name}={value}" for name, value in values.items() if value is not None]
        return [*options, "--requeue", *asked.sbatch]


def _directive(option: str) -> str:
    """An option as sbatch reads it from a script, where quotes, spaces and `#` mean something."""
    name, equals, value = option.partition("=")
    if not re.fullmatch(r"--[a-z][\w-]*", name) or re.search("[\r\n]", value):
        raise SeqloomError(f"{option!r} is not an sbatch option on one line, such as --mem=64G")
    if not re.fullmatch(r"[\w@%+=:,./-]*", value):
        value = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return name + equals + value


def _seconds(time: str) -> int:
    """SLURM's forms are M, M:S, H:M:S, D-H, D-H:M and D-H:M:S."""
    match = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", time)
    if not match:
        raise SeqloomError(f"--time {time!r} is not a SLURM time, such as 30, 4:00:00 or 2-12")
    days = match[1]
    fields = [int(field) for field in match[2].split(":")]
    units = (3600, 60, 1) if days or len(fields) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(field * unit for field, unit in zip(fields, units, strict=False))
