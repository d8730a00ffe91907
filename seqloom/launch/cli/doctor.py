"""`seqloom doctor`."""

from typing import Annotated

import typer

from seqloom.launch.cli.options import Overrides


def doctor(
    config: Annotated[str | None, typer.Argument(metavar="[CONFIG]", help="Check this experiment too.")] = None,
    overrides: Overrides = None,
) -> None:
    """Check the machine and an experiment. With CONFIG: the data, the masks, and that the model can learn."""
    from seqloom.config import load_config

    settings = load_config(config, overrides or ()) if config else None

    from seqloom.diagnostics.doctor import examine

    raise typer.Exit(0 if examine(settings) else 1)
