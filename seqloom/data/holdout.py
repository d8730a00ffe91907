"""Chooses validation pairs from the training corpora, for a run without `data.valid`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.data.sources import Example, Source
from seqloom.utils.errors import SeqloomError

_MAX_PAIRS = 1000
_MAX_SHARE = 0.05
_MAX_REPEATS = 2  # times those of the median source
_ENOUGH_PAIRS = 100  # where the others have been learned already
_HASH_DIGITS = 16


@dataclass(frozen=True)
class HeldOut:
    """The pairs that are taken out of training for validation."""

    sets: list[list[Example]] = field(default_factory=list)  # for each corpus
    record: str | None = None  # from which `recalled` finds the same pairs
    both_sides: bool = False  # a corpus in the other direction has these sources as its targets

    @property
    def sources(self) -> list[Source]:
        return sorted({source for pairs in self.sets for source, _ in pairs})

    def covers(self, sources: pa.Array, targets: pa.Array) -> NDArray[np.bool_]:
        """Which of these pairs training must skip."""
        held = pa.array(self.sources, sources.type)
        found = np.asarray(pc.is_in(sources, held))
        return found | np.asarray(pc.is_in(targets, held)) if self.both_sides else found


class HoldOut(Protocol):
    """`samples` are the survey's, in the order of their hashes. `parallel` is for text on both sides."""

    def __call__(self, samples: Sequence[pa.Table], parallel: bool) -> HeldOut: ...


def choose(samples: Sequence[pa.Table], parallel: bool, learned: pa.Array | None = None) -> HeldOut:
    """Chooses each sample's first pairs. It skips `learned` sources, and those that would take many pairs along."""
    sides = ["source", "target"] if parallel else ["source"]
    sentences = pa.chunked_array([chunk for sample in samples for side in sides for chunk in sample[side].chunks])
    counted = pc.value_counts(sentences)
    chosen = []
    for sample in samples:
        numbers = pc.index_in(sample["source"], counted.field("values")).to_numpy()
        rows = np.sort(np.unique(numbers, return_index=True)[1])  # each source's first
        repeats = counted.field("counts").to_numpy()[numbers[rows]]
        usual = float(np.median(repeats))
        wanted = max(1, min(_MAX_PAIRS // len(samples), int(len(rows) * _MAX_SHARE))) if len(rows) > 1 else 0
        rows = rows[repeats <= _MAX_REPEATS * usual]
        if learned is not None:
            rows = rows[~np.asarray(pc.is_in(sample["source"].take(rows), learned))]
            if len(rows) < min(wanted / 2, _ENOUGH_PAIRS):
                rows = rows[:0]
        chosen.append(rows[:wanted])
    if not any(map(len, chosen)):
        if learned is not None and len(learned):
            raise SeqloomError("the first weights were trained on the pairs that would be held out: set data.valid")
        raise SeqloomError("data.train has too few different sentences to hold some out: set data.valid")
    return _held_out(samples, chosen, parallel)


def recalled(record: str | None, samples: Sequence[pa.Table], parallel: bool) -> HeldOut:
    """The pairs that an earlier start chose from the same text."""
    if record is None:
        return _as_in_formats_1_and_2(samples)
    chosen = []
    for sample, digits in zip(samples, record.split(","), strict=True):
        hashes = [int(digits[start : start + _HASH_DIGITS], 16) for start in range(0, len(digits), _HASH_DIGITS)]
        rows = pc.index_in(pa.array(hashes, pa.uint64()), sample["hash"].combine_chunks())
        chosen.append(rows.to_numpy())
    return _held_out(samples, chosen, parallel)


def _held_out(samples: Sequence[pa.Table], chosen: Sequence[NDArray[np.integer]], parallel: bool) -> HeldOut:
    tables = [sample.take(rows).to_pydict() for sample, rows in zip(samples, chosen, strict=True)]
    sets = [list(zip(table["source"], table["target"], strict=True)) for table in tables]
    record = ",".join("".join(f"{each:0{_HASH_DIGITS}x}" for each in table["hash"]) for table in tables)
    return HeldOut(sets, record, both_sides=parallel)


def _as_in_formats_1_and_2(samples: Sequence[pa.Table]) -> HeldOut:
    """The pairs that runs of those formats chose, and did not record."""
    sets = []
    for sample in samples:
        by_source = dict(zip(sample["source"].to_pylist(), sample["target"].to_pylist(), strict=True))
        count = max(1, min(1000 // len(samples), int(len(by_source) * 0.05))) if len(by_source) > 1 else 0
        sets.append(list(islice(by_source.items(), count)))
    return HeldOut(sets)
