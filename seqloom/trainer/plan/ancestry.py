"""What the run that gave this one its first weights was trained on, so that none of it is held out."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from seqloom.config import RunConfig
from seqloom.config.data import Dataset, listed
from seqloom.data import holdout
from seqloom.data.sources import in_chunks
from seqloom.data.survey import Survey, survey
from seqloom.data.task import DataTask
from seqloom.trainer.checkpoint.format import MANIFEST, Checkpoint
from seqloom.trainer.checkpoint.record import RECORD, RunRecord
from seqloom.utils.console import counting, say
from seqloom.utils.errors import SeqloomError


@dataclass(frozen=True)
class Ancestor:
    config: RunConfig
    train_digest: str
    held_out: str | None  # `HeldOut.record`

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.config, checkpoint.progress.digests["data.train"], checkpoint.progress.held_out)

    @classmethod
    def of_model(cls, name: str | Path | None) -> Self | None:
        """The run of a checkpoint, a run folder or its `model/`. Any other model does not tell."""
        if name is None:
            return None
        folder = Path(name).expanduser()
        if (folder / MANIFEST).is_file():
            return cls.of(Checkpoint.open(folder))
        if folder.name == "model" and not (folder / "model").is_dir():
            folder = folder.parent
        if not (folder / RECORD).is_file():
            return None
        record = RunRecord.read(folder / RECORD)
        return cls(record.config, record.digests["data.train"], record.held_out)


def with_validation_pairs(corpora: Survey, ancestor: Ancestor | None) -> Survey:
    """A new run's survey, with pairs held out that its first weights have not learned."""
    if corpora.valid_corpora or ancestor is None:
        return corpora.holding_out()
    has_same_text = ancestor.train_digest == corpora.digests["data.train"]
    if has_same_text and not ancestor.config.data.valid:
        return corpora.holding_out(partial(holdout.recalled, ancestor.held_out))
    learned = pc.unique(pa.concat_tables(corpora.samples)["source"])
    if not has_same_text:
        try:
            learned = _trained_on(learned, ancestor, corpora.task)
        except (SeqloomError, OSError) as error:
            say(f"warning: the first weights may have learned the held-out pairs, and that cannot be checked: {error}")
            learned = None
    return corpora.holding_out(partial(holdout.choose, learned=learned))


def _trained_on(sources: pa.Array, ancestor: Ancestor, task: DataTask) -> pa.Array:
    """Those of `sources` that were in the ancestor's training data."""
    data = ancestor.config.data
    if any(isinstance(each, Dataset) and not Path(each.dataset).is_absolute() for each in listed(data.train)):
        raise SeqloomError("its corpus is on the hub")
    theirs = survey(data, ancestor.config.cache, task)
    if theirs.digests["data.train"] != ancestor.train_digest:
        raise SeqloomError("its corpus has changed since")
    theirs = theirs.holding_out(partial(holdout.recalled, ancestor.held_out))

    found = sources[:0]
    with counting("Comparing with the first weights' corpus", "pairs") as advance:
        shards = (shard for corpus in theirs.corpora for shard in corpus.shards)
        for chunk in (chunk for shard in shards for chunk in in_chunks(shard.rows())):
            their_sources = pa.array(chunk.sources, task.source_type)
            their_targets = pa.array(chunk.targets, pa.string())
            is_trained = ~theirs.held_out.covers(their_sources, their_targets)
            sides = [their_sources, their_targets] if task.is_parallel else [their_sources]
            trained = pa.concat_arrays([side.filter(is_trained) for side in sides])
            found = pc.unique(pa.concat_arrays([found, sources.filter(pc.is_in(sources, trained))]))
            advance(len(chunk))
    return found
