"""Which pairs make up each update and micro-batch. It needs lengths only, so every rank can work it out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, pairwise
from math import ceil
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from seqloom.batch import Ints
from seqloom.data.pairs import LengthStats, Pairs

# An epoch shuffles blocks of neighbouring pairs, then the pairs within each window of blocks. That bounds
# memory, and keeps disk reads together. A corpus that fits one window is shuffled outright.
BLOCK_PAIRS = 256
WINDOW_BLOCKS = 4096
MIX_PAIRS = 2**16  # the shares of a mix hold within each run of this many


@dataclass(frozen=True)
class Position:
    """How far a run has read. It is the same on every rank."""

    cursor: int = 0  # pairs so far
    bookmark: dict[str, Any] | None = None  # where a stream finds the last of them again


@dataclass(frozen=True)
class Window:
    """A part of the endless sequence of pairs that training reads."""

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
        return replace(self, rows=self.rows[part], lengths=self.lengths[part], first=self.first + (part.start or 0))

    @property
    def end(self) -> Position:
        return Position(self.first + len(self), self.bookmark)


class TrainingData(Protocol):
    """A store or a stream."""

    def length_stats(self, position: Position) -> LengthStats:
        """The sentence lengths. A stream knows only those up to `position`."""

    def windows(self, seed: int, position: Position) -> Iterator[Window]:
        """The pairs from `position` on, without end."""

    def progress(self, position: Position) -> dict[str, float]:
        """Metrics of what has been read."""


def shuffled(size: int, seed: Sequence[int], cursor: int, corpora: int = 1) -> Iterator[Ints]:
    """Endless epochs of pair indices, a window at a time, without the first `cursor` of them."""
    first_epoch, skip = divmod(cursor, size)
    width = max(1, WINDOW_BLOCKS // min(corpora, 16))  # the corpora of a mix share the memory
    for epoch in count(first_epoch):
        starts = permutation(ceil(size / BLOCK_PAIRS), *seed, epoch, 0) * BLOCK_PAIRS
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
    """How many of `pairs` each share gets, which is at least one."""
    return [max(1, round(share / sum(shares) * pairs)) for share in shares]


def updates(windows: Iterable[Window], batch_tokens: int) -> Iterator[Window]:
    """Each update's pairs: as many of the next as fit `batch_tokens`, and at least one."""
    begun: list[Window] = []  # the parts of an update that earlier windows gave
    room = batch_tokens
    for window in windows:
        ends = np.cumsum(window.lengths[:, 1], dtype=np.int64)  # the target tokens up to each pair's end
        start = 0
        before = 0  # the target tokens before `start`
        while (stop := int(ends.searchsorted(before + room, side="right"))) < len(window):
            if not begun:
                stop = max(stop, start + 1)
            yield _join([*begun, window[start:stop]] if stop > start else begun)
            begun = []
            room = batch_tokens
            start = stop
            before = int(ends[stop - 1]) if stop else 0
        if start < len(window):
            begun.append(window[start:])
            room -= int(ends[-1]) - before


def micro_batches(lengths: NDArray[Any], ranks: int, micro_tokens: int) -> list[Ints]:
    """Splits an update of `lengths` [pairs, 2] into micro-batches of equal work: `ranks` x gradient accumulation.

    Each holds pairs of similar length, and at most `micro_tokens` unless one pair alone has more.
    Some are empty when there are few pairs.
    """
    source, target = lengths.T
    longer = np.maximum(source, target)
    order = np.argsort(longer.astype(np.min_scalar_type(longer.max())), kind="stable")  # narrow keys sort by radix
    done = np.zeros(len(order) + 1, np.int64)
    np.cumsum((source + target)[order], out=done[1:])
    total = int(done[-1])
    twice_middles = done[:-1] + done[1:]  # a pair goes to the micro-batch in which its middle lies
    for accumulation in count(ceil(total / (ranks * micro_tokens))):
        parts = ranks * accumulation
        twice_bounds = (2 * total * np.arange(parts + 1) + parts - 1) // parts
        cuts = twice_middles.searchsorted(twice_bounds)
        if np.all((np.diff(cuts) <= 1) | (np.diff(done[cuts]) <= micro_tokens)):
            break
    return [order[start:stop] for start, stop in pairwise(cuts.tolist())]


def length_batches(
    lengths: Sequence[int], tokens: int, min_size: Callable[[int], int] = lambda _: 1
) -> Iterator[list[int]]:
    """Batches for inference: indices of similar length, so that a batch's size times its longest is at most `tokens`.

    `min_size` may ask for more, given the length of a batch's longest.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        longest = lengths[order[start]]
        size = max(1, tokens // longest, min_size(longest))
        yield order[start : start + size]
        start += size


def permutation(size: int, *seed: int) -> Ints:
    """A seeded shuffle, by sorting random words. NumPy promises the same bits in every release, but not its shuffle."""
    words = np.random.PCG64(seed).random_raw(size)
    bits = size.bit_length()
    # Sorting values is several times faster than argsort, so each word's low bits give way to its index.
    tagged = np.sort(words >> bits << bits | np.arange(size, dtype=np.uint64))
    order = (tagged & (2**bits - 1)).view(np.int64)
    tied = np.flatnonzero(tagged[1:] ^ tagged[:-1] < 2**bits)
    tied = np.union1d(tied, tied + 1)
    order[tied] = order[tied][np.argsort(words[order[tied]], kind="stable")]
    return order


def _in_runs(windows: Iterator[Ints], size: int) -> Iterator[Ints]:
    """The same indices, in arrays of exactly `size`."""
    parts = []
    held = 0
    for window in windows:
        parts.append(window)
        held += len(window)
        if held >= size:
            *runs, rest = np.split(np.concatenate(parts), range(size, held + 1, size))
            yield from runs
            parts = [rest]
            held = len(rest)


def _join(parts: list[Window]) -> Window:
    last = parts[-1]
    if len(parts) == 1:
        return last
    if all(part.pairs is last.pairs for part in parts):
        pairs = last.pairs
        rows = np.concatenate([part.rows for part in parts])
    else:
        pairs = Pairs.join([part.pairs.take(part.rows) for part in parts])
        rows = np.arange(len(pairs))
    return replace(last, pairs=pairs, rows=rows, lengths=pairs.lengths.take(rows, axis=0), first=parts[0].first)
