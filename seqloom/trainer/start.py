"""Everything before the first update: checks the input, prepares the data, and finds where to go on from."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch

from seqloom.config import RunConfig, stored_config
from seqloom.console import say
from seqloom.data import holdout
from seqloom.data.pairs import Lengths
from seqloom.data.plan import Position, TrainingData
from seqloom.data.prepare import Prepared, prepare
from seqloom.data.survey import Survey, survey
from seqloom.data.tokenizer import Tokenizer
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError
from seqloom.inference.folder import WEIGHTS, StoredModel
from seqloom.inference.predictor import Predictor
from seqloom.model.network import Network
from seqloom.tasks import find_task
from seqloom.tracking.artifacts import download, is_artifact
from seqloom.tracking.session import sweep_trial
from seqloom.trainer.ancestry import Ancestor, holding_out
from seqloom.trainer.checkpoint import Checkpoint
from seqloom.trainer.dry_run import builder
from seqloom.trainer.engine import Hardware
from seqloom.trainer.engine.trial import Workload
from seqloom.trainer.engine.update import Build, frozen_names
from seqloom.trainer.evaluate import Validation
from seqloom.trainer.identity import check_fork, check_resume, is_same_experiment
from seqloom.trainer.origin import Origin
from seqloom.trainer.run_folder import RunFolder
from seqloom.trainer.run_length import TimeBudget
from seqloom.trainer.selection import Selection


@dataclass(frozen=True)
class Start:
    """What the main rank works out and the others are sent."""

    run_id: str
    config: RunConfig  # with what `auto` means for the experiment
    vocabulary: Vocabulary
    data: TrainingData
    seen: Lengths
    validation: Validation
    digests: dict[str, str]
    stored: StoredModel | None  # has the first weights: the checkpoint, or model.init
    checkpoint: Checkpoint | None
    step: int
    position: Position
    selection: Selection
    skipped: int
    trials: dict[str, Any]  # the reports of the run's start-up trials so far, by key
    has_results: bool  # an earlier start has left some
    budget: TimeBudget
    held_out: str | None  # `HeldOut.record`
    commits: dict[str, str]  # of the data sets on the hub

    @property
    def finished(self) -> bool:
        train = self.config.train
        return (self.step >= train.steps and not train.minutes) or self.selection.out_of_patience

    @property
    def validates_origin(self) -> bool:
        """A fine-tuned model has to beat the one that it starts from."""
        return self.config.model.init is not None and self.checkpoint is None

    @property
    def build(self) -> Build:
        return builder(self.config, self.vocabulary)

    def workload(self) -> Workload:
        """For the start-up trial."""
        predictor = partial(find_task(self.config.task), vocabulary=self.vocabulary, seen=self.seen)
        probe = self.validation.memory_probe()
        return Workload(
            self.config,
            self.build,
            *Workload.sample(self.data, self.config.seed),
            weights=self.stored.weight if self.stored else None,
            origin=self.digests.get("model.init") or self.digests.get("train.from"),
            validate=lambda model: probe(predictor(model)),
            first_step=self.step,
        )

    def predictor(self, model: Network) -> Predictor[Any]:
        return find_task(self.config.task)(model, self.vocabulary, self.seen, self.config.data.columns)


class Starter:
    """Used by the main rank alone. Nothing of an existing run changes before the last check has passed."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, self._origin = folder, Origin(folder.config)
        self._own_checkpoint: Checkpoint | None = None

    def settle(self) -> tuple[RunConfig, dict[str, bool] | None]:
        """The config with nothing of the model left open, and what the last start found out about bf16."""
        record = self.folder.recorded()
        self.folder.config = self._origin.settle(self._earlier(record))
        return self.folder.config, (record or {}).get("bf16")

    def prepare(self, until: ExitStack) -> Start:
        """Locks the folder, and changes nothing in it but the cache."""
        folder, config = self.folder, self.folder.config
        reader = find_task(config.task).reader(config.model)
        corpora = survey(config.data, config.cache, reader, (folder.recorded() or {}).get("commits"))
        if not folder.has_saved:
            corpora.check_overlap()
            if not config.data.allow_shifted:
                corpora.check_alignment()
        folder.lock(until)
        record = folder.recorded()
        digests = corpora.digests | self._file_digests(record)
        config = _as_before(config, record, self._earlier(record) or config)
        if record:
            check_resume(stored_config(record["config"]), record["digests"], config, digests)
        folder.config = config
        own = folder.newest_checkpoint()
        checkpoint = own or _checked(self._fork, config)
        if record:
            corpora = corpora.holding_out(partial(holdout.recalled, record.get("held_out")))
        else:
            ancestor = Ancestor.of(checkpoint) if checkpoint else Ancestor.of_model(config.model.init)
            corpora = holding_out(corpora, ancestor)

        stored = StoredModel.open(checkpoint.folder) if checkpoint else self._origin.store()
        prepared = prepare(corpora, config.data, config.cache, stored.vocabulary if stored else None)
        seen = prepared.data.seen(Position()) | (stored.seen if stored else Lengths())
        validation = Validation(corpora.valid, prepared.vocabulary, config)
        config = folder.config = config.with_settings("train", best_by=config.train.best_by or validation.best_by)
        _describe(corpora, prepared)
        say(validation.description(config.train.best_by))

        step, position = _position(checkpoint, digests)
        run_id = record["id"] if record else _new_id(config, checkpoint, corpora)
        start = Start(
            run_id=run_id,
            config=config,
            vocabulary=prepared.vocabulary,
            data=prepared.data,
            seen=seen,
            validation=validation,
            digests=digests,
            stored=stored,
            checkpoint=checkpoint,
            step=step,
            position=position,
            selection=_selection(config, own, validation),
            skipped=own.skipped if own else 0,
            trials=(record or {}).get("trials", {}),
            has_results=record is not None,
            budget=TimeBudget.of(record),
            held_out=corpora.held_out.record,
            commits=corpora.commits,
        )
        self._check_freeze(start)
        self._own_checkpoint = own
        return start

    def commit(self, start: Start, hardware: Hardware) -> Selection:
        """Records this start in the folder, and makes its checkpoint the last. Returns the best model so far."""
        folder, record = self.folder, self.folder.recorded()
        config = start.config
        if record:
            # Further minutes count once they are turned into updates, and an earlier, shorter command changes nothing.
            steps = record["config"]["train"]["steps"] if start.step > config.train.steps else config.train.steps
            config = config.with_settings("train", steps=steps, minutes=None)
        folder.record(
            config,
            hardware.portable_settings,
            id=start.run_id,
            digests=start.digests,
            bf16=hardware.bf16,
            trials=start.trials,
            held_out=start.held_out,
            commits=start.commits,
            **asdict(start.budget),
        )
        folder.rewind(self._own_checkpoint, start.selection)
        return _restore_best(folder, self._own_checkpoint, start.selection)

    @cached_property
    def _fork(self) -> Checkpoint | None:
        config = self.folder.config
        if (name := config.train.fork_from) is None:
            return None
        return Checkpoint.open(download(str(name), config.out / "wandb/fetched") if is_artifact(name) else Path(name))

    def _earlier(self, record: dict[str, Any] | None) -> RunConfig | None:
        """Of the run that is being resumed or forked."""
        return stored_config(record["config"]) if record else self._fork.config if self._fork else None

    def _file_digests(self, record: dict[str, Any] | None) -> dict[str, str]:
        """A model that the run started from may be gone by now."""
        config, digests = self.folder.config, {}
        before = stored_config(record["config"]) if record else None
        if own := config.data.tokenizer_files:
            digests["data.tokenizer"] = sha256(b"".join(path.read_bytes() for path in own)).hexdigest()
        if record and before and before.train.fork_from == config.train.fork_from is not None:
            digests["train.from"] = record["digests"]["train.from"]
        elif self._fork:
            digests["train.from"] = self._fork.files[WEIGHTS]
        elif record and before and before.model.init == config.model.init is not None and self.folder.has_saved:
            digests["model.init"] = record["digests"]["model.init"]
        elif config.model.init:
            digests["model.init"] = self._origin.digest
        return digests

    def _check_freeze(self, start: Start) -> None:
        if parts := start.config.train.freeze:
            if not start.stored:
                raise SeqloomError("train.freeze would keep random weights: set model.init or train.from")
            with torch.device("meta"):
                frozen = frozen_names(start.build(start.config.model, 0), parts)
            if not start.checkpoint and self._origin.new_tokens and any("embeddings." in name for name in frozen):
                raise SeqloomError("train.freeze: new tokens cannot be learned with frozen embeddings")


