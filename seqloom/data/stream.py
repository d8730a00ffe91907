"""Training straight from the text, a window at a time, for a corpus too large to copy.

Every rank reads and tokenizes every window, so all agree on each update without talking.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import count, islice
from typing import Any

from seqloom.data.encode import Encoded, Encoder, check_dropped
from seqloom.data.pairs import LengthStats, Pairs
from seqloom.data.plan import Position, Window, permutation, quotas_of
from seqloom.data.sources import Chunk, Corpus, in_chunks
from seqloom.data.sources.cells import Row
from seqloom.utils.errors import SeqloomError
from seqloom.utils.iteration import parallel_map, prefetch

WINDOW_PAIRS = 2**17


@dataclass(frozen=True)
class Stream:
    """Training data that is read and tokenized as it is needed."""

    corpora: Sequence[Corpus]
    encoders: Sequence[Encoder]
    weights: Sequence[float] | None  # without them, an epoch has every pair once

    def windows(self, seed: int, position: Position) -> Iterator[Window]:
        return prefetch(self._windows(seed, position))

    def length_stats(self, position: Position) -> LengthStats:
        return LengthStats(**position.bookmark["seen"]) if position.bookmark else LengthStats()

    def progress(self, position: Position) -> dict[str, float]:
        assert position.bookmark
        places = zip(position.bookmark["places"], self.corpora, strict=True)
        epoch = min(epoch + shard / len(corpus.shards) for (epoch, shard, _), corpus in places)
        dropped: Counter[str] = sum(map(Counter, position.bookmark["dropped"]), Counter())
        return {"train/epoch": epoch} | {f"data/dropped_{reason}": number for reason, number in dropped.items()}

    def _windows(self, seed: int, position: Position) -> Iterator[Window]:
        """A bookmark says where its window begins, and counts the pairs up to its end."""
        mark: dict[str, Any] = position.bookmark or {}
        corpora = len(self.corpora)
        first = mark.get("first", 0)
        places = mark.get("places", [[0, 0, 0]] * corpora)
        readers = [_Reader(self.corpora[index], [seed, index], *place) for index, place in enumerate(places)]
        kept = list(mark.get("kept", [0] * corpora))
        dropped = [Counter(each) for each in mark.get("dropped", [{}] * corpora)]
        length_stats = self.length_stats(position)
        for number in count(mark.get("number", 0)):
            places = [reader.place for reader in readers]
            parts = []
            for index, encoded in parallel_map(self._encode, self._read(readers)):
                parts.append(encoded.pairs)
                if number != mark.get("number"):
                    kept[index] += len(encoded.pairs)
                    dropped[index].update({reason: len(rows) for reason, rows in encoded.dropped.items()})
            for corpus, left, lost in zip(self.corpora, kept, dropped, strict=True):
                if left + lost.total() > WINDOW_PAIRS // 2:  # the survey has judged those before
                    check_dropped(f"{corpus.key}: {corpus}", left, lost, {})
            if parts:
                pairs = Pairs.join(parts)
                length_stats = length_stats.merge(pairs.length_stats)
                bookmark = {
                    "number": number,
                    "first": first,
                    "places": places,
                    "seen": asdict(length_stats),
                    "kept": list(kept),
                    "dropped": [dict(each) for each in dropped],
                }
                window = Window.of(pairs, permutation(len(pairs), seed, number), first, bookmark)
                yield window[max(0, position.cursor - first) :]
                first += len(pairs)

    def _read(self, readers: list["_Reader"]) -> Iterator[tuple[int, Chunk]]:
        """Unweighted corpora advance by their bytes, and one that finishes its epoch waits for the others."""
        sizes = [sum(path.stat().st_size for path in corpus.files) for corpus in self.corpora]
        sizes = sizes if all(sizes) else [len(corpus.shards) for corpus in self.corpora]
        epoch = None if self.weights else min(reader.epoch for reader in readers)
        for index, quota in enumerate(quotas_of(self.weights or sizes, WINDOW_PAIRS)):
            yield from ((index, chunk) for chunk in in_chunks(islice(readers[index].rows(epoch), quota)))

    def _encode(self, item: tuple[int, Chunk]) -> tuple[int, Encoded]:
        index, chunk = item
        return index, self.encoders[index](chunk.sources, chunk.targets)


class _Reader:
    """One corpus's rows: its shards in a new order each epoch, each from start to end."""

    def __init__(self, corpus: Corpus, seed: list[int], epoch: int, shard: int, row: int) -> None:
        self.corpus = corpus
        self.seed = seed
        self.epoch = epoch
        self._shard = shard
        self._row = row
        self._rest: Iterator[Row] | None = None

    @property
    def place(self) -> list[int]:
        return [self.epoch, self._shard, self._row]

    def rows(self, only_epoch: int | None) -> Iterator[Row]:
        while only_epoch in (None, self.epoch):
            self._rest = self._rest or self._open()
            for row in self._rest:
                self._row += 1
                yield row
            epochs, self._shard = divmod(self._shard + 1, len(self.corpus.shards))
            self.epoch += epochs
            self._row = 0
            self._rest = None

    def _open(self) -> Iterator[Row]:
        shards = self.corpus.shards
        shard = shards[permutation(len(shards), *self.seed, self.epoch, 1)[self._shard]]
        rows = shard.rows()
        if sum(1 for _ in islice(rows, self._row)) < self._row:
            raise SeqloomError(f"{shard.name}: shorter than when this run last read it")
        return rows
