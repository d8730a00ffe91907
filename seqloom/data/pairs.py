"""Tokenized pairs in flat arrays, so that any set of them is one indexing operation away."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from seqloom.batch import Batch, Fill, Ints, starts_of


@dataclass(frozen=True)
class LengthStats:
    """What a corpus shows of sentence lengths, in tokens with EOS. Decoding takes its limits from them."""

    longest_source: int = 0
    target_slack: int = 0  # the most by which a target exceeds twice its source

    def merge(self, other: "LengthStats") -> "LengthStats":
        return LengthStats(max(self.longest_source, other.longest_source), max(self.target_slack, other.target_slack))


@dataclass(frozen=True)
class Pairs:
    """Source and target tokens. A token is an id, or a NumPy record of an id and its features."""

    tokens: NDArray[Any]  # source 0, target 0, source 1, and so on, each with its EOS
    starts: Ints  # [pairs]
    lengths: NDArray[np.int32]  # [pairs, 2]: source and target

    @classmethod
    def of(cls, tokens: NDArray[Any], lengths: NDArray[Any]) -> Self:
        lengths = lengths.reshape(-1, 2)
        starts = starts_of(lengths[:, 0].astype(np.int64) + lengths[:, 1])
        return cls(tokens, starts, lengths.astype(np.int32))

    @classmethod
    def from_lists(cls, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Self:
        sentences = list(chain.from_iterable(pairs))
        return cls.of(np.fromiter(chain.from_iterable(sentences), np.int64), np.fromiter(map(len, sentences), np.int64))

    @classmethod
    def from_columns(cls, sources: pa.ListArray, targets: pa.ListArray) -> Self:
        interleaved = np.arange(2 * len(sources)).reshape(2, -1).T.ravel()
        sentences = pa.concat_arrays([sources, targets]).take(interleaved)
        return cls.of(sentences.flatten().to_numpy(), sentences.value_lengths().to_numpy())

    @classmethod
    def join(cls, parts: Sequence["Pairs"]) -> Self:
        return cls.of(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def length_stats(self) -> LengthStats:
        source, target = self.lengths.T
        return LengthStats(int(source.max(initial=0)), int((target - 2 * source).max(initial=0)))

    def take(self, rows: Ints) -> "Pairs":
        lengths = self.lengths.take(rows, axis=0)
        return Pairs.of(self._gather(self.starts[rows], lengths.sum(1)), lengths)

    def batch(self, rows: Ints, start_id: int, fill: Fill | None = None) -> Batch:
        """Collates these rows. `start_id` is the decoder's first input."""
        starts = self.starts[rows]
        source_lengths, target_lengths = self.lengths.take(rows, axis=0).T.astype(np.int64)
        sources = self._gather(starts, source_lengths)
        targets = self._gather(starts + source_lengths, target_lengths)
        batch = Batch.of((_ids(sources), source_lengths), (_ids(targets), target_lengths), fill, start_id=start_id)
        if not sources.dtype.names:
            return batch
        filler = len(batch.source.ids) - len(sources)
        return replace(batch, features=torch.from_numpy(np.pad(sources["f1"], ((0, filler), (0, 0)))))

    def _gather(self, starts: Ints, lengths: Ints) -> NDArray[Any]:
        return self.tokens[np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())]


def _ids(tokens: NDArray[Any]) -> Ints:
    return (tokens["f0"] if tokens.dtype.names else tokens).astype(np.int64)