def _selection(config: RunConfig, own: Checkpoint | None, validation: Validation) -> Selection:
    if own is None:
        return Selection(config.train)
    # Format 2 has checkpoints whose means give each validation set the same weight.
    best = own.best and own.best | validation.means(own.best)
    return Selection(config.train, best, own.stale, own.origin)


def _restore_best(folder: RunFolder, own: Checkpoint | None, selection: Selection) -> Selection:
    """`model/` may be behind the checkpoint after a kill, or deleted."""
    if own is None:
        return selection
    best = own.step if selection.best_step is None else selection.best_step
    if best == own.step or folder.whole_checkpoints([best]):
        folder.published.offer(folder.checkpoint_path(best), selection)
    elif not folder.published.exists:
        say("The best model so far is gone, so the run looks for one afresh")
        selection = replace(selection, best=None, stale=0)
        folder.published.offer(own.folder, selection)
    return selection


def _as_before(config: RunConfig, record: dict[str, Any] | None, earlier: RunConfig) -> RunConfig:
    """`auto` and a time budget keep the meaning that they had for the run being resumed or forked."""
    if config.data.max_ratio == "auto":
        config = config.with_settings("data", max_ratio=earlier.data.ratio_limit)
    return TimeBudget.of(record).resumed(config, earlier.train.steps) if record else config


