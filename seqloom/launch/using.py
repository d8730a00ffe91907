"""The commands that use a trained model."""

import json
from itertools import count, tee
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import seqloom
from seqloom.console import say
from seqloom.errors import SeqloomError
from seqloom.launch.arguments import AsJson

if TYPE_CHECKING:
    from seqloom.config import SearchConfig
    from seqloom.inference.translator import Translation

Models = Annotated[
    list[str],
    Argument(
        metavar="MODEL...",
        help="A run folder, a checkpoint, a model folder, wandb://… or OWNER/NAME on the hub; several are an ensemble.",
    ),
]
Output = Annotated[Path | None, Option("--output", "-o", help="[default: standard output]")]
Beam = Annotated[int | None, Option(help="Hypotheses per sentence; 1 is greedy.  [default: 5]")]
LengthPenalty = Annotated[float | None, Option(help="Scores are divided by length to this power.  [default: 1]")]
BatchTokens = Annotated[int | None, Option(help="Source tokens times beam in a batch.  [default: 8192; more on a GPU]")]
Prefix = Annotated[str | None, Option(help="One that the model was trained with, to put before each line.")]
Device = Annotated[str | None, Option(help="Such as cpu, cuda:1 or mps.  [default: a CUDA GPU, if there is one]")]
Sample = Annotated[bool, Option("--sample", help="Draw each token by its probability, with no beam.")]
Temperature = Annotated[float | None, Option(help="Of sampling.  [default: 1]")]
TopK = Annotated[int | None, Option(help="Sample among this many tokens.")]
TopP = Annotated[float | None, Option(help="Sample among the likeliest tokens that make up this share.")]
Seed = Annotated[int | None, Option(help="Of sampling.  [default: 1]")]


def translate(
    models: Models,
    source: Annotated[Path | None, Option("--input", "-i", help="[default: standard input]")] = None,
    output: Output = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    n_best: Annotated[
        int | None, Option(help="Print this many for each line, as NUMBER, SCORE, TEXT with tabs.")
    ] = None,
    sample: Sample = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    prefix: Prefix = None,
    batch_tokens: BatchTokens = None,
    device: Device = None,
) -> None:
    """Translate text of any size: one line out for each line in."""
    sampling = {"sample": sample, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    search = _search(
        beam=beam, length_penalty=length_penalty, n_best=n_best, prefix=prefix, batch_tokens=batch_tokens, **sampling
    )

    from seqloom.data.text import read_lines
    from seqloom.inference.predictor import chunked
    from seqloom.launch.lines import count_ahead, standard_input, write_answers

    total = count_ahead(read_lines(source), [source], output) if source else None
    chunks = seqloom.load(models, device, "translate").stream(
        chunked(read_lines(source)) if source else standard_input(output), search
    )
    numbers = count(1)

    def answer(found: "list[Translation]") -> str:
        number = next(numbers)
        return "\n".join(f"{number}\t{each.score:.4f}\t{each.text}" for each in found) if n_best else found[0].text

    write_answers("Translating", (list(map(answer, chunk)) for chunk in chunks), total, output)


def score(
    models: Models,
    source: Annotated[Path, Option(help="Sentences.")],
    target: Annotated[Path, Option(help="Their translations, line by line.")],
    output: Output = None,
    per_token: Annotated[bool, Option("--per-token", help="Divide by the target's tokens.")] = False,
    prefix: Prefix = None,
    batch_tokens: BatchTokens = None,
    device: Device = None,
) -> None:
    """Print each target's log-probability given its source. For filtering and reranking."""
    from seqloom.data.text import read_parallel
    from seqloom.inference.predictor import chunked
    from seqloom.launch.lines import count_ahead, write_answers

    search = _search(prefix=prefix, batch_tokens=batch_tokens)
    total = count_ahead(read_parallel(source, target), [source, target], output)
    pairs = chunked(row[1:] for row in read_parallel(source, target))
    chunks = seqloom.load(models, device, "translate").stream_scores(pairs, search, per_token)
    write_answers("Scoring", ([f"{each:.6f}" for each in chunk] for chunk in chunks), total, output)


def predict(
    models: Models,
    source: Annotated[
        Path | None, Option("--input", "-i", help="Lines, a table, CoNLL-U, or images.  [default: standard input]")
    ] = None,
    output: Output = None,
    beam: Annotated[int | None, Option(help="Hypotheses.  [default: 5 to translate, 1 to continue a prompt]")] = None,
    sample: Sample = False,
    temperature: Temperature = None,
    top_k: TopK = None,
    top_p: TopP = None,
    seed: Seed = None,
    prefix: Prefix = None,
    batch_tokens: BatchTokens = None,
    device: Device = None,
) -> None:
    """Answer with a model of any task. Each input gets a line: a label, tags, a continuation or a translation."""
    sampling = {"sample": sample or None, "temperature": temperature, "top_k": top_k, "top_p": top_p, "seed": seed}
    search = _search(beam=beam, prefix=prefix, batch_tokens=batch_tokens, **sampling)

    from seqloom.inference.predictor import chunked
    from seqloom.launch.lines import count_ahead, standard_input, write_answers

    def as_line(given: object, answer: str) -> str:
        """Nothing else tells which of a folder's files an answer is for."""
        return (f"{given}\t{answer}" if source and source.is_dir() else answer).replace("\n", "\\n")

    predictor = seqloom.load(models, device)
    total = count_ahead(predictor.inputs_in(source), [source], output) if source else None
    inputs, again = tee(chunked(predictor.inputs_in(source)) if source else standard_input(output))
    chunks = (list(map(as_line, next(again), answers)) for answers in predictor.stream_answers(inputs, search))
    write_answers("Predicting", chunks, total, output)


def evaluate(
    models: Models,
    source: Annotated[str, Option(help="Lines; or without --reference, a file, folder or {…} as in data.valid.")],
    reference: Annotated[list[Path] | None, Option(help="The right answers, line by line.")] = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    prefix: Prefix = None,
    batch_tokens: BatchTokens = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Score a model on a test set. It uses sacreBLEU, accuracy or perplexity, as suits its task."""
    search = _search(beam=beam, length_penalty=length_penalty, batch_tokens=batch_tokens, prefix=prefix)

    from seqloom.config.loading import parse_value
    from seqloom.inference.metrics import as_line

    if reference and len(reference) > 1:
        raise SeqloomError(f"--reference is given {len(reference)} times, and evaluate scores against one")
    answers = reference[0] if reference else None
    examples: Any = source if answers else parse_value(source, "--source")
    scores = seqloom.load(models, device).evaluate(examples, answers, **search.model_dump(exclude_unset=True))
    print(json.dumps(scores) if as_json else as_line(scores))


def export(
    model: Annotated[str, Argument(metavar="MODEL")],
    folder: Annotated[Path, Argument(metavar="DIR")],
    form: Annotated[str, Option("--format", help="hf, for transformers, or ctranslate2.")],
    quantization: Annotated[str, Option(help="For ctranslate2: float32, float16 or int8.")] = "float32",
    force: Annotated[bool, Option("--force", help="Write into a folder that is not empty.")] = False,
) -> None:
    """Write a translator for another library, and check it there."""
    difference = seqloom.export(model, folder, form, quantization, force)
    say(f"Checked: its log-probabilities differ from seqloom's by {difference:.1g} a token. README.md shows its use")
    print(folder)


def _search(**options: float | str | None) -> "SearchConfig":
    from seqloom.config import SearchConfig, check

    return check(SearchConfig, {name: value for name, value in options.items() if value is not None})
