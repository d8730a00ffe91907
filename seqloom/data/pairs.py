"""Tokenized pairs in flat arrays, so that any set of them is one indexing operation away."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from seqloom.batch import Batch, Fill, Ints, starts_of


@dataclass(frozen=True)
class Lengths:
    """What a corpus shows of sentence lengths, in tokens with EOS."""

    longest_source: int = 0
    target_slack: int = 0  # the most by which a target exceeds twice its source

    def __or__(self, other: "Lengths") -> "Lengths":
        return Lengths(max(self.longest_source, other.longest_source), max(self.target_slack, other.target_slack))


@dataclass(frozen=True)
class Pairs:
    """A token is an id, or a record of an id and its features."""

    tokens: NDArray[Any]  # source 0, target 0, source 1, and so on, each with its EOS
    starts: Ints  # [pairs]
    lengths: NDArray[np.int32]  # [pairs, 2]: source and target

    @classmethod
    def of(cls, tokens: NDArray[Any], lengths: NDArray[Any]) -> Self:
        lengths = lengths.reshape(-1, 2)
        return cls(tokens, starts_of(lengths[:, 0].astype(np.int64) + lengths[:, 1]), lengths.astype(np.int32))

    @classmethod
    def from_lists(cls, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]) -> Self:
        sentences = list(chain.from_iterable(pairs))
        return cls.of(np.fromiter(chain.from_iterable(sentences), np.int64), np.fromiter(map(len, sentences), np.int64))

    @classmethod
    def join(cls, parts: Sequence["Pairs"]) -> Self:
        return cls.of(np.concatenate([part.tokens for part in parts]), np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.starts)

    @property
    def seen(self) -> Lengths:
        source, target = self.lengths.T
        return Lengths(int(source.max(initial=0)), int((target - 2 * source).max(initial=0)))

    def take(self, rows: Ints) -> "Pairs":
        lengths = self.lengths.take(rows, axis=0)
        return Pairs.of(self._stretches(self.starts[rows], lengths.sum(1)), lengths)

    def batch(self, rows: Ints, fill: Fill | None = None) -> Batch:
        starts, (source, target) = self.starts[rows], self.lengths.take(rows, axis=0).T.astype(np.int64)
        tokens = self._stretches(starts, source), self._stretches(starts + source, target)
        has_features = self.tokens.dtype.names
        source_ids, target_ids = ((each["f0"] if has_features else each).astype(np.int64) for each in tokens)
        batch = Batch.of((source_ids, source), (target_ids, target), fill)
        if not has_features:
            return batch
        filler = len(batch.source.ids) - len(source_ids)
        return replace(batch, features=torch.from_numpy(np.pad(tokens[0]["f1"], ((0, filler), (0, 0)))))

    def _stretches(self, starts: Ints, lengths: Ints) -> NDArray[Any]:
        return self.tokens[np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())]
