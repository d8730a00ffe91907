"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

Config = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a preset such as demo, small or base.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=500.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]
