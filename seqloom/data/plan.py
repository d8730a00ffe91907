"""Which pairs make up each update and micro-batch. It needs lengths only, so every rank can work it out."""

from collections.abc import Iterator
from itertools import count

import numpy as np

from seqloom.batch import Ints, positions_in, starts_of
from seqloom.data.store import Store

# An epoch shuffles blocks of neighbouring pairs, then the pairs within each window of blocks. That bounds
# memory, and keeps disk reads together. A corpus that fits one window is shuffled outright.
BLOCK_PAIRS, WINDOW_BLOCKS = 256, 4096


def shuffled(size: int, seed: int, cursor: int) -> Iterator[Ints]:
    """Endless epochs of pair indices, a window at a time, without the first `cursor` of them."""
    first_epoch, skip = divmod(cursor, size)
    for epoch in count(first_epoch):
        starts = _permutation(-(-size // BLOCK_PAIRS), seed, epoch, 0) * BLOCK_PAIRS
        for first in range(0, len(starts), WINDOW_BLOCKS):
            blocks = starts[first : first + WINDOW_BLOCKS]
            sizes = np.minimum(BLOCK_PAIRS, size - blocks)
            if skip < sizes.sum():
                window = np.repeat(blocks, sizes) + positions_in(sizes)
                yield window[_permutation(len(window), seed, epoch, first + 1)][skip:]
            skip = max(0, skip - sizes.sum())


def updates(store: Store, batch_tokens: int, seed: int, cursor: int) -> Iterator[Ints]:
    """Each update's pairs: as many of the shuffled stream as fit `batch_tokens`, and at least one."""
    pending = np.empty(0, np.int64)
    for window in shuffled(len(store), seed, cursor):
        pending = np.append(pending, window)
        ends = np.append(0, np.cumsum(store.lengths(pending)[:, 1]))
        start = 0
        while ends[-1] - ends[start] > batch_tokens:
            stop = max(start + 1, int(np.searchsorted(ends, ends[start] + batch_tokens, side="right")) - 1)
            yield pending[start:stop]
            start = stop
        pending = pending[start:]


def micro_batches(lengths: Ints, ranks: int, micro_tokens: int) -> list[Ints]:
    """Cut an update's `lengths` [pairs, 2] into `ranks x accumulation` sets of rows, of equal work.

    Each holds pairs of similar length, and at most `micro_tokens` unless one pair alone has more.
    Some are empty when there are few pairs.
    """
    order = np.argsort(lengths.max(1), kind="stable")
    work = lengths.sum(1)[order]
    middles, total = starts_of(work) + work / 2, work.sum()
    for accumulation in count(-(-total // (ranks * micro_tokens))):
        parts = ranks * accumulation
        cuts = np.searchsorted(middles, total * np.arange(1, parts) / parts)
        if all(len(part) <= 1 or part.sum() <= micro_tokens for part in np.split(work, cuts)):
            break
    return np.split(order, cuts)


def _permutation(size: int, *seed: int) -> Ints:
    # NumPy promises the same raw bits in every release, but not the same `permutation`.
    return np.argsort(np.random.PCG64(seed).random_raw(size), kind="stable")
