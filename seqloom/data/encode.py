"""Text to ids, a chunk at a time, with the filters. No pair is cut, and each that is dropped has a reason."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.batch import Ints
from seqloom.data.holdout import HeldOut
from seqloom.data.pairs import Pairs
from seqloom.data.reader import SIDES, Reader
from seqloom.data.tokenizer import usable_cores
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError

_RATIO_SLACK_BYTES = 10  # so that short sentences, whose ratios vary the most, pass
_MOST_CHUNKS_AT_ONCE = 6
_REMEDIES = {
    "empty": "have an empty side: check the columns, or the files' blank lines",
    "too_long": "are longer than data.max_length: raise it, or split the text into sentences",
    "ratio": "have sides of very different lengths: check the alignment, or raise data.max_ratio",
}


@dataclass(frozen=True)
class Encoded:
    pairs: Pairs
    dropped: dict[str, Ints]  # rows of the chunk, by reason


@dataclass(frozen=True)
class Encoder:
    """For one corpus."""

    vocabulary: Vocabulary
    max_length: int
    prefix: str = ""
    max_ratio: float | None = None
    usual_ratio: float = 1.0
    held_out: HeldOut = field(default_factory=HeldOut)
    reader: Reader = field(default_factory=Reader)

    def __call__(
        self, source: Sequence[str], target: Sequence[str], repeated: NDArray[np.bool_] | None = None
    ) -> Encoded:
        sources, targets, count = pa.array(source, pa.string()), pa.array(target, pa.string()), len(source)
        marked = pc.binary_join_element_wise(self.prefix, sources, " ") if self.prefix else sources
        pairs, reader = self.reader.encode(self.vocabulary, marked, targets), self.reader
        blank = np.minimum(pc.binary_length(sources), pc.binary_length(targets)) == 0
        # A tokenizer from elsewhere may normalise text away, and leave EOS alone.
        blank |= (pairs.lengths[:, [SIDES.index(side) for side in reader.text_sides]] == 1).any(1)
        ratios = length_ratios(sources, targets) / self.usual_ratio
        reasons = {
            "held_out": self.held_out.covers(sources, targets),
            "empty": blank,
            "too_long": reader.drops_long & (pairs.lengths.max(1) > self.max_length),
            "ratio": reader.parallel & (np.maximum(ratios, 1 / ratios) > (self.max_ratio or np.inf)),
            "duplicate": np.False_ if repeated is None else repeated,
        }
        keep, dropped = np.ones(count, bool), {}
        for reason, applies in reasons.items():
            if len(rows := np.flatnonzero(keep & applies)):
                keep[rows], dropped[reason] = False, rows
        return Encoded(reader.shorten(pairs.take(np.flatnonzero(keep)) if dropped else pairs, self.max_length), dropped)


def length_ratios(sources: pa.Array, targets: pa.Array) -> NDArray[np.float64]:
    """In UTF-8 bytes. Only a pair's ratio against its corpus's usual one counts, so any two scripts compare."""
    source, target = (np.asarray(pc.binary_length(side)) + _RATIO_SLACK_BYTES for side in (sources, targets))
    return source / target


def check_losses(corpus: str, kept: int, dropped: Mapping[str, int], examples: Mapping[str, list[str]]) -> None:
    """Stop a run that would lose most of a corpus to what the user did not ask for."""
    lost = {reason: dropped[reason] for reason in _REMEDIES if reason in dropped}
    if sum(lost.values()) > kept + dropped.get("duplicate", 0) or not kept:
        causes = [
            f"{count:,} {_REMEDIES[reason]}" + (f" (first at {examples[reason][0]})" if reason in examples else "")
            for reason, count in lost.items()
        ]
        raise SeqloomError(
            "; ".join([f"{corpus}: only {kept:,} of {kept + sum(dropped.values()):,} pairs are left", *causes])
        )


def on_all_cores[T, U](work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, in order and a bounded way ahead. Arrow and SentencePiece work without the GIL."""
    workers = min(usable_cores(), _MOST_CHUNKS_AT_ONCE)
    with ThreadPoolExecutor(workers, thread_name_prefix="encode") as pool:
        running: deque[Future[U]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
