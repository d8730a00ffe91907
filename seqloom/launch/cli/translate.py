"""`seqloom translate`."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import seqloom
from seqloom.launch.cli import options

if TYPE_CHECKING:
    from seqloom.tasks.translation import Translation


def translate(
    models: options.Models,
    source: Annotated[Path | None, Option("--input", "-i", help="[default: standard input]")] = None,
    output: options.Output = None,
    beam: options.Beam = None,
    length_penalty: options.LengthPenalty = None,
    n_best: Annotated[
        int | None, Option(help="Print this many for each line, as NUMBER, SCORE, TEXT with tabs.")
    ] = None,
    sample: options.Sample = False,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    prefix: options.Prefix = None,
    batch_tokens: options.BatchTokens = None,
    device: options.Device = None,
) -> None:
    """Translate text of any size: one line out for each line in."""
    search = options.search_config(
        beam=beam,
        length_penalty=length_penalty,
        n_best=n_best,
        sample=sample,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        prefix=prefix,
        batch_tokens=batch_tokens,
    )

    from seqloom.data.text import read_lines
    from seqloom.inference.predictor import in_chunks
    from seqloom.launch.cli.lines import count_ahead, standard_input, write_outputs

    total = count_ahead(read_lines(source), [source], output) if source else None
    translator = seqloom.load(models, device, "translate")
    lines = in_chunks(read_lines(source)) if source else standard_input(output)
    translations = translator.stream_n_best(lines, search)
    write_outputs("Translating", _as_n_best_rows(translations) if n_best else _as_text(translations), total, output)


def _as_text(chunks: "Iterable[list[list[Translation]]]") -> Iterator[list[str]]:
    for chunk in chunks:
        yield [n_best[0].text for n_best in chunk]


def _as_n_best_rows(chunks: "Iterable[list[list[Translation]]]") -> Iterator[list[str]]:
    line_numbers = count(1)
    for chunk in chunks:
        rows = []
        for n_best in chunk:
            number = next(line_numbers)
            rows.append("\n".join(f"{number}\t{each.score:.4f}\t{each.text}" for each in n_best))
        yield rows
