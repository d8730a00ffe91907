"""Collates one rank's micro-batches of each update."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from seqloom.batch import Batch, Ints
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, Window, micro_batches, updates

Collate = Callable[[Pairs, Ints], Batch]


@dataclass(frozen=True)
class Update:
    """One rank's part of the data for one optimizer step."""

    batches: dict[int, Batch]  # its micro-batches, by their index in the whole update
    tokens: int  # real target tokens, over all ranks
    source_tokens: int
    position: Position  # after this update


def load_updates(
    windows: Iterable[Window], collate: Collate, *, batch_tokens: int, micro_tokens: int, rank: int, ranks: int
) -> Iterator[Update]:
    for update in updates(windows, batch_tokens):
        parts = micro_batches(update.lengths, ranks, micro_tokens)
        own = range(rank, len(parts), ranks)
        source_tokens, target_tokens = update.lengths.sum(0).tolist()
        yield Update(
            batches={index: collate(update.pairs, update.rows[parts[index]]) for index in own},
            tokens=target_tokens,
            source_tokens=source_tokens,
            position=update.end,
        )
