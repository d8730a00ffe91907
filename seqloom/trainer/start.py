"""Everything before the first update: checks the input, prepares the data, and finds where to go on from."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from seqloom.config import RunConfig, check
from seqloom.console import say
from seqloom.data.prepare import prepare_store, prepare_tokenizer
from seqloom.data.store import Lengths, Store
from seqloom.data.survey import Survey, survey
from seqloom.data.tokenizer import Tokenizer
from seqloom.errors import SeqloomError
from seqloom.inference.folder import TOKENIZER, WEIGHTS, read_seen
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
    tokenizer: Tokenizer
    store: Store
    seen: Lengths
    validation: Validation
    digests: dict[str, str]
    checkpoint: Checkpoint | None
    step: int
    cursor: int
    best: dict[str, float] | None


def start_run(folder: RunFolder, hardware: Hardware, ranks: Ranks, until: ExitStack) -> Start:
    """Nothing of an existing run changes before the last check has passed."""
    config = folder.config
    corpus = survey(config.data)
    folder.lock(until)
    record = folder.recorded()
    digests = corpus.digests | _origin_digest(config, record)
    if record:
        check_resume(check(RunConfig, record["config"]), record["digests"], config, digests)
    own = folder.newest_checkpoint()
    checkpoint = own or _origin(config, corpus)
    say(describe(hardware, ranks))

    if checkpoint:
        tokenizer, seen = Tokenizer.load(checkpoint.folder / TOKENIZER), read_seen(checkpoint.folder)
    else:
        tokenizer, seen = prepare_tokenizer(corpus, config.data, folder.cache), Lengths()
    store = prepare_store(corpus, tokenizer, config.data, folder.cache)
    validation = Validation(corpus.valid, tokenizer, config.data.max_length)
    _describe(corpus, store, tokenizer)

    step, cursor = _position(checkpoint, digests)
    run_id = record["id"] if record else uuid4().hex[:12]
    folder.record(config.model_copy(update={"hardware": hardware.settings}), digests, run_id)
    folder.rewind(step)
    if step == config.train.steps:
        folder.publish(step)  # a kill may have come just after the last checkpoint
    best = own.best if own else None
    return Start(run_id, tokenizer, store, seen | store.seen, validation, digests, checkpoint, step, cursor, best)


def _origin(config: RunConfig, corpus: Survey) -> Checkpoint | None:
    if config.train.fork_from is None:
        return None
    origin = Checkpoint.open(config.train.fork_from)
    check_fork(origin.config, config)
    if config.train.steps <= origin.step:
        raise SeqloomError(f"a fork goes on from update {origin.step}, so train.steps must be above that")
    if corpus.held_out and origin.config.data.valid and origin.digests["data.train"] == corpus.digests["data.train"]:
        raise SeqloomError(f"{origin.folder} was trained on the pairs that would be held out: set data.valid")
    origin.verify()
    return origin


def _origin_digest(config: RunConfig, record: dict[str, Any] | None) -> dict[str, str]:
    path = config.train.fork_from
    if path is None:
        return {}
    if record and record["config"]["train"]["from"] == str(path):  # its own run may have pruned it by now
        return {"train.from": record["digests"]["train.from"]}
    return {"train.from": Checkpoint.open(path).files[WEIGHTS]}


def _position(checkpoint: Checkpoint | None, digests: dict[str, str]) -> tuple[int, int]:
    if checkpoint is None:
        return 0, 0
    say(f"Going on from {checkpoint.folder}")
    if checkpoint.digests["data.train"] != digests["data.train"]:
        say("The corpus differs from the checkpoint's, so it is read from its start")
        return checkpoint.step, 0
    return checkpoint.step, checkpoint.cursor


def _describe(corpus: Survey, store: Store, tokenizer: Tokenizer) -> None:
    dropped = "".join(f", {count:,} {reason.replace('_', ' ')}" for reason, count in store.dropped.items())
    say(f"Corpus: {corpus.corpus}")
    say(f"Pairs: {len(store):,} kept{dropped}. Vocabulary: {len(tokenizer):,} pieces")
    if corpus.held_out:
        say(f"No data.valid: validating on {len(corpus.valid):,} pairs held out of the training corpus")
