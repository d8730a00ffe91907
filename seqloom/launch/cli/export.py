"""`seqloom export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import seqloom
from seqloom.utils.console import say


def export(
    model: Annotated[str, Argument(metavar="MODEL")],
    folder: Annotated[Path, Argument(metavar="DIR")],
    format_name: Annotated[str, Option("--format", help="hf, for transformers, or ctranslate2.")],
    quantization: Annotated[str, Option(help="For ctranslate2: float32, float16 or int8.")] = "float32",
    force: Annotated[bool, Option("--force", help="Write into a folder that is not empty.")] = False,
) -> None:
    """Write a translator for another library, and check it there."""
    difference = seqloom.export(model, folder, format_name, quantization, force)
    say(f"Checked: its log-probabilities differ from seqloom's by {difference:.1g} a token. README.md shows its use")
    print(folder)
