"""What a trial found: the table that is printed, and the record that spares later starts the work."""

import json
import os
import platform
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from hashlib import sha256
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import torch

from seqloom.device import backend_of
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine.hardware import Hardware
from seqloom.trainer.engine.memory import parameter_count
from seqloom.trainer.trial.workload import Workload
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import read_json, write_json


@dataclass(frozen=True)
class Candidate:
    """A way to train. Its fields are `hardware` keys, and their defaults the plain path."""

    device: str
    precision: str = "fp32"
    attention: str = "sdpa"
    cuda_graphs: bool = False
    triton: bool = False
    compile: bool = False

    @property
    def needs_compiler(self) -> bool:
        return self.compile or self.attention == "flex"

    def __str__(self) -> str:
        parts = [self.device, self.precision, self.attention]
        if self.cuda_graphs:
            parts.append("CUDA graphs")
        if self.triton:
            parts.append("Triton kernels")
        if self.compile:
            parts.append("compiled")
        return ", ".join(parts)


DECIDED_KEYS = [*(each.name for each in fields(Candidate)), "micro_tokens"]


@dataclass(frozen=True)
class Result:
    """What the trial found out about one candidate."""

    candidate: Candidate
    problem: str | None = None  # why it was passed over
    gradient_error: float | None = None
    tokens_per_s: float | None = None
    compile_seconds: float = 0.0
    agrees: bool = False  # one that is right may still have a problem, such as too little memory
    repeatable: bool = True  # a crash or a lack of memory may be of the moment, so it is not cached

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, "candidate": Candidate(**values["candidate"])})


@dataclass
class Report:
    """One trial's results and its choice."""

    setup: str  # the devices and versions
    asked: dict[str, Any]  # `DECIDED_KEYS`, before
    results: list[Result] = field(default_factory=list)
    chosen: dict[str, Any] = field(default_factory=dict)  # and after

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{**values, "results": [Result.from_dict(each) for each in values["results"]]})

    def answers(self, asked: Mapping[str, Any]) -> bool:
        """Whether each key is as it was, or names what was chosen, as a run's own config.yaml does."""
        return all(asked[key] in (self.asked[key], self.chosen[key]) for key in DECIDED_KEYS)

    def __str__(self) -> str:
        """A Markdown table, which reads as well in a terminal as in a bug report."""
        rows = [("Candidate", "Gradient error", "Tokens/s", "Result"), *map(self._row, self.results)]
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        rows.insert(1, ("-" * widths[0], "-" * widths[1], "-" * widths[2], "------"))
        lines = [f"| {a:{widths[0]}} | {b:>{widths[1]}} | {c:>{widths[2]}} | {d} |" for a, b, c, d in rows]
        return "\n".join([f"Trial on {self.setup}", "", *lines, ""])

    def _row(self, result: Result) -> tuple[str, str, str, str]:
        if result.problem:
            verdict = result.problem.replace("|", "\\|")
        elif asdict(result.candidate).items() <= self.chosen.items():
            verdict = f"chosen, with micro-batches of up to {self.chosen['micro_tokens']:,} tokens"
        else:
            verdict = "agrees"
        error = "" if result.gradient_error is None else f"{result.gradient_error:.1%}"
        speed = "" if result.tokens_per_s is None else f"{result.tokens_per_s:,.0f}"
        return str(result.candidate), "reference" if result is self.results[0] else error, speed, verdict


@dataclass
class Measurements:
    """What earlier trials of this key measured, kept in the user's cache folder for other runs."""

    results: list[Result] = field(default_factory=list)
    micro_tokens: dict[str, int] = field(default_factory=dict)  # by the probe's description

    @classmethod
    def read(cls, key: str) -> Self:
        try:
            stored = read_json(_cache_path(key))
            return cls([Result.from_dict(each) for each in stored["results"]], stored["micro_tokens"])
        except (OSError, RuntimeError, SeqloomError, KeyError, TypeError):  # it is only a cache
            return cls()

    def write(self, key: str) -> None:
        with suppress(OSError, RuntimeError):  # a compute node's home may be read-only
            write_json(_cache_path(key), asdict(self))


def describe_setup(hardware: Hardware, ranks: Ranks) -> str:
    names = ranks.gather(backend_of(ranks.device).name(ranks.device))
    devices = " and ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    versions = {"Python": platform.python_version(), "torch": torch.__version__}
    for package in ("seqloom", "triton", "deepspeed"):
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    listed = ", ".join(f"{name} {version}" for name, version in versions.items())
    return ranks.gather(f"{devices} ({hardware.memory / 2**30:.0f} GB), {hardware.settings.strategy}; {listed}")[0]


def trial_key(setup: str, workload: Workload, hardware: Hardware, ranks: Ranks) -> str:
    """A digest of the cards, the versions and the shape of the work."""
    config = workload.config
    ignored = {*DECIDED_KEYS, "trial", "hang_minutes", "deepspeed_config"}
    facts = [
        setup,
        DECIDED_KEYS,
        ranks.gather(backend_of(ranks.device).identity(ranks.device)),
        hardware.settings.model_dump(mode="json", exclude=ignored),
        hardware.tuning,
        all(ranks.gather(shutil.which(os.environ.get("CC", "cc")))),  # compiled candidates need it
        config.task,
        config.model.model_dump(mode="json", exclude={"init"}),
        config.train.model_dump(mode="json", include={"batch_tokens", "optimizer", "freeze"}),
        parameter_count(config),
        workload.weights_digest,  # trained weights may overflow where random ones do not
    ]
    return sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:24]


def _cache_path(key: str) -> Path:
    """Raises RuntimeError for a user without a home folder."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seqloom" / "trials" / f"{key}.json"
