"""Turns the user's settings into a `RunPlan`. Nothing of an existing run changes before the last check has passed."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from uuid import uuid4

import torch

from seqloom.config import RunConfig
from seqloom.data import holdout
from seqloom.data.plan import Position
from seqloom.data.prepare import Prepared, prepare
from seqloom.data.survey import Survey, survey
from seqloom.inference.model_folder import StoredModel
from seqloom.tasks.base import task_of
from seqloom.tracking.wandb.artifacts import is_artifact
from seqloom.tracking.wandb.session import sweep_run_id
from seqloom.trainer.checkpoint.format import Checkpoint
from seqloom.trainer.checkpoint.record import RunRecord
from seqloom.trainer.checkpoint.run_folder import RunFolder
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Hardware, resolve_hardware
from seqloom.trainer.engine.engine import frozen_names
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.plan.ancestry import Ancestor, with_validation_pairs
from seqloom.trainer.plan.compatibility import check_resume, is_same_experiment
from seqloom.trainer.plan.experiment import Experiment
from seqloom.trainer.plan.inputs import RunInputs
from seqloom.trainer.plan.run_plan import RunPlan, StartingPoint
from seqloom.trainer.plan.time_budget import with_recorded_budget
from seqloom.trainer.selection import Selection
from seqloom.trainer.trial import run_trial
from seqloom.trainer.validation import Validation
from seqloom.utils.console import say
from seqloom.utils.errors import SeqloomError


def resolve_plan(asked: RunConfig, folder: RunFolder, ranks: Ranks, exit_stack: ExitStack) -> RunPlan:
    """All ranks call this. The main one reads the files, and holds the folder's lock until `exit_stack` closes."""
    inputs = RunInputs(asked)  # it may come to hold a whole model, which is freed on return
    config, earlier_bf16 = ranks.on_main(lambda: _resolve_model(inputs, folder))
    hardware = resolve_hardware(config, ranks, earlier_bf16)
    plan = ranks.on_main(lambda: _plan_run(config, hardware, inputs, folder, exit_stack))
    if hardware.settings.trial and not plan.is_finished:
        plan = _after_trial(plan, ranks)
    ranks.on_main(lambda: say(describe(plan.hardware, ranks)))
    plan = replace(plan, record=_with_hardware(plan.record, plan.hardware))
    selection = ranks.on_main(lambda: _take_over_folder(plan, folder))
    return replace(plan, start=replace(plan.start, selection=selection))


def _resolve_model(inputs: RunInputs, folder: RunFolder) -> tuple[RunConfig, dict[str, bool]]:
    """The config with the model's shape filled in, and what the last start found out about bf16."""
    previous = folder.read_record()
    config = inputs.initial_model.resolve_config(inputs.earlier_config(previous))
    return config, previous.bf16 if previous else {}


def _plan_run(
    config: RunConfig, hardware: Hardware, inputs: RunInputs, folder: RunFolder, exit_stack: ExitStack
) -> RunPlan:
    # Check the corpora before the folder is made, so that bad input leaves nothing behind.
    previous = folder.read_record()
    corpora = survey(config.data, config.cache, task_of(config), previous.commits if previous else None)
    if not folder.has_checkpoints:
        corpora.check_overlap()
        if not config.data.allow_shifted:
            corpora.check_alignment()
    folder.lock(exit_stack)

    # Compare with the run that is there, and find the checkpoint to go on from.
    previous = folder.read_record()  # again, since another process may have held the folder meanwhile
    digests = corpora.digests | inputs.digests(previous, folder.has_checkpoints)
    config = _with_earlier_meanings(config, previous, inputs.earlier_config(previous) or config)
    if previous:
        check_resume(previous.config, previous.digests, config, digests)
    own_checkpoint = folder.newest_checkpoint()
    checkpoint = own_checkpoint or inputs.checked_fork(config)

    # Prepare the data.
    if previous:
        corpora = corpora.holding_out(partial(holdout.recalled, previous.held_out))
    else:
        ancestor = Ancestor.of(checkpoint) if checkpoint else Ancestor.of_model(config.model.init)
        corpora = with_validation_pairs(corpora, ancestor)
    initial = StoredModel.open(checkpoint.folder) if checkpoint else inputs.initial_model.store()
    prepared = prepare(corpora, config.data, config.cache, initial.vocabulary if initial else None)
    if previous:  # its validation sets cannot change any more, whatever prefixes they have
        prepared = replace(prepared, vocabulary=replace(prepared.vocabulary, accepts_any_prefix=True))
    length_stats = prepared.data.length_stats(Position())
    validation = Validation(corpora.valid, task_of(config), prepared.vocabulary, config.data.max_length)
    config = config.with_settings("train", best_by=config.train.best_by or validation.best_by)
    _describe_data(corpora, prepared)
    say(validation.description(config.train.best_by))

    experiment = Experiment(
        config=config,
        prepared=prepared,
        initial=initial,
        initial_digest=digests.get("model.init") or digests.get("train.from"),
    )
    _check_freeze(experiment, has_new_tokens=bool(initial and not checkpoint and inputs.initial_model.new_tokens))
    start = StartingPoint(
        checkpoint=checkpoint,
        is_own_checkpoint=own_checkpoint is not None,
        step=checkpoint.step if checkpoint else 0,
        position=_position(checkpoint, digests),
        selection=_selection(config, own_checkpoint, validation),
        skipped=own_checkpoint.progress.skipped if own_checkpoint else 0,
    )
    first_record = previous or RunRecord(id=_new_run_id(config, checkpoint, corpora), config=config, digests=digests)
    record = replace(
        first_record,
        config=_recorded_config(config, previous, start.step),
        digests=digests,
        held_out=corpora.held_out.record,
        commits=corpora.commits,
    )
    return RunPlan(
        experiment=experiment,
        hardware=hardware,
        validation=validation,
        length_stats=length_stats.merge(initial.length_stats) if initial else length_stats,
        start=start,
        record=record,
        has_results=previous is not None,
    )