def _checked(origin: Checkpoint | None, config: RunConfig) -> Checkpoint | None:
    if origin is None:
        return None
    check_fork(origin.config, config)
    if config.train.steps <= origin.step and not config.train.minutes:
        raise SeqloomError(f"a fork goes on from update {origin.step}, so train.steps must be above that")
    origin.verify()
    own = {Tokenizer.adopt(path).proto for path in config.data.tokenizer_files}
    if own and own != set(Vocabulary.load(origin.folder).files.values()):
        raise SeqloomError(f"a fork keeps the tokenizer of {origin.folder}, and data.tokenizer is another")
    return origin


def _new_id(config: RunConfig, origin: Checkpoint | None, corpora: Survey) -> str:
    """A run that goes on unchanged from its artifact, as on another machine, is still the same run in W&B."""
    if origin and origin.run_id and is_artifact(config.train.fork_from) and not sweep_trial():
        same_text = corpora.digests.items() <= origin.digests.items()
        if same_text and is_same_experiment(origin.config, config):
            return origin.run_id
    return sweep_trial() or uuid4().hex[:12]


def _position(checkpoint: Checkpoint | None, digests: dict[str, str]) -> tuple[int, Position]:
    if checkpoint is None:
        return 0, Position()
    say(f"Going on from {checkpoint.folder}")
    if checkpoint.digests["data.train"] != digests["data.train"]:
        say("The corpus differs from the checkpoint's, so it is read from its start")
        return checkpoint.step, Position()
    return checkpoint.step, Position(checkpoint.cursor, checkpoint.bookmark)


def _describe(corpora: Survey, prepared: Prepared) -> None:
    for corpus, tally in zip(corpora.corpora, prepared.tallies, strict=True):
        dropped = "".join(f", {count:,} {reason.replace('_', ' ')}" for reason, count in tally.dropped.items())
        say(f"Corpus: {corpus}")
        say(f"Pairs{'' if prepared.store else ' in a sample of the stream'}: {tally.kept:,} kept{dropped}")
    say(f"Vocabulary: {prepared.vocabulary}")
    if corpora.held_out.sets:
        pairs = sum(map(len, corpora.valid.values()))
        say(f"No data.valid: validating on {pairs:,} pairs held out of the training corpus")
    for warning in corpora.warnings:
        say(f"warning: {warning}")
