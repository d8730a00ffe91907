"""Everything before the first update: checks the input, prepares the data, and finds where to go on from."""

from contextlib import ExitStack
from dataclasses import dataclass
from hashlib import sha256
from typing import Any
from uuid import uuid4

from seqloom.config import RunConfig, stored_config
from seqloom.console import say
from seqloom.data.pairs import Lengths
from seqloom.data.plan import Position, TrainingData
from seqloom.data.prepare import Prepared, prepare
from seqloom.data.survey import Survey, survey
from seqloom.data.tokenizer import Tokenizer, Vocabulary
from seqloom.errors import SeqloomError
from seqloom.inference.folder import WEIGHTS, read_seen
from seqloom.trainer.checkpoint import Checkpoint
from seqloom.trainer.engine import Hardware, Ranks
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.evaluate import Validation
from seqloom.trainer.identity import check_fork, check_resume
from seqloom.trainer.run_folder import RunFolder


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
    checkpoint: Checkpoint | None
    step: int
    position: Position
    best: dict[str, float] | None


def start_run(folder: RunFolder, hardware: Hardware, ranks: Ranks, until: ExitStack) -> Start:
    """Nothing of an existing run changes before the last check has passed."""
    config = folder.config
    corpora = survey(config.data, config.cache)
    folder.lock(until)
    record = folder.recorded()
    digests = corpora.digests | _file_digests(config, record)
    earlier = stored_config(record["config"]) if record else None
    config = _settle(config, earlier)
    if record and earlier:
        check_resume(earlier, record["digests"], config, digests)
    own = folder.newest_checkpoint()
    checkpoint = own or _origin(config, corpora)
    say(describe(hardware, ranks))

    vocabulary = Vocabulary.load(checkpoint.folder, config.data.prefixes) if checkpoint else None
    prepared = prepare(corpora, config.data, config.cache, vocabulary)
    seen = prepared.data.seen | (read_seen(checkpoint.folder) if checkpoint else Lengths())
    validation = Validation(corpora.valid, prepared.vocabulary, config.data.max_length)
    _describe(corpora, prepared)

    step, position = _position(checkpoint, digests)
    run_id = record["id"] if record else uuid4().hex[:12]
    folder.record(config.model_copy(update={"hardware": hardware.settings}), digests, run_id)
    folder.rewind(step)
    if step == config.train.steps:
        folder.publish(step)  # a kill may have come just after the last checkpoint
    best = own.best if own else None
    return Start(
        run_id, config, prepared.vocabulary, prepared.data, seen, validation, digests, checkpoint, step, position, best
    )


def _settle(config: RunConfig, earlier: RunConfig | None) -> RunConfig:
    """`auto` keeps the meaning that it had for the run being resumed or forked."""
    if config.data.max_ratio != "auto":
        return config
    if config.train.fork_from and not earlier:
        earlier = Checkpoint.open(config.train.fork_from).config
    return config.with_settings("data", max_ratio=(earlier or config).data.ratio_limit)


def _origin(config: RunConfig, corpora: Survey) -> Checkpoint | None:
    if config.train.fork_from is None:
        return None
    origin = Checkpoint.open(config.train.fork_from)
    check_fork(origin.config, config)
    if config.train.steps <= origin.step:
        raise SeqloomError(f"a fork goes on from update {origin.step}, so train.steps must be above that")
    same_text = origin.digests["data.train"] == corpora.digests["data.train"]
    if corpora.held_out and origin.config.data.valid and same_text:
        raise SeqloomError(f"{origin.folder} was trained on the pairs that would be held out: set data.valid")
    origin.verify()
    own = {Tokenizer.adopt(path).proto for path in config.data.tokenizer_files}
    if own and own != set(Vocabulary.load(origin.folder, ()).files.values()):
        raise SeqloomError(f"a fork keeps the tokenizer of {origin.folder}, and data.tokenizer is another")
    return origin


def _file_digests(config: RunConfig, record: dict[str, Any] | None) -> dict[str, str]:
    digests = {}
    if own := config.data.tokenizer_files:
        digests["data.tokenizer"] = sha256(b"".join(path.read_bytes() for path in own)).hexdigest()
    if path := config.train.fork_from:
        if record and record["config"]["train"]["from"] == str(path):  # its own run may have pruned it by now
            digests["train.from"] = record["digests"]["train.from"]
        else:
            digests["train.from"] = Checkpoint.open(path).files[WEIGHTS]
    return digests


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
    target, source = prepared.vocabulary.sizes
    say(f"Vocabulary: {target:,} pieces" + (f", and {source:,} for sources" if source else ""))
    if corpora.held_out:
        pairs = sum(map(len, corpora.valid.values()))
        say(f"No data.valid: validating on {pairs:,} pairs held out of the training corpus")
    for warning in corpora.warnings:
        say(f"warning: {warning}")
