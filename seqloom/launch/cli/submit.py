"""`seqloom submit`."""

from typing import Annotated

from typer import Option

from seqloom.launch.cli.options import Config, Overrides
from seqloom.utils.console import say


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
    from seqloom.launch.slurm.submit import Resources, Submission

    resources = Resources(
        nodes=nodes,
        gpus_per_node=gpus_per_node,
        time=time,
        tasks_per_node=tasks_per_node,
        cpus_per_task=cpus_per_task,
        partition=partition,
        account=account,
        sbatch=sbatch or (),
        setup=setup or (),
    )
    submission = Submission(load_config(config, overrides or ()), resources)
    if dry_run:
        print(submission.script(), end="")
    else:
        print(submission.submit())
        say(f"Submitted. The log will be {submission.folder / 'job.log'}")
