"""Runs the checks, and prints what they find."""

from collections.abc import Iterator
from contextlib import ExitStack

from seqloom.config import HardwareConfig, RunConfig, load_config
from seqloom.device import backend_of
from seqloom.diagnostics.experiment import check_experiment
from seqloom.diagnostics.findings import Finding
from seqloom.diagnostics.machine import check_machine
from seqloom.trainer.bench import prepare_workload
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Hardware, resolve_hardware
from seqloom.trainer.trial import Report, run_trial
from seqloom.utils.errors import SeqloomError


def examine(config: RunConfig | None) -> bool:
    """Returns whether all is well. Under a launcher, every rank takes part and the main one prints."""
    ranks = Ranks(config.hardware if config else HardwareConfig())
    problems = 0
    with ranks.together(), ExitStack() as exit_stack:
        for item in _items(config, ranks, exit_stack):
            if isinstance(item, Finding) and item.level == "problem":
                problems += 1
            if ranks.is_main:
                print(item, flush=True)
        if ranks.is_main:
            print(f"\n{problems or 'No'} {'problem' if problems == 1 else 'problems'} found", flush=True)
        return not ranks.gather(problems)[0]


def _items(config: RunConfig | None, ranks: Ranks, exit_stack: ExitStack) -> Iterator[Finding | str]:
    asked = config.hardware.trial if config else "auto"
    hardware = None
    # It comes first, because the other checks take the GPU, and one in exclusive mode serves only one process.
    if asked is True or (asked == "auto" and backend_of(ranks.device).is_accelerator):
        try:
            hardware, report = _trial(config, ranks, exit_stack)
            yield str(report)
            yield Finding("ok", "trial", "the table above is Markdown, for pasting into a bug report")
        except SeqloomError as error:
            yield Finding("problem", "trial", str(error))
    yield from check_machine(config, ranks)
    if config:
        yield from check_experiment(config, ranks, hardware, exit_stack)


def _trial(config: RunConfig | None, ranks: Ranks, exit_stack: ExitStack) -> tuple[Hardware, Report]:
    """Runs the start-up trial afresh, and replaces its cached results. Without a config, it is for `base`."""
    asked = config.with_settings("data", cache=config.cache) if config else load_config("base")
    workload, _ = prepare_workload(asked, ranks, exit_stack)
    hardware, _, report = run_trial(workload, resolve_hardware(workload.config, ranks), ranks, use_cache=False)
    return hardware, report