def _after_trial(plan: RunPlan, ranks: Ranks) -> RunPlan:
    hardware, key, report = run_trial(plan.workload(), plan.hardware, ranks, plan.record.trials)
    ranks.on_main(lambda: say(str(report)))
    record = replace(plan.record, trials=plan.record.trials | {key: asdict(report)})
    return replace(plan, hardware=hardware, record=record)


def _with_hardware(record: RunRecord, hardware: Hardware) -> RunRecord:
    config = record.config.model_copy(update={"hardware": hardware.portable_settings})
    return replace(record, config=config, bf16=hardware.bf16)


def _take_over_folder(plan: RunPlan, folder: RunFolder) -> Selection:
    """Records this start, and makes its checkpoint the run's last. Returns the best model that the folder has."""
    selection = plan.start.selection
    checkpoint = plan.start.checkpoint if plan.start.is_own_checkpoint else None
    folder.write_record(plan.record)
    folder.rewind(checkpoint, selection)
    if checkpoint is None:
        return selection

    # `model/` may be behind the checkpoint after a kill, or deleted.
    best_step = checkpoint.step if selection.best_step is None else selection.best_step
    if best_step == checkpoint.step or folder.whole_checkpoints([best_step]):
        folder.published.offer(folder.checkpoint_path(best_step), selection)
    elif not folder.published.exists:
        say("The best model so far is gone, so the run looks for one afresh")
        selection = replace(selection, best=None, stale=0)
        folder.published.offer(checkpoint.folder, selection)
    return selection


def _with_earlier_meanings(config: RunConfig, previous: RunRecord | None, earlier: RunConfig) -> RunConfig:
    """`auto` and a time budget keep the meaning that they had for the run being resumed or forked."""
    if config.data.max_ratio == "auto":
        config = config.with_settings("data", max_ratio=earlier.data.ratio_limit)
    return with_recorded_budget(config, previous) if previous else config


def _recorded_config(config: RunConfig, previous: RunRecord | None, step: int) -> RunConfig:
    """Further minutes count once they are turned into updates, and an earlier, shorter command changes nothing."""
    if previous is None:
        return config
    steps = previous.config.train.steps if step > config.train.steps else config.train.steps
    return config.with_settings("train", steps=steps, minutes=None)


def _selection(config: RunConfig, own_checkpoint: Checkpoint | None, validation: Validation) -> Selection:
    if own_checkpoint is None:
        return Selection(config.train)
    progress = own_checkpoint.progress
    # Format 2 has checkpoints whose means give each validation set the same weight.
    best = progress.best | validation.means(progress.best) if progress.best else None
    return Selection(config.train, best=best, stale=progress.stale, initial=progress.origin)


def _position(checkpoint: Checkpoint | None, digests: dict[str, str]) -> Position:
    if checkpoint is None:
        return Position()
    say(f"Going on from {checkpoint.folder}")
    progress = checkpoint.progress
    if progress.digests["data.train"] != digests["data.train"]:
        say("The corpus differs from the checkpoint's, so it is read from its start")
        return Position()
    return Position(progress.cursor, progress.bookmark)


def _new_run_id(config: RunConfig, fork: Checkpoint | None, corpora: Survey) -> str:
    """A run that goes on unchanged from its artifact, as on another machine, is still the same run in W&B."""
    if fork and fork.progress.run_id and is_artifact(config.train.fork_from) and not sweep_run_id():
        has_same_text = corpora.digests.items() <= fork.progress.digests.items()
        if has_same_text and is_same_experiment(fork.config, config):
            return fork.progress.run_id
    return sweep_run_id() or uuid4().hex[:12]


def _check_freeze(experiment: Experiment, has_new_tokens: bool) -> None:
    parts = experiment.config.train.freeze
    if not parts:
        return
    if not experiment.initial:
        raise SeqloomError("train.freeze would keep random weights: set model.init or train.from")
    with torch.device("meta"):
        frozen = frozen_names(experiment.build_model(0), parts)
    if has_new_tokens and any("embeddings." in name for name in frozen):
        raise SeqloomError("train.freeze: new tokens cannot be learned with frozen embeddings")


def _describe_data(corpora: Survey, prepared: Prepared) -> None:
    for corpus, tally in zip(corpora.corpora, prepared.tallies, strict=True):
        dropped = "".join(f", {count:,} {reason.replace('_', ' ')}" for reason, count in tally.dropped.items())
        say(f"Corpus: {corpus}")
        say(f"Pairs{'' if prepared.store else ' in a sample of the stream'}: {tally.kept:,} kept{dropped}")
    say(f"Vocabulary: {prepared.vocabulary}")
    if corpora.held_out.sets:
        pairs = sum(map(len, corpora.held_out.sets))
        say(f"No data.valid: validating on {pairs:,} pairs held out of the training corpus")
    for warning in corpora.warnings:
        say(f"warning: {warning}")
