"""`seqloom predict`."""

from itertools import tee
from pathlib import Path
from typing import Annotated

from typer import Option

import seqloom
from seqloom.launch.cli import options


def predict(
    models: options.Models,
    source: Annotated[
        Path | None, Option("--input", "-i", help="Lines, a table, CoNLL-U, or images.  [default: standard input]")
    ] = None,
    output: options.Output = None,
    beam: Annotated[int | None, Option(help="Hypotheses.  [default: 5 to translate, 1 to continue a prompt]")] = None,
    sample: options.Sample = False,
    temperature: options.Temperature = None,
    top_k: options.TopK = None,
    top_p: options.TopP = None,
    seed: options.Seed = None,
    prefix: options.Prefix = None,
    batch_tokens: options.BatchTokens = None,
    device: options.Device = None,
) -> None:
    """Predict with a model of any task. Each input gets a line: a label, tags, a continuation or a translation."""
    search = options.search_config(
        beam=beam,
        sample=sample or None,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        prefix=prefix,
        batch_tokens=batch_tokens,
    )

    from seqloom.inference.predictor import in_chunks
    from seqloom.launch.cli.lines import count_ahead, standard_input, write_outputs

    def as_line(given: object, prediction: str) -> str:
        if source and source.is_dir():  # nothing else would tell which file a prediction is for
            prediction = f"{given}\t{prediction}"
        return prediction.replace("\n", "\\n")

    predictor = seqloom.load(models, device)
    total = count_ahead(predictor.read_inputs(source), [source], output) if source else None
    inputs, shown_inputs = tee(in_chunks(predictor.read_inputs(source)) if source else standard_input(output))
    predictions = predictor.stream(inputs, search)
    lines = (list(map(as_line, next(shown_inputs), chunk)) for chunk in predictions)
    write_outputs("Predicting", lines, total, output)
