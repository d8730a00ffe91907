"""A run from start to end: resolve its plan, build its engine, and train."""

from contextlib import ExitStack

from seqloom.config import RunConfig
from seqloom.trainer.checkpoint.run_folder import RunFolder
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Engine
from seqloom.trainer.loop import Trainer
from seqloom.trainer.plan.resolve import resolve_plan
from seqloom.trainer.plan.run_plan import RunPlan
from seqloom.trainer.plan.time_budget import fit_to_budget
from seqloom.trainer.signals import Watchdog
from seqloom.trainer.summary import summary
from seqloom.utils.console import say


def run(config: RunConfig, start_time: float) -> None:
    """Trains or resumes. A time budget counts from `start_time`, on the monotonic clock."""
    ranks = Ranks(config.hardware)
    folder = RunFolder(config.out)
    with ranks.together(), ExitStack() as exit_stack:
        plan = resolve_plan(config, folder, ranks, exit_stack)
        step = plan.start.step
        selection = plan.start.selection
        if not plan.is_finished:
            trainer = _make_trainer(plan, folder, ranks, exit_stack, start_time)
            step = trainer.train()
            selection = trainer.selection
        ranks.on_main(lambda: say(summary(step, selection, folder.published)))


def _make_trainer(plan: RunPlan, folder: RunFolder, ranks: Ranks, exit_stack: ExitStack, start_time: float) -> Trainer:
    watchdog = exit_stack.enter_context(Watchdog(plan.hardware.settings.hang_minutes))
    experiment = plan.experiment
    engine = Engine(ranks, plan.config, plan.hardware, experiment.build_model, exit_stack, experiment.initial_weights)
    if plan.config.train.minutes:
        plan = fit_to_budget(plan, engine, start_time, watchdog.heartbeat)
        train = plan.config.train
        ranks.on_main(lambda: folder.update_record(plan.record))
        if ranks.is_main:
            say(f"train.minutes comes to {train.steps:,} updates, with a warm-up of {train.warmup:,}")

    checkpoint = plan.start.checkpoint
    if checkpoint:
        engine.load_state_dict(checkpoint.optimizer_tensors(), checkpoint.engine_scalars)
        if checkpoint.config.train.optimizer != plan.config.train.optimizer and ranks.is_main:
            say("train.optimizer has changed, so the hidden matrices start with fresh moments")
    return Trainer(plan, engine, folder, watchdog, exit_stack)
