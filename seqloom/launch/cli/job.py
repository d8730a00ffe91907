"""`seqloom job`."""

import typer

from seqloom.launch.cli.options import Config, Overrides


def job(config: Config, overrides: Overrides = None) -> None:
    """Train from your own batch script. As its last line, this starts the ranks and requeues the job."""
    from seqloom.config import load_config
    from seqloom.launch.slurm.job import supervise

    overrides = overrides or []
    raise typer.Exit(supervise(load_config(config, overrides), [config, *overrides]))
