"""Examples to ids, a chunk at a time, with the filters. No pair is truncated, and each that is dropped has a reason."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.batch import Ints
from seqloom.data.holdout import HeldOut
from seqloom.data.pairs import Pairs
from seqloom.data.prefixes import with_prefix
from seqloom.data.sources import Source
from seqloom.data.task import SIDES, DataTask
from seqloom.data.vocabulary import Vocabulary
from seqloom.utils.errors import SeqloomError

_RATIO_SLACK_BYTES = 10  # so that short sentences, whose ratios vary the most, pass
_REMEDIES = {
    "empty": "have an empty side: check the columns, or the files' blank lines",
    "too_long": "are longer than data.max_length: raise it, or split the text into sentences",
    "ratio": "have sides of very different lengths: check the alignment, or raise data.max_ratio",
}


@dataclass(frozen=True)
class Encoded:
    pairs: Pairs
    dropped: dict[str, Ints]  # rows of the chunk, by reason


@dataclass(frozen=True)
class Encoder:
    """Tokenizes and filters the examples of one corpus."""

    task: DataTask
    vocabulary: Vocabulary
    max_length: int
    prefix: str = ""
    max_ratio: float | None = None
    usual_ratio: float = 1.0
    held_out: HeldOut = field(default_factory=HeldOut)

    def __call__(
        self, sources: Sequence[Source], targets: Sequence[str], is_duplicate: NDArray[np.bool_] | None = None
    ) -> Encoded:
        task = self.task
        source_column = pa.array(sources, task.source_type)
        target_column = pa.array(targets, pa.string())
        prefixed = source_column
        if self.prefix:
            prefixed = pa.array([with_prefix(self.prefix, source) for source in sources], pa.string())
        pairs = task.encode(self.vocabulary, prefixed, target_column)

        is_empty = np.minimum(pc.binary_length(source_column), pc.binary_length(target_column)) == 0
        # A tokenizer from elsewhere may normalise text away, and leave only EOS.
        is_empty |= (pairs.lengths[:, [SIDES.index(side) for side in task.text_sides]] == 1).any(1)
        filters = {"held_out": self.held_out.covers(source_column, target_column), "empty": is_empty}
        if task.drops_long_examples:
            filters["too_long"] = pairs.lengths.max(1) > self.max_length
        if task.is_parallel and self.max_ratio:
            ratios = length_ratios(source_column, target_column) / self.usual_ratio
            filters["ratio"] = np.maximum(ratios, 1 / ratios) > self.max_ratio
        if is_duplicate is not None:
            filters["duplicate"] = is_duplicate

        keep = np.ones(len(sources), bool)
        dropped = {}
        for reason, applies in filters.items():
            rows = np.flatnonzero(keep & applies)
            if len(rows):
                keep[rows] = False
                dropped[reason] = rows
        if dropped:
            pairs = pairs.take(np.flatnonzero(keep))
        return Encoded(task.split_long(self.vocabulary, pairs, self.max_length), dropped)


def length_ratios(sources: pa.Array, targets: pa.Array) -> NDArray[np.float64]:
    """Source over target length, in UTF-8 bytes. It is compared with the corpus's usual one, so any scripts will do."""
    source, target = (np.asarray(pc.binary_length(side)) + _RATIO_SLACK_BYTES for side in (sources, targets))
    return source / target


def check_dropped(corpus: str, kept: int, dropped: Mapping[str, int], places: Mapping[str, list[str]]) -> None:
    """Stops a run that would lose most of a corpus to filters that the user did not ask for."""
    lost = {reason: dropped[reason] for reason in _REMEDIES if reason in dropped}
    if kept and sum(lost.values()) <= kept + dropped.get("duplicate", 0):
        return
    parts = [f"{corpus}: only {kept:,} of {kept + sum(dropped.values()):,} pairs are left"]
    for reason, count in lost.items():
        first = f" (first at {places[reason][0]})" if reason in places else ""
        parts.append(f"{count:,} {_REMEDIES[reason]}{first}")
    raise SeqloomError("; ".join(parts))
