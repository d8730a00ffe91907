"""Runs the checks, and prints what they find."""

from collections.abc import Iterator
from contextlib import ExitStack

from seqloom.config import HardwareConfig, RunConfig
from seqloom.diagnosis.experiment import check_experiment
from seqloom.diagnosis.findings import Finding
from seqloom.diagnosis.machine import check_machine
from seqloom.trainer.engine import Ranks


def examine(config: RunConfig | None) -> bool:
    """Whether all is well. Under a launcher, every rank takes part and the main one prints."""
    ranks, problems = Ranks((config.hardware if config else HardwareConfig()).hang_minutes), 0
    with ranks.together(), ExitStack() as until_done:
        for item in _items(config, ranks, until_done):
            problems += isinstance(item, Finding) and item.level == "problem"
            if ranks.is_main:
                print(item, flush=True)
        if ranks.is_main:
            print(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found", flush=True)
        return not ranks.gather(problems)[0]


def _items(config: RunConfig | None, ranks: Ranks, until_done: ExitStack) -> Iterator[Finding | str]:
    yield from check_machine(config, ranks)
    if config:
        yield from check_experiment(config, ranks, until_done)
