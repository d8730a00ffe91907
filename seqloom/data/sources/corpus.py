"""A corpus of any form, as shards that are read in chunks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from seqloom.config.data import AnyCorpus, DataConfig, Dataset, Table, TextFiles, listed
from seqloom.data.sources import hub
from seqloom.data.sources.cells import Row
from seqloom.data.sources.columnar import read_parquet
from seqloom.data.sources.delimited import read_delimited
from seqloom.data.sources.globs import find_files, pair_files
from seqloom.data.sources.records import read_records
from seqloom.data.sources.synthetic import SyntheticCorpus
from seqloom.data.text import COMPRESSIONS, read_parallel
from seqloom.errors import SeqloomError

Pair = tuple[str, str]

CHUNK_PAIRS, _CHUNK_CHARACTERS = 2**15, 2**22
_FORMATS = {".csv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}


@dataclass
class Chunk:
    """Neighbouring pairs of one shard."""

    lines: list[int] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def hashes(self) -> NDArray[np.uint64]:
        """[pairs, 4]: each pair's SHA-256."""
        pairs = zip(self.sources, self.targets, strict=True)
        digests = b"".join([sha256(f"{source}\n{target}".encode()).digest() for source, target in pairs])
        return np.frombuffer(digests, ">u8").reshape(-1, 4)


@dataclass(frozen=True)
class Shard:
    name: str
    read: Callable[[], Iterable[Row]]

    def rows(self) -> Iterator[Row]:
        """Without the blank ones at the end."""
        blanks: list[Row] = []
        empty = True
        for row in self.read():
            if row[1] or row[2]:
                if blanks:
                    yield from blanks
                    blanks.clear()
                empty = False
                yield row
            else:
                blanks.append(row)
        if empty:
            raise SeqloomError(f"{self.name}: empty")


def in_chunks(rows: Iterable[Row]) -> Iterator[Chunk]:
    chunk, characters = Chunk(), 0
    for line, source, target in rows:
        chunk.lines.append(line)
        chunk.sources.append(source)
        chunk.targets.append(target)
        characters += len(source) + len(target)
        if characters >= _CHUNK_CHARACTERS or len(chunk.lines) == CHUNK_PAIRS:
            yield chunk
            chunk, characters = Chunk(), 0
    if chunk:
        yield chunk


class Corpus:
    """Making one finds its files, and reads none. Without a `spec`, it is the synthetic corpus."""

    def __init__(self, key: str, name: str, spec: AnyCorpus | None) -> None:
        self.key, self.name, self.spec = key, name, spec
        self.prefix, self.weight = (spec.prefix, spec.weight) if spec else ("", None)
        self._groups: list[tuple[Path, ...]] = []
        if isinstance(spec, TextFiles):
            self._groups = [*pair_files(key, spec.source, spec.target)]
        elif isinstance(spec, Table):
            if spec.path.is_dir():
                raise SeqloomError(f"{key}.path: {spec.path} is a folder; name its files with *, or it with `dataset`")
            self._groups = [(path,) for path in find_files(f"{key}.path", spec.path)]
        elif spec and (folder := hub.local_folder(spec)):
            inside = (path for path in sorted(folder.rglob("*")) if ".git" not in path.relative_to(folder).parts)
            self._groups = [(path,) for path in inside if path.is_file()]

    def __str__(self) -> str:
        spec = self.spec
        if isinstance(spec, TextFiles):
            return f"{spec.source} and {spec.target}"
        if isinstance(spec, Dataset):
            return f"{spec.dataset} ({', '.join(filter(None, (spec.subset, self._split)))})"
        return str(spec.path) if spec else str(SyntheticCorpus())

    @property
    def files(self) -> list[Path]:
        return [path for group in self._groups for path in group]

    @cached_property
    def commit(self) -> str | None:
        """Of a data set on the hub."""
        on_hub = isinstance(self.spec, Dataset) and not hub.local_folder(self.spec)
        return hub.find_commit(self.spec) if on_hub and isinstance(self.spec, Dataset) else None

    @cached_property
    def shards(self) -> list[Shard]:
        spec = self.spec
        if isinstance(spec, TextFiles):
            return [Shard(f"{a} and {b}", partial(read_parallel, a, b, spec.encoding)) for a, b in self._groups]
        if isinstance(spec, Table):
            return [Shard(str(path), partial(_read_table, path, spec)) for path in self.files]
        if isinstance(spec, Dataset):
            parts = hub.open_shards(spec, self._split, self.commit)
            named = {f"{self}, shard {number}": part for number, part in enumerate(parts, 1)}
            return [Shard(name, partial(hub.read_shard, name, part, spec)) for name, part in named.items()]
        return [Shard(str(self), _read_synthetic)]

    @property
    def _split(self) -> str:
        return getattr(self.spec, "split", None) or ("validation" if self.key.startswith("data.valid") else "train")


def open_corpora(config: DataConfig) -> tuple[list[Corpus], list[Corpus]]:
    """Those to train on, and those to validate on."""
    if config.train is None:
        raise SeqloomError("no corpus: set data.train.source and data.train.target")
    train = _open("data.train", listed(config.train)) or [Corpus("data.train", "1", None)]
    return train, _open("data.valid", listed(config.valid))


def _open(key: str, specs: list[AnyCorpus]) -> list[Corpus]:
    named = {spec.name or str(number): spec for number, spec in enumerate(specs, 1)}
    return [Corpus(f"{key}.{name}" if len(specs) > 1 else key, name, spec) for name, spec in named.items()]


def _read_table(path: Path, table: Table) -> Iterator[Row]:
    unpacked = path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path
    form = table.format or _FORMATS.get(unpacked.suffix.lower(), "tsv")
    if form == "parquet":
        return read_parquet(path, table)
    if form in ("json", "jsonl"):
        return read_records(path, table, one_to_a_line=form == "jsonl")
    return read_delimited(path, table, is_csv=form == "csv")


def _read_synthetic() -> Iterator[Row]:
    return ((number, *pair) for number, pair in enumerate(SyntheticCorpus(), 1))
