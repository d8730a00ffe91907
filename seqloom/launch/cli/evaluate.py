"""`seqloom evaluate`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

import seqloom
from seqloom.launch.cli import options
from seqloom.utils.errors import SeqloomError


def evaluate(
    models: options.Models,
    source: Annotated[str, Option(help="Lines; or without --reference, a file, folder or {…} as in data.valid.")],
    reference: Annotated[list[Path] | None, Option(help="The right outputs, line by line.")] = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    prefix: options.Prefix = None,
    batch_tokens: options.BatchTokens = None,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Score a model on a test set. It uses sacreBLEU, accuracy or perplexity, as suits its task."""
    search = options.search_config(beam=beam, length_penalty=length_penalty, batch_tokens=batch_tokens, prefix=prefix)

    from seqloom.config.loading import parse_value
    from seqloom.metrics import format_scores

    if reference and len(reference) > 1:
        raise SeqloomError(f"--reference is given {len(reference)} times, and evaluate scores against one")
    test_set = (source, reference[0]) if reference else (parse_value(source, "--source"),)
    scores = seqloom.load(models, device).evaluate(*test_set, **search.model_dump(exclude_unset=True))
    print(json.dumps(scores) if as_json else format_scores(scores))
