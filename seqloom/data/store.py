"""The tokenized corpora on disk, one after another: the three arrays of `Pairs`, memory-mapped."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from seqloom.data.pairs import LengthStats, Pairs
from seqloom.data.plan import Position, Window, mixed, shuffled
from seqloom.utils.files import read_json, write_json

SUMMARY = "store.json"
_PROGRESS = "progress.json"
_EXAMPLES = 5


@dataclass
class Tally:
    """What became of one corpus's pairs."""

    kept: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    examples: dict[str, list[tuple[int, int]]] = field(default_factory=dict)  # shard and line

    def drop(self, reason: str, shard: int, lines: Sequence[int]) -> None:
        self.dropped[reason] = self.dropped.get(reason, 0) + len(lines)
        examples = self.examples.setdefault(reason, [])
        examples += [(shard, line) for line in lines[: _EXAMPLES - len(examples)]]

    def places(self, shards: Sequence[str]) -> dict[str, list[str]]:
        return {
            reason: [f"{shards[shard]}, line {line}" for shard, line in found]
            for reason, found in self.examples.items()
        }


class Store:
    """Training data on disk. With `shares`, each corpus gives that share. Without, an epoch has every pair once."""

    def __init__(self, folder: Path, shares: Sequence[float] | None = None) -> None:
        self.folder = folder
        self.shares = shares
        summary = read_json(folder / SUMMARY)
        self.tallies = read_tallies(folder)
        self._length_stats = LengthStats(**summary["length_stats"])
        tokens, starts, lengths = (
            np.memmap(folder / name, dtype, mode="r").view(np.ndarray) for name, dtype in _arrays(summary["dtype"])
        )
        self.pairs = Pairs(tokens, starts, lengths.reshape(-1, 2))

    def __reduce__(self) -> tuple[type["Store"], tuple[Path, Sequence[float] | None]]:
        return Store, (self.folder, self.shares)  # another process maps the files instead of receiving a copy

    def __len__(self) -> int:
        return len(self.pairs)

    def windows(self, seed: int, position: Position) -> Iterator[Window]:
        sizes = [tally.kept for tally in self.tallies]
        cursor = position.cursor
        for rows in mixed(sizes, self.shares, seed, cursor) if self.shares else shuffled(len(self), [seed], cursor):
            yield Window.of(self.pairs, rows, cursor)
            cursor += len(rows)

    def length_stats(self, position: Position) -> LengthStats:
        return self._length_stats

    def progress(self, position: Position) -> dict[str, float]:
        return {"train/epoch": position.cursor / len(self)}


class StoreWriter:
    """Appends pairs. After an interruption, a new one goes on from the last `commit`."""

    def __init__(self, folder: Path, corpora: int, token_type: str) -> None:
        self.folder = folder
        self._dtype = token_type
        done = read_json(folder / _PROGRESS) if (folder / _PROGRESS).exists() else {}
        paths = [folder / name for name, _ in _arrays(token_type)]
        if done and any(_size(path) < size for path, size in zip(paths, done["sizes"], strict=True)):
            done = {}  # a file has been cut short, and going on would fill it with zeros
        self.tallies = [Tally(**each) for each in done.get("tallies", ())] or [Tally() for _ in range(corpora)]
        self.progress: Sequence[int] = done.get("progress", ())  # the caller's note of how far it has come
        self._length_stats = LengthStats(**done.get("length_stats", {}))
        self._sizes = done.get("sizes", [0, 0, 0])

    def __enter__(self) -> Self:
        self._open = ExitStack()
        self._files = [self._open.enter_context((self.folder / name).open("ab")) for name, _ in _arrays(self._dtype)]
        for file, size in zip(self._files, self._sizes, strict=True):
            file.truncate(size)
            file.seek(size)
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def add(self, corpus: int, pairs: Pairs) -> None:
        before = self._files[0].tell() // np.dtype(self._dtype).itemsize
        arrays: list[np.ndarray] = [pairs.tokens.astype(self._dtype), pairs.starts + before, pairs.lengths]
        for file, array in zip(self._files, arrays, strict=True):
            file.write(array.tobytes())
        self.tallies[corpus].kept += len(pairs)
        self._length_stats = self._length_stats.merge(pairs.length_stats)

    def commit(self, progress: Sequence[int]) -> None:
        sizes = [file.tell() for file in self._files]
        write_json(self.folder / _PROGRESS, self._flushed() | {"progress": progress, "sizes": sizes})

    def finish(self) -> None:
        write_json(self.folder / SUMMARY, self._flushed())

    def _flushed(self) -> dict[str, Any]:
        for file in self._files:
            file.flush()
            os.fsync(file.fileno())
        tallies = [asdict(each) for each in self.tallies]
        return {"dtype": self._dtype, "tallies": tallies, "length_stats": asdict(self._length_stats)}


def read_tallies(folder: Path) -> list[Tally]:
    return [Tally(**each) for each in read_json(folder / SUMMARY)["tallies"]]


def is_whole(folder: Path) -> bool:
    """Whether a finished store's files have the sizes that its summary implies. A copy or a full disk may cut them."""
    pairs = sum(tally.kept for tally in read_tallies(folder))
    arrays = _arrays(read_json(folder / SUMMARY)["dtype"])
    token_bytes, start_bytes, length_bytes = (np.dtype(dtype).itemsize for _, dtype in arrays)
    tokens, starts, lengths = (folder / name for name, _ in arrays)
    if (_size(starts), _size(lengths)) != (pairs * start_bytes, 2 * pairs * length_bytes):
        return False
    if not pairs:
        return True
    last_start = np.fromfile(starts, arrays[1][1], offset=(pairs - 1) * start_bytes)
    last_lengths = np.fromfile(lengths, arrays[2][1], offset=2 * (pairs - 1) * length_bytes)
    return _size(tokens) == int(last_start[0] + last_lengths.sum()) * token_bytes


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else -1


def _arrays(token_type: str) -> list[tuple[str, str]]:
    return [("tokens.bin", token_type), ("starts.bin", "int64"), ("lengths.bin", "int32")]
