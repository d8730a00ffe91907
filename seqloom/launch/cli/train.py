"""`seqloom train`."""

import typer

import seqloom
from seqloom.launch.cli.options import Config, Overrides
from seqloom.utils.console import say
from seqloom.utils.errors import Interrupted


def train(config: Config, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes."""
    from seqloom.launch.slurm.job import reporting_exit_reason

    try:
        with reporting_exit_reason():
            seqloom.train(config, *overrides or ())
    except Interrupted as stop:
        say("Saved and stopped. The same command again resumes.")
        raise typer.Exit(128 + stop.signal_number) from None
