"""The `seqloom` command. Each command imports what it needs, so that `--help` is instant."""

import json
import sys
from typing import Annotated

import typer
from typer import Argument, Option

import seqloom
from seqloom.allocator import restart_without_small_caches
from seqloom.console import say
from seqloom.errors import Interrupted, SeqloomError
from seqloom.launch.arguments import AsJson, Config, Overrides
from seqloom.launch.plot import plot
from seqloom.launch.using import evaluate, export, predict, score, translate

app = typer.Typer(
    help="Train Seq2Seq Transformers: from two text files to a translator.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

app.add_typer(plot, name="plot")


@app.command()
def train(config: Config, overrides: Overrides = None) -> None:
    """Train a model. The same command again resumes."""
    from seqloom.launch.job import leaving_verdict

    try:
        with leaving_verdict():
            seqloom.train(config, *overrides or ())
    except Interrupted as stop:
        say("Saved and stopped. The same command again resumes.")
        raise typer.Exit(128 + stop.signal_number) from None


@app.command()
def data(config: Config, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Prepare the corpora, and report what is in them."""
    from seqloom.config import load_config

    settings = load_config(config, overrides or ())

    if settings.data.stream:
        raise SeqloomError("data.stream has no store to prepare: set data.stream=false to make one and see its report")

    from seqloom.data.report import as_text, report
    from seqloom.trainer.dry_run import DryRun

    dry_run, surveyed = DryRun.of(settings)
    facts = report(dry_run.config, surveyed, dry_run.prepared)
    print(json.dumps(facts) if as_json else as_text(facts))


for command in (translate, score, predict, evaluate, export):
    app.command()(command)


@app.command()
def doctor(
    config: Annotated[str | None, Argument(metavar="[CONFIG]", help="Check this experiment too.")] = None,
    overrides: Overrides = None,
) -> None:
    """Check the machine and an experiment. With CONFIG: the data, the masks, and that the model can learn."""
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
    """Measure training speed and memory. Without a corpus, it uses random tokens."""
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
    """Train under SLURM. The job requeues itself until the run is done. Prints its id."""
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
    """Train from your own batch script. As its last line, this starts the ranks and requeues the job."""
    from seqloom.config import load_config
    from seqloom.launch.job import supervise

    raise typer.Exit(supervise(load_config(config, overrides or ()), [config, *(overrides or ())]))


def main() -> None:
    if sys.argv[1:2] in (["train"], ["bench"]):
        restart_without_small_caches()
    try:
        app(prog_name="seqloom")
    except SeqloomError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
