"""Arguments and options that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from seqloom.config import SearchConfig

Config = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a preset such as demo, small or base.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=500.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]

Models = Annotated[
    list[str],
    Argument(
        metavar="MODEL...",
        help="A run folder, a checkpoint, a model folder, wandb://… or OWNER/NAME on the hub; several are an ensemble.",
    ),
]
Output = Annotated[Path | None, Option("--output", "-o", help="[default: standard output]")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda:1 or mps.  [default: a CUDA GPU, if there is one]")]

Beam = Annotated[int | None, Option(help="Hypotheses per sentence; 1 is greedy.  [default: 5]")]
LengthPenalty = Annotated[float | None, Option(help="Scores are divided by length to this power.  [default: 1]")]
BatchTokens = Annotated[int | None, Option(help="Source tokens times beam in a batch.  [default: 8192; more on a GPU]")]
Prefix = Annotated[str | None, Option(help="One that the model was trained with, to put before each line.")]

Sample = Annotated[bool, Option("--sample", help="Draw each token by its probability, with no beam.")]
Temperature = Annotated[float | None, Option(help="The sampling temperature.  [default: 1]")]
TopK = Annotated[int | None, Option(help="Sample among this many tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that make up this share.")]
Seed = Annotated[int | None, Option(help="The sampling seed.  [default: 1]")]


def search_config(**options: float | str | None) -> "SearchConfig":
    """The search settings from the options that were given. The others are None."""
    from seqloom.config import SearchConfig, check

    return check(SearchConfig, {name: value for name, value in options.items() if value is not None})
