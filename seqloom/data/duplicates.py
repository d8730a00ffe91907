"""Finds repeated pairs among more than memory holds, by sorting their hashes a bucket at a time."""

from collections.abc import Sequence
from hashlib import sha256
from math import ceil
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqloom.data.sources import Corpus, in_chunks
from seqloom.utils.console import counting
from seqloom.utils.files import atomically, delete, scratch_for

BUCKET_PAIRS = 2**22


def find_duplicates(corpora: Sequence[Corpus], pairs: int, path: Path) -> NDArray[np.bool_]:
    """For each pair that is read, whether an earlier one has the same prefix, source and target."""
    if not path.exists():
        buckets = scratch_for(path)
        buckets.mkdir()
        with atomically(path) as scratch:
            repeated = np.memmap(scratch, bool, "w+", shape=pairs)
            _scatter(corpora, repeated, buckets)
            for bucket in buckets.iterdir():
                _mark(np.fromfile(bucket, np.uint64).reshape(-1, 2), repeated)
            repeated.flush()
        delete(buckets)
    return np.memmap(path, bool, "r")


def _scatter(corpora: Sequence[Corpus], repeated: NDArray[np.bool_], folder: Path) -> None:
    """Writes (hash, position) rows. Other bits of the hash choose the bucket, so more than 64 are compared."""
    buckets = ceil(len(repeated) / BUCKET_PAIRS)
    position = 0
    with counting("Finding duplicates", "pairs", len(repeated)) as advance:
        for corpus in corpora:
            salt = np.frombuffer(sha256(corpus.prefix.encode()).digest(), np.uint64)
            for chunk in (chunk for shard in corpus.shards for chunk in in_chunks(shard.rows())):
                hashes = chunk.hashes() ^ salt
                rows = np.stack([hashes[:, 0], np.arange(position, position + len(chunk), dtype=np.uint64)], 1)
                new = _mark(rows, repeated)  # or a pair that comes a million times would flood its bucket
                rows = rows[new]
                homes = hashes[new, 1] % buckets
                for home in np.unique(homes):
                    with (folder / str(home)).open("ab") as file:
                        file.write(rows[homes == home].tobytes())
                position += len(chunk)
                advance(len(chunk))


def _mark(rows: NDArray[np.uint64], repeated: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Marks all but the first row with each hash, and returns which are first."""
    first = np.zeros(len(rows), bool)
    first[np.unique(rows[:, 0], return_index=True)[1]] = True
    repeated[rows[~first, 1]] = True
    return first
