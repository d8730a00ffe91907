"""`seqloom score`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import seqloom
from seqloom.launch.cli import options


def score(
    models: options.Models,
    source: Annotated[Path, Option(help="Sentences.")],
    target: Annotated[Path, Option(help="Their translations, line by line.")],
    output: options.Output = None,
    per_token: Annotated[bool, Option("--per-token", help="Divide by the target's tokens.")] = False,
    prefix: options.Prefix = None,
    batch_tokens: options.BatchTokens = None,
    device: options.Device = None,
) -> None:
    """Print each target's log-probability given its source. For filtering and reranking."""
    from seqloom.data.text import read_parallel
    from seqloom.inference.predictor import in_chunks
    from seqloom.launch.cli.lines import count_ahead, write_outputs

    search = options.search_config(prefix=prefix, batch_tokens=batch_tokens)
    total = count_ahead(read_parallel(source, target), [source, target], output)
    pairs = in_chunks(row[1:] for row in read_parallel(source, target))
    scores = seqloom.load(models, device, "translate").stream_scores(pairs, search, per_token)
    write_outputs("Scoring", ([f"{each:.6f}" for each in chunk] for chunk in scores), total, output)
