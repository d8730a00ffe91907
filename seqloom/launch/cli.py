"""The `seqloom` command. Each command imports what it needs, so that `--help` is instant."""

import json
import sys
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import seqloom
from seqloom.console import say
from seqloom.errors import Interrupted, SeqloomError
from seqloom.launch.arguments import Config, Overrides
from seqloom.launch.plot import plot

if TYPE_CHECKING:
    from seqloom.config import SearchConfig
    from seqloom.inference.translator import Translation

app = typer.Typer(
    help="Train Seq2Seq Transformers: from two text files to a translator.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(plot, name="plot")

Models = Annotated[
    list[str],
    Argument(
        metavar="MODEL...", help="A run folder, a checkpoint, a model folder or wandb://…; several are an ensemble."
    ),
]
Output = Annotated[Path | None, Option("--output", "-o", help="[default: standard output]")]
Beam = Annotated[int | None, Option(help="Hypotheses per sentence; 1 is greedy.  [default: 5]")]
LengthPenalty = Annotated[float | None, Option(help="Scores are divided by length to this power.  [default: 1]")]
BatchTokens = Annotated[int | None, Option(help="Source tokens times beam, in one batch.  [default: 8192]")]
Prefix = Annotated[str | None, Option(help="One that the model was trained with, to put before each line.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1.  [default: the GPU, if there is one]")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


@app.command()
def train(config: Config, overrides: Overrides = None) -> None:
    """Train a translator. The same command again resumes."""
    from seqloom.launch.job import leaving_verdict

    try:
        with leaving_verdict():
            seqloom.train(config, *overrides or ())
    except Interrupted as stop:
        say("Saved and stopped. The same command again resumes.")
        raise typer.Exit(128 + stop.signal_number) from None


@app.command()
def data(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Prepare the corpora ahead of training, and report what is in them."""
    from seqloom.config import load_config

    settings = load_config(config, overrides or ())

    from seqloom.data.report import as_text, report

    facts = report(settings)
    print(json.dumps(facts) if as_json else as_text(facts))


@app.command()
def translate(
    models: Models,
    source: Annotated[Path | None, Option("--input", "-i", help="[default: standard input]")] = None,
    output: Output = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    n_best: Annotated[
        int | None, Option(help="Print this many for each line, as NUMBER, SCORE, TEXT with tabs.")
    ] = None,
    sample: Annotated[bool, Option("--sample", help="Draw each token by its probability, with no beam.")] = False,
    temperature: Annotated[float | None, Option(help="Of sampling.  [default: 1]")] = None,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample among the likeliest tokens that make up this share.")] = None,
    seed: Annotated[int | None, Option(help="Of sampling.  [default: 1]")] = None,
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
    from seqloom.inference.translator import chunked
    from seqloom.launch.lines import count_ahead, standard_input, write_answers

    total = count_ahead(read_lines(source), [source], output) if source else None
    chunks = seqloom.load(models, device).stream(chunked(read_lines(source)) if source else standard_input(), search)
    numbers = count(1)

    def answer(found: "list[Translation]") -> str:
        number = next(numbers)
        return "\n".join(f"{number}\t{each.score:.4f}\t{each.text}" for each in found) if n_best else found[0].text

    write_answers("Translating", (list(map(answer, chunk)) for chunk in chunks), total, output)


@app.command()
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
    """Print each target's log-probability given its source, for filtering and reranking."""
    from seqloom.data.text import read_parallel
    from seqloom.inference.translator import chunked
    from seqloom.launch.lines import count_ahead, write_answers

    search = _search(prefix=prefix, batch_tokens=batch_tokens)
    total = count_ahead(read_parallel(source, target), [source, target], output)
    pairs = chunked(row[1:] for row in read_parallel(source, target))
    chunks = seqloom.load(models, device).stream_scores(pairs, search, per_token)
    write_answers("Scoring", ([f"{each:.6f}" for each in chunk] for chunk in chunks), total, output)


@app.command()
def evaluate(
    models: Models,
    source: Annotated[Path, Option(help="The text to translate.")],
    reference: Annotated[Path, Option(help="Its translation, line by line.")],
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    prefix: Prefix = None,
    batch_tokens: BatchTokens = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Translate a test set, and score it with sacreBLEU."""
    from seqloom.data.text import read_parallel
    from seqloom.inference.metrics import Scorer
    from seqloom.inference.translator import chunked

    search = _search(beam=beam, length_penalty=length_penalty, batch_tokens=batch_tokens, prefix=prefix)
    _, sources, references = zip(*read_parallel(source, reference), strict=True)
    scorer = Scorer(references)
    texts = [best.text for chunk in seqloom.load(models, device).stream(chunked(sources), search) for [best] in chunk]
    bleu, chrf, signature = scorer.bleu(texts), scorer.chrf(texts), scorer.signature
    line = f"BLEU {bleu:.2f}  chrF {chrf:.2f}  {signature}"
    print(json.dumps({"bleu": bleu, "chrf": chrf, "signature": signature}) if as_json else line)


@app.command()
def doctor(
    config: Annotated[str | None, Argument(metavar="[CONFIG]", help="Check this experiment too.")] = None,
    overrides: Overrides = None,
) -> None:
    """Check the machine, and with CONFIG the data, the masks and that the model can learn."""
    from seqloom.config import load_config

    settings = load_config(config, overrides or ()) if config else None

    from seqloom.diagnosis.doctor import examine

    raise typer.Exit(0 if examine(settings) else 1)


@app.command()
def bench(
    config: Config,
    overrides: Overrides = None,
    seconds: Annotated[float, Option(min=0, help="Time to warm up for, and then to measure for.")] = 10,
    as_json: AsJson = False,
) -> None:
    """Measure training speed and memory, on random tokens if CONFIG has no corpus."""
    from seqloom.config import load_config

    settings = load_config(config, overrides or ())

    from seqloom.trainer.bench import bench

    if figures := bench(settings, seconds):
        line = "{tokens_per_s:,.0f} target tokens/s  MFU {mfu:.1%}  peak memory {peak_memory_mb:,.0f} MB"
        print(json.dumps(figures) if as_json else line.format(**figures))


@app.command()
def submit(
    config: Config,
    time: Annotated[str, Option(help="SLURM's time limit for each start, such as 4:00:00.")],
    overrides: Overrides = None,
    nodes: Annotated[int, Option(min=1)] = 1,
    gpus_per_node: Annotated[int, Option(min=0)] = 1,
    tasks_per_node: Annotated[int | None, Option(min=1, help="Ranks.  [default: one for each GPU]")] = None,
    cpus_per_task: Annotated[int | None, Option(min=1, help="[default: 4 with GPUs]")] = None,
    partition: str | None = None,
    account: str | None = None,
    setup: Annotated[list[str] | None, Option(help="A shell line to run first. May be repeated.")] = None,
    sbatch: Annotated[list[str] | None, Option(help="As in --sbatch=--mem=64G. May be repeated.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the script, and write nothing.")] = False,
) -> None:
    """Train under SLURM, in a job that requeues itself until the run is done. Prints the job's id."""
    from seqloom.config import load_config
    from seqloom.launch.submit import Resources, Submission

    resources = Resources(
        nodes, gpus_per_node, time, tasks_per_node, cpus_per_task, partition, account, sbatch or (), setup or ()
    )
    submission = Submission(load_config(config, overrides or ()), resources)
    if dry_run:
        print(submission.script(), end="")
    else:
        print(submission.submit())
        say(f"Submitted. The log will be {submission.folder / 'job.log'}")


@app.command()
def job(config: Config, overrides: Overrides = None) -> None:
    """The last line of a batch script: trains on the job's tasks, and requeues the job when needed."""
    from seqloom.config import load_config
    from seqloom.launch.job import supervise

    raise typer.Exit(supervise(load_config(config, overrides or ()).out, [config, *(overrides or ())]))


def _search(**options: float | str | None) -> "SearchConfig":
    from seqloom.config import SearchConfig, check

    return check(SearchConfig, {name: value for name, value in options.items() if value is not None})


def main() -> None:
    try:
        app(prog_name="seqloom")
    except SeqloomError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
