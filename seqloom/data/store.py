"""The tokenized corpus on disk: written in one streaming pass, then memory-mapped.

`tokens.bin` holds source 0, target 0, source 1, and so on, each with its EOS. `bounds.bin` holds where each
starts, and where the last ends. Any set of pairs is thus one indexing operation away.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import chain, islice
from pathlib import Path

import numpy as np

from seqloom.batch import Batch, Ints, positions_in
from seqloom.data.sources import Pair
from seqloom.data.tokenizer import Tokenizer
from seqloom.errors import SeqloomError
from seqloom.files import atomically, read_json, write_json

_CHUNK_PAIRS = 10_000

EncodedPair = tuple[list[int], list[int]]


@dataclass(frozen=True)
class Lengths:
    """What a corpus shows of sentence lengths, in tokens with EOS."""

    longest_source: int = 0
    target_slack: int = 0  # the most by which a target exceeds twice its source

    def __or__(self, other: "Lengths") -> "Lengths":
        return Lengths(max(self.longest_source, other.longest_source), max(self.target_slack, other.target_slack))


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        summary = read_json(folder / "store.json")
        self.dropped: dict[str, int] = summary["dropped"]
        self.seen = Lengths(**summary["seen"])
        self._tokens = np.memmap(folder / "tokens.bin", summary["dtype"], mode="r")
        self._bounds = np.memmap(folder / "bounds.bin", np.int64, mode="r")

    def __reduce__(self) -> tuple[type["Store"], tuple[Path]]:
        return Store, (self.folder,)  # another process maps the files instead of receiving a copy

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def lengths(self, pairs: Ints) -> Ints:
        """[pairs] -> [pairs, 2]: source and target tokens."""
        return np.diff(self._bounds[2 * pairs[:, None] + np.arange(3)])

    def batch(self, pairs: Ints, multiple: int) -> Batch:
        return Batch.of(self._sentences(2 * pairs), self._sentences(2 * pairs + 1), multiple)

    def _sentences(self, indices: Ints) -> tuple[Ints, Ints]:
        starts = self._bounds[indices]
        lengths = self._bounds[indices + 1] - starts
        return self._tokens[np.repeat(starts, lengths) + positions_in(lengths)].astype(np.int64), lengths


def encode_pairs(
    pairs: Iterable[Pair], tokenizer: Tokenizer, max_length: int, dropped: Counter[str]
) -> Iterator[list[EncodedPair]]:
    """Chunks of the pairs that a model can learn from. The others are counted in `dropped`."""
    pairs = iter(pairs)
    while chunk := list(islice(pairs, _CHUNK_PAIRS)):
        ids = tokenizer.encode(list(chain.from_iterable(chunk)))
        kept = []
        for source, target in zip(ids[::2], ids[1::2], strict=True):
            if len(source) == 1 or len(target) == 1:
                dropped["empty"] += 1
            elif len(source) > max_length or len(target) > max_length:
                dropped["too_long"] += 1
            else:
                kept.append((source, target))
        if kept:
            yield kept


def write_store(folder: Path, chunks: Iterable[list[EncodedPair]], vocab_size: int, dropped: Counter[str]) -> None:
    """`dropped` is read once `chunks` has run out."""
    dtype = "uint16" if vocab_size <= 2**16 else "int32"
    kept, end, seen = 0, 0, Lengths()
    with atomically(folder) as scratch:
        scratch.mkdir()
        with (scratch / "tokens.bin").open("wb") as tokens, (scratch / "bounds.bin").open("wb") as bounds:
            bounds.write(np.int64(0).tobytes())
            for chunk in chunks:
                sentences = list(chain.from_iterable(chunk))
                lengths = np.fromiter(map(len, sentences), np.int64)
                tokens.write(np.fromiter(chain.from_iterable(sentences), dtype).tobytes())
                bounds.write((end + np.cumsum(lengths)).tobytes())
                kept, end = kept + len(chunk), end + lengths.sum()
                seen |= Lengths(int(lengths[::2].max()), int((lengths[1::2] - 2 * lengths[::2]).max()))
        if dropped["too_long"] > kept or not kept:
            raise SeqloomError(
                f"only {kept} pairs are fit to train on, and {dropped['too_long']} are longer than "
                "data.max_length: raise it, or split the text into sentences"
            )
        write_json(scratch / "store.json", {"dtype": dtype, "dropped": dropped, "seen": asdict(seen)})
