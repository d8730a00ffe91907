"""Reads one share of each update from the store, ahead of the training thread."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

from seqloom.batch import Batch
from seqloom.data.plan import micro_batches, updates
from seqloom.data.store import Store

T = TypeVar("T")

_TOKEN_MULTIPLE = 64


@dataclass(frozen=True)
class Update:
    batches: dict[int, Batch]  # this share's micro-batches, by their index in the whole update
    tokens: int  # real target tokens, over all shares
    source_tokens: int
    cursor: int  # pairs read since the run began, this update's included: the whole data position


def load_updates(
    store: Store, *, batch_tokens: int, micro_tokens: int, seed: int, cursor: int, share: int, shares: int
) -> Iterator[Update]:
    for pairs in updates(store, batch_tokens, seed, cursor):
        cursor += len(pairs)
        lengths = store.lengths(pairs)
        parts = micro_batches(lengths, shares, micro_tokens)
        mine = range(share, len(parts), shares)
        source_tokens, tokens = lengths.sum(0).tolist()
        batches = {index: store.batch(pairs[parts[index]], _TOKEN_MULTIPLE) for index in mine}
        yield Update(batches, tokens, source_tokens, cursor)


def prefetch(endless: Iterator[T]) -> Generator[T, None, None]:
    """Make the next item on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        coming = pool.submit(lambda: next(endless))
        while True:
            ready, coming = coming, pool.submit(lambda: next(endless))
            yield ready.result()
