"""A run's `run.json`, with which each later start is compared."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from seqloom.config import RunConfig, stored_config
from seqloom.utils.files import read_json, write_json

RECORD = "run.json"


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The names are the file's keys, and those with a default are not in every format."""

    id: str
    config: RunConfig
    digests: dict[str, str]  # of the corpora, and of the files that the run began with
    bf16: dict[str, bool] = field(default_factory=dict)  # whether it was faster, by processor
    trials: dict[str, Any] = field(default_factory=dict)  # the reports of start-up trials, by key
    held_out: str | None = None  # `HeldOut.record`
    commits: dict[str, str] = field(default_factory=dict)  # of the data sets on the hub
    minutes: float | None = None  # the largest time budget that has been turned into updates
    first_steps: int | None = None  # what the first time budget came to. The warm-up was fitted to these

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_json(path)
        values = {each.name: stored[each.name] for each in fields(cls) if each.name in stored}
        config = stored_config(values.pop("config"))
        if values.get("minutes"):
            values.setdefault("first_steps", config.train.steps)
        return cls(config=config, **values)

    def write(self, path: Path, owner: str) -> None:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        write_json(path, values | {"owner": owner, "config": self.config.as_dict()})
