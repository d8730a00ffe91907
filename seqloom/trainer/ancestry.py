"""What the run that gave this one its first weights was trained on, so that none of it is held out."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from seqloom.config import RunConfig, stored_config
from seqloom.config.data import Dataset, listed
from seqloom.console import counting, say
from seqloom.data import holdout
from seqloom.data.sources import in_chunks
from seqloom.data.survey import Survey, survey
from seqloom.errors import SeqloomError
from seqloom.files import read_json
from seqloom.trainer.checkpoint import MANIFEST, Checkpoint


@dataclass(frozen=True)
class Ancestor:
    config: RunConfig
    train_digest: str
    held_out: str | None  # `HeldOut.record`

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.config, checkpoint.digests["data.train"], checkpoint.held_out)

    @classmethod
    def of_model(cls, name: str | Path | None) -> Self | None:
        """For a checkpoint, a run folder or its `model/`. Any other model does not tell."""
        if name is None:
            return None
        folder = Path(name).expanduser()
        if (folder / MANIFEST).is_file():
            return cls.of(Checkpoint.open(folder))
        path = (folder.parent if folder.name == "model" and not (folder / "model").is_dir() else folder) / "run.json"
        if not path.is_file():
            return None
        record = read_json(path)
        return cls(stored_config(record["config"]), record["digests"]["data.train"], record.get("held_out"))


def holding_out(corpora: Survey, ancestor: Ancestor | None) -> Survey:
    """The survey of a new run, with its validation pairs."""
    if corpora.valid_corpora or ancestor is None:
        return corpora.holding_out()
    same_text = ancestor.train_digest == corpora.digests["data.train"]
    if same_text and not ancestor.config.data.valid:
        return corpora.holding_out(partial(holdout.recalled, ancestor.held_out))
    sources = pc.unique(pa.concat_tables(corpora.samples)["source"])
    learned = sources if same_text else _learned(sources, ancestor, corpora)
    return corpora.holding_out(partial(holdout.choose, learned=learned))


def _learned(sources: pa.Array, ancestor: Ancestor, corpora: Survey) -> pa.Array | None:
    """Those of `sources` that the ancestor was trained on."""
    data = ancestor.config.data
    try:
        if any(isinstance(each, Dataset) and not Path(each.dataset).is_absolute() for each in listed(data.train)):
            raise SeqloomError("its corpus is on the hub")
        theirs = survey(data, ancestor.config.cache, corpora.reader)
        if theirs.digests["data.train"] == ancestor.train_digest:
            theirs = theirs.holding_out(partial(holdout.recalled, ancestor.held_out))
        else:
            raise SeqloomError("its corpus has changed since")
        seen = pa.array([], pa.string())
        with counting("Comparing with the first weights' corpus", "pairs") as advance:
            shards = (shard for corpus in theirs.corpora for shard in corpus.shards)
            for chunk in (chunk for shard in shards for chunk in in_chunks(shard.rows())):
                sides = pa.array(chunk.sources, pa.string()), pa.array(chunk.targets, pa.string())
                trained = ~theirs.held_out.covers(*sides)
                text = pa.concat_arrays([side.filter(trained) for side in sides])
                seen = pc.unique(pa.concat_arrays([seen, sources.filter(pc.is_in(sources, text))]))
                advance(len(chunk))
    except (SeqloomError, OSError) as error:
        say(f"warning: the first weights may have learned the held-out pairs, and that cannot be checked: {error}")
        return None
    return seen
