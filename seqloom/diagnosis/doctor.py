"""Runs the checks, and prints what they find."""

from collections.abc import Iterator
from contextlib import ExitStack

from seqloom.config import HardwareConfig, RunConfig, load_config
from seqloom.device import backend_of
from seqloom.diagnosis.experiment import check_experiment
from seqloom.diagnosis.findings import Finding
from seqloom.diagnosis.machine import check_machine
from seqloom.errors import SeqloomError
from seqloom.trainer.bench import prepare_job
from seqloom.trainer.engine import Hardware, Ranks, resolve_hardware
from seqloom.trainer.engine.trial import Report, run_trial


def examine(config: RunConfig | None) -> bool:
    """Whether all is well. Under a launcher, every rank takes part and the main one prints."""
    ranks, problems = Ranks(config.hardware if config else HardwareConfig()), 0
    with ranks.together(), ExitStack() as until_done:
        for item in _items(config, ranks, until_done):
            problems += isinstance(item, Finding) and item.level == "problem"
            if ranks.is_main:
                print(item, flush=True)
        if ranks.is_main:
            print(f"\n{problems or 'No'} problem{'s' * (problems != 1)} found", flush=True)
        return not ranks.gather(problems)[0]


def _items(config: RunConfig | None, ranks: Ranks, until_done: ExitStack) -> Iterator[Finding | str]:
    asked = config.hardware.trial if config else "auto"
    hardware = None
    # It comes first, because the other checks take the GPU, and one in exclusive mode serves only one process.
    if backend_of(ranks.device).is_accelerator if asked == "auto" else asked:
        try:
            hardware, report = _trial(config, ranks, until_done)
            yield str(report)
            yield Finding("ok", "trial", "the table above is Markdown, for pasting into a bug report")
        except SeqloomError as error:
            yield Finding("problem", "trial", str(error))
    yield from check_machine(config, ranks)
    if config:
        yield from check_experiment(config, ranks, hardware, until_done)


def _trial(config: RunConfig | None, ranks: Ranks, until_done: ExitStack) -> tuple[Hardware, Report]:
    """Afresh, and its results replace the cached ones. Without a config, it is for `base` on random tokens."""
    asked = config.with_settings("data", cache=config.cache) if config else load_config("base")
    job = ranks.on_main(lambda: prepare_job(asked, until_done))
    hardware, _, report = run_trial(job.workload(), resolve_hardware(job.config, ranks), ranks, use_cache=False)
    return hardware, report
