"""The `seqloom` command. Each command imports what it needs, so that `--help` is instant."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

import seqloom
from seqloom.console import say
from seqloom.errors import Interrupted, SeqloomError

if TYPE_CHECKING:
    from seqloom.config import SearchConfig

app = typer.Typer(
    help="Train Seq2Seq Transformers: from two text files to a translator.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Config = Annotated[str, Argument(metavar="CONFIG", help="A YAML file, or a preset: demo, tiny, small, base, big.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=500.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A run folder, a checkpoint or a model folder.")]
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
    model: Model,
    source: Annotated[Path | None, Option("--input", "-i", help="[default: standard input]")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="[default: standard output]")] = None,
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    batch_tokens: BatchTokens = None,
    prefix: Prefix = None,
    device: Device = None,
) -> None:
    """Translate text: one line out for each line in."""
    from seqloom.data.text import decode, read_lines, split_lines

    search = _search(beam=beam, length_penalty=length_penalty, batch_tokens=batch_tokens, prefix=prefix)
    if source and output and output.is_file() and output.samefile(source):
        raise SeqloomError(f"{output} is both the input and the output")
    translator = seqloom.load(model, device)
    # All input is read first, so that a bad line is found before the output is overwritten.
    lines = list(
        read_lines(source) if source else split_lines(decode(sys.stdin.buffer, "standard input"), "standard input")
    )
    with output.open("wb") if output else nullcontext(sys.stdout.buffer) as file:
        file.writelines(f"{text}\n".encode() for text in translator.stream(lines, search))


@app.command()
def evaluate(
    model: Model,
    source: Annotated[Path, Option(help="The text to translate.")],
    reference: Annotated[Path, Option(help="Its translation, line by line.")],
    beam: Beam = None,
    length_penalty: LengthPenalty = None,
    batch_tokens: BatchTokens = None,
    prefix: Prefix = None,
    device: Device = None,
    as_json: AsJson = False,
) -> None:
    """Translate a test set, and score it with sacreBLEU."""
    from seqloom.data.text import read_parallel
    from seqloom.inference.metrics import Scorer

    search = _search(beam=beam, length_penalty=length_penalty, batch_tokens=batch_tokens, prefix=prefix)
    _, sources, references = zip(*read_parallel(source, reference), strict=True)
    scorer = Scorer(references)
    texts = list(seqloom.load(model, device).stream(sources, search))
    bleu, chrf, signature = scorer.bleu(texts), scorer.chrf(texts), scorer.signature
    line = f"BLEU {bleu:.2f}  chrF {chrf:.2f}  {signature}"
    print(json.dumps({"bleu": bleu, "chrf": chrf, "signature": signature}) if as_json else line)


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
