"""Reads one share of each update, ahead of the training thread."""

from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from seqloom.batch import Batch, Fill, round_tokens
from seqloom.data.plan import Position, Window, micro_batches, updates


@dataclass(frozen=True)
class Update:
    batches: dict[int, Batch]  # this share's micro-batches, by their index in the whole update
    tokens: int  # real target tokens, over all shares
    source_tokens: int
    position: Position  # after this update


def load_updates(
    windows: Iterable[Window],
    *,
    batch_tokens: int,
    micro_tokens: int,
    share: int,
    shares: int,
    fill: Fill = round_tokens,
    finish: Callable[[Batch], Batch] = lambda batch: batch,
) -> Iterator[Update]:
    """`finish` does whatever else the model needs of a micro-batch, so that the training thread does not."""
    for update in updates(windows, batch_tokens):
        parts = micro_batches(update.lengths, shares, micro_tokens)
        mine = range(share, len(parts), shares)
        batches = {index: finish(update.pairs.batch(update.rows[parts[index]], fill)) for index in mine}
        source, target = update.lengths.T
        yield Update(batches, int(target.sum()), int(source.sum()), update.end)


def prefetch[T](endless: Iterator[T]) -> Generator[T, None, None]:
    """Make the next item on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="loader") as pool:
        coming = pool.submit(lambda: next(endless))
        while True:
            ready, coming = coming, pool.submit(lambda: next(endless))
            yield ready.result()
