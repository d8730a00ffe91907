"""The `seqloom` command, with a file for each subcommand. Each imports torch only when it runs."""

import sys
from typing import Annotated

import typer

import seqloom
from seqloom.launch.cli.bench import bench
from seqloom.launch.cli.data import data
from seqloom.launch.cli.doctor import doctor
from seqloom.launch.cli.evaluate import evaluate
from seqloom.launch.cli.export import export
from seqloom.launch.cli.job import job
from seqloom.launch.cli.plot import plot
from seqloom.launch.cli.predict import predict
from seqloom.launch.cli.score import score
from seqloom.launch.cli.submit import submit
from seqloom.launch.cli.train import train
from seqloom.launch.cli.translate import translate
from seqloom.utils.allocator import enable_tuning, restart_without_thread_caches
from seqloom.utils.console import say
from seqloom.utils.errors import SeqloomError

COMMANDS = train, data, translate, score, predict, evaluate, export, doctor, bench, submit, job

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in COMMANDS:
    app.command()(command)
app.add_typer(plot, name="plot")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"seqloom {seqloom.__version__}")
        raise typer.Exit


@app.callback()
def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Train Seq2Seq Transformers: from two text files to a translator."""


def main() -> None:
    if sys.argv[1:2] in (["train"], ["bench"]):
        restart_without_thread_caches()
    enable_tuning()
    try:
        app(prog_name="seqloom")
    except SeqloomError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except OSError as error:
        sys.exit(f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}")
