"""Which pairs make up each update and micro-batch. It needs lengths only, so every rank can work it out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from seqloom.batch import Ints
from seqloom.data.pairs import Lengths, Pairs

# An epoch shuffles blocks of neighbouring pairs, then the pairs within each window of blocks. That bounds
# memory, and keeps disk reads together. A corpus that fits one window is shuffled outright.
BLOCK_PAIRS, WINDOW_BLOCKS = 256, 4096
MIX_PAIRS = 2**16  # the shares of a mix hold within each run of this many


@dataclass(frozen=True)
class Position:
    """How far a run has read. It is the same on every rank."""

    cursor: int = 0  # pairs so far
    bookmark: dict[str, Any] | None = None  # where a stream finds the last of them again


@dataclass(frozen=True)
class Window:
    """A stretch of the endless sequence of pairs that training reads."""

    pairs: Pairs
    rows: Ints  # of `pairs`, in order
    lengths: NDArray[np.int32]  # [rows, 2]
    first: int  # the cursor before its first pair
    bookmark: dict[str, Any] | None = None

    @classmethod
    def of(cls, pairs: Pairs, rows: Ints, first: int, bookmark: dict[str, Any] | None = None) -> Self:
        return cls(pairs, rows, pairs.lengths.take(rows, axis=0), first, bookmark)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, part: slice) -> "Window":
        return Window(self.pairs, self.rows[part], self.lengths[part], self.first + (part.start or 0), self.bookmark)

    @property
    def end(self) -> Position:
        return Position(self.first + len(self), self.bookmark)


class TrainingData(Protocol):
    """A store or a stream."""

    def seen(self, position: Position) -> Lengths:
        """Of a stream, only as far as it has been read."""

    def windows(self, seed: int, position: Position) -> Iterator[Window]:
        """The pairs from `position` on, without end."""

    def progress(self, position: Position) -> dict[str, float]:
        """Metrics of what has been read."""


def shuffled(size: int, seed: Sequence[int], cursor: int, among: int = 1) -> Iterator[Ints]:
    """Endless epochs of pair indices, a window at a time, without the first `cursor` of them."""
    first_epoch, skip = divmod(cursor, size)
    width = max(1, WINDOW_BLOCKS // min(among, 16))  # the corpora of a mix share the memory
    for epoch in count(first_epoch):
        starts = permutation(-(-size // BLOCK_PAIRS), *seed, epoch, 0) * BLOCK_PAIRS
        for first in range(0, len(starts), width):
            blocks = starts[first : first + width]
            pairs = int(np.minimum(BLOCK_PAIRS, size - blocks).sum())
            if skip < pairs:
                window = (blocks[:, None] + np.arange(BLOCK_PAIRS)).ravel()
                window = window[window < size] if pairs < len(window) else window
                yield window[permutation(pairs, *seed, epoch, first + 1)[skip:]]
            skip = max(0, skip - pairs)


def mixed(sizes: Sequence[int], shares: Sequence[float], seed: int, cursor: int) -> Iterator[Ints]:
    """As `shuffled`, for corpora that lie one after another. Each goes through its own epochs at its own pace."""
    quotas = quotas_of(shares, MIX_PAIRS)
    first, skip = divmod(cursor, sum(quotas))
    each = [
        _in_runs(shuffled(size, [seed, index + 1], first * quota, len(sizes)), quota)
        for index, (size, quota) in enumerate(zip(sizes, quotas, strict=True))
    ]
    for number in count(first):
        window = np.concatenate([next(runs) + start for runs, start in zip(each, np.cumsum([0, *sizes]), strict=False)])
        yield window[permutation(len(window), seed, 0, number)[skip:]]
        skip = 0


def quotas_of(shares: Sequence[float], pairs: int) -> list[int]:
    return [max(1, round(share / sum(shares) * pairs)) for share in shares]


def updates(windows: Iterable[Window], batch_tokens: int) -> Iterator[Window]:
    """Each update's pairs: as many of the next as fit `batch_tokens`, and at least one."""
    begun: list[Window] = []
    room = batch_tokens
    for window in windows:
        ends, start, before = np.cumsum(window.lengths[:, 1], dtype=np.int64), 0, 0
        while (stop := int(ends.searchsorted(before + room, side="right"))) < len(window):
            stop = max(stop, start + (not begun))
            yield _join([*begun, window[start:stop]] if stop > start else begun)
            begun, room, start, before = [], batch_tokens, stop, int(ends[stop - 1]) if stop else 0
        if start < len(window):
            begun.append(window[start:])
            room -= int(ends[-1]) - before


def micro_batches(lengths: NDArray[Any], ranks: int, micro_tokens: int) -> list[Ints]:
    """Cut an update's `lengths` [pairs, 2] into `ranks x accumulation` sets of rows, of equal work.

    Each holds pairs of similar length, and at most `micro_tokens` unless one pair alone has more.
    Some are empty when there are few pairs.
    """
    source, target = lengths.T
    longer = np.maximum(source, target)
    order = np.argsort(longer.astype(np.min_scalar_type(longer.max())), kind="stable")  # narrow keys sort by radix
    done = np.zeros(len(order) + 1, np.int64)
    np.cumsum((source + target)[order], out=done[1:])
    twice_middles, total = done[:-1] + done[1:], int(done[-1])
    for accumulation in count(-(-total // (ranks * micro_tokens))):
        parts = ranks * accumulation
        cuts = twice_middles.searchsorted(-(-2 * total * np.arange(parts + 1) // parts))
        if np.all((np.diff(cuts) <= 1) | (np.diff(done[cuts]) <= micro_tokens)):
            break
    return [order[start:stop] for start, stop in pairwise(cuts.tolist())]


def permutation(size: int, *seed: int) -> Ints:
    """The order that sorts random words. NumPy promises the same bits in every release, but not the same shuffle."""
    words, bits = np.random.PCG64(seed).random_raw(size), size.bit_length()
    # Sorting values is several times faster than argsort, so each word's low bits give way to its index.
    tagged = np.sort(words >> bits << bits | np.arange(size, dtype=np.uint64))
    order = (tagged & (2**bits - 1)).view(np.int64)
    tied = np.flatnonzero(tagged[1:] ^ tagged[:-1] < 2**bits)
    tied = np.union1d(tied, tied + 1)
    order[tied] = order[tied][np.argsort(words[order[tied]], kind="stable")]
    return order


def _in_runs(windows: Iterator[Ints], size: int) -> Iterator[Ints]:
    parts, have = [], 0
    for window in windows:
        parts.append(window)
        if (have := have + len(window)) >= size:
            *runs, rest = np.split(np.concatenate(parts), range(size, have + 1, size))
            yield from runs
            parts, have = [rest], len(rest)


def _join(parts: list[Window]) -> Window:
    last = parts[-1]
    if len(parts) == 1:
        return last
    if all(part.pairs is last.pairs for part in parts):
        pairs, rows = last.pairs, np.concatenate([part.rows for part in parts])
    else:
        pairs = Pairs.join([part.pairs.take(part.rows) for part in parts])
        rows = np.arange(len(pairs))
    return replace(last, pairs=pairs, rows=rows, lengths=pairs.lengths.take(rows, axis=0), first=parts[0].first)
