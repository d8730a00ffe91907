"""Subword sampling: each time a pair is read, some of its subwords are split into two smaller ones, and so on.

It works on ids, so it serves the store too. Each draw is a hash of the seed and the token's place in the run, so
it has no state to save, and is the same on every rank.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqloom.batch import Ints, positions_in, starts_of
from seqloom.data.pairs import LengthStats, Pairs
from seqloom.data.plan import Position, TrainingData, Window
from seqloom.data.vocabulary import Vocabulary

Keys = NDArray[Any]  # uint64

_PAIRS_AT_ONCE = 4096


class SubwordSampling:
    """Training data whose subwords are split at random."""

    def __init__(self, data: TrainingData, vocabulary: Vocabulary, rate: float, max_length: int) -> None:
        self.data = data
        self.rate = rate
        self.max_length = max_length
        # One table serves both sides: the target's ids come after the source's.
        self._offset = len(vocabulary.source)
        targets = len(vocabulary.labels) + 1 if vocabulary.labels else len(vocabulary.target)
        ways: list[list[tuple[int, int]]] = [[] for _ in range(self._offset + targets)]
        sides = {0: vocabulary.source} | ({} if vocabulary.labels else {self._offset: vocabulary.target})
        for offset, tokenizer in sides.items():
            ids = {subword: index + offset for subword, index in tokenizer.subwords().items()}
            for subword, index in ids.items():
                halves = ((subword[:cut], subword[cut:]) for cut in range(1, len(subword)))
                ways[index] = [(ids[left], ids[right]) for left, right in halves if left in ids and right in ids]
        self._ways = np.array([len(each) for each in ways])
        self._first_way = starts_of(self._ways)
        self._halves = np.array([way for each in ways for way in each], np.int64).reshape(-1, 2)

    def windows(self, seed: int, position: Position) -> Iterator[Window]:
        for window in _in_parts(self.data.windows(seed, position)):
            pairs = self._sample(window.pairs.take(window.rows), seed, window.first)
            yield replace(window, pairs=pairs, rows=np.arange(len(pairs)), lengths=pairs.lengths)

    def length_stats(self, position: Position) -> LengthStats:
        return self.data.length_stats(position)

    def progress(self, position: Position) -> dict[str, float]:
        return self.data.progress(position)

    def _sample(self, pairs: Pairs, seed: int, first: int) -> Pairs:
        lengths = pairs.lengths.ravel().astype(np.int64)
        offsets = np.tile([0, self._offset], len(pairs))
        ids = pairs.tokens + np.repeat(offsets, lengths)
        salt = np.random.SeedSequence([seed, 1]).generate_state(1, np.uint64)
        sentences = _scramble(np.arange(2 * first, 2 * first + len(lengths), dtype=np.uint64) + salt)
        keys = _scramble(np.repeat(sentences, lengths) + positions_in(lengths).view(np.uint64))
        split, grown = self._split(ids, keys)
        if (too_long := np.add.reduceat(grown, starts_of(lengths)) > self.max_length).any():
            keys[np.repeat(too_long, lengths)] = 2**64 - 1  # such a sentence keeps its usual subwords
            split, grown = self._split(ids, keys)
        lengths = np.add.reduceat(grown, starts_of(lengths))
        return Pairs.of(split - np.repeat(offsets, lengths), lengths)

    def _split(self, ids: Ints, keys: Keys) -> tuple[Ints, Ints]:
        """The new ids, and how many stand for each old one."""
        chosen = (keys < int(self.rate * 2**64)) & (self._ways[ids] > 0)
        grown = np.ones(len(ids), np.int64)
        if not chosen.any():
            return ids, grown
        whole = ids[chosen]
        keys = keys[chosen]
        way = self._first_way[whole] + (keys % 2**32).view(np.int64) % self._ways[whole]
        inner, counts = self._split(self._halves[way].ravel(), _scramble(np.stack([keys, ~keys], 1).ravel()))
        grown[chosen] = counts[::2] + counts[1::2]
        split = np.repeat(ids, grown)
        split[np.repeat(chosen, grown)] = inner
        return split, grown


def _in_parts(windows: Iterable[Window]) -> Iterator[Window]:
    for window in windows:
        yield from (window[start : start + _PAIRS_AT_ONCE] for start in range(0, len(window), _PAIRS_AT_ONCE))


def _scramble(keys: Keys) -> Keys:
    """SplitMix64's step (Steele et al. 2014)."""
    keys = keys + np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> 27) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> 31
