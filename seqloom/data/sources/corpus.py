"""A corpus of any form, as shards that are read in chunks."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from seqloom.config.data import AnyCorpus, DataConfig, Dataset, Table, TextFiles, listed
from seqloom.data.sources import hub
from seqloom.data.sources.cells import Row, one_line
from seqloom.data.sources.columnar import read_parquet, rows_of
from seqloom.data.sources.delimited import read_delimited
from seqloom.data.sources.globs import find_files, pair_files
from seqloom.data.sources.records import read_records
from seqloom.data.sources.synthetic import SyntheticCorpus
from seqloom.data.text import COMPRESSIONS, read_parallel
from seqloom.errors import SeqloomError

Pair = tuple[str, str]

CHUNK_PAIRS, _CHUNK_CHARACTERS = 2**15, 2**22
_FORMATS = {".tsv": "tsv", ".csv": "csv", ".json": "json", ".jsonl": "jsonl", ".ndjson": "jsonl", ".parquet": "parquet"}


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
    """Making one finds its files, and reads none. Without a `spec`, it is the synthetic corpus.

    A subclass may change how a `path` is found and read, and how a data set's tables are.
    """

    def __init__(self, key: str, name: str, spec: AnyCorpus | None, numbers: bool = False) -> None:
        """With `numbers`, a table's target may be one."""
        self.key, self.name, self.spec, self.numbers = key, name, spec, numbers
        self.prefix, self.weight = (spec.prefix, spec.weight) if spec else ("", None)
        self._without_targets = False
        self._groups: list[tuple[Path, ...]] = []
        if isinstance(spec, TextFiles):
            self._groups = [*pair_files(key, *self.sides)]
        elif isinstance(spec, Table):
            self._groups = self.find(spec.path)
        elif spec and (folder := hub.local_folder(spec)):
            inside = (path for path in sorted(folder.rglob("*")) if ".git" not in path.relative_to(folder).parts)
            self._groups = [(path,) for path in inside if path.is_file()]

    @property
    def sides(self) -> tuple[Any, Any]:
        """Two files, or two columns."""
        source, target = (getattr(self.spec, side) for side in ("source", "target"))
        target = source if self._without_targets else target
        if source is None or target is None:
            raise SeqloomError(f"{self.key}.{'source' if source is None else 'target'}: is missing")
        return source, target

    def find(self, path: Path) -> list[tuple[Path, ...]]:
        """The files of each shard."""
        if path.is_dir():
            raise SeqloomError(f"{self.key}.path: {path} is a folder; name its files with *, or it with `dataset`")
        return [(file,) for file in find_files(f"{self.key}.path", path)]

    def read_files(self, table: Table, *files: Path) -> Iterable[Row]:
        [path] = files
        form = table.format or _format_of(path) or "tsv"
        if form == "parquet":
            return self._cleaned(read_parquet(path, self.sides, self.numbers))
        if form in ("json", "jsonl"):
            return self._cleaned(read_records(path, table, self.sides, one_to_a_line=form == "jsonl"))
        return self._cleaned(read_delimited(path, table, self.sides, form == "csv", every_row=self._without_targets))

    def read_tables(self, name: str, tables: Iterable[pa.Table]) -> Iterable[Row]:
        return self._cleaned(rows_of(name, tables, self.sides, self.numbers))

    def clean(self, cell: str) -> str:
        return one_line(cell)

    def _cleaned(self, rows: Iterable[Row]) -> Iterator[Row]:
        clean = self.clean
        return ((line, clean(source), clean(target)) for line, source, target in rows)

    def _read_dataset(self, name: str, shard: Any) -> Iterable[Row]:
        return self.read_tables(name, hub.read_tables(name, shard))

    def __str__(self) -> str:
        spec = self.spec
        if isinstance(spec, TextFiles):
            return " and ".join(map(str, dict.fromkeys(self.sides)))
        if isinstance(spec, Dataset):
            return f"{spec.dataset} ({', '.join(filter(None, (spec.subset, self._split)))})"
        return str(spec.path) if spec else str(SyntheticCorpus())

    @property
    def files(self) -> list[Path]:
        return [path for group in self._groups for path in group]

    @property
    def names_files(self) -> bool:
        """A data set's folder holds all its splits."""
        return not isinstance(self.spec, Dataset)

    @property
    def hub_name(self) -> str:
        return f"{self.spec.dataset}@{self.spec.revision or 'main'}" if isinstance(self.spec, Dataset) else ""

    @cached_property
    def commit(self) -> str | None:
        """Of a data set on the hub."""
        on_hub = isinstance(self.spec, Dataset) and not hub.local_folder(self.spec)
        return hub.find_commit(self.spec) if on_hub and isinstance(self.spec, Dataset) else None

    @cached_property
    def shards(self) -> list[Shard]:
        return [Shard(shard.name, partial(self.checked, shard)) for shard in self._shards()]

    def checked(self, shard: Shard) -> Iterable[Row]:
        """For a subclass that has more to say about a row."""
        return shard.read()

    def sources(self) -> Iterator[str]:
        """Of a table that may have no targets, with one for every row."""
        self._without_targets = True
        return (source for shard in self.shards for _, source, _ in shard.read())

    @staticmethod
    def is_table(path: Path) -> bool:
        return _format_of(path) is not None

    def _shards(self) -> list[Shard]:
        spec = self.spec
        if isinstance(spec, TextFiles):
            return [Shard(f"{a} and {b}", partial(read_parallel, a, b, spec.encoding)) for a, b in self._groups]
        if isinstance(spec, Table):
            return [Shard(os.path.commonpath(files), partial(self.read_files, spec, *files)) for files in self._groups]
        if isinstance(spec, Dataset):
            parts = hub.open_shards(spec, self._split, self.commit)
            named = {f"{self}, shard {number}": part for number, part in enumerate(parts, 1)}
            return [Shard(name, partial(self._read_dataset, name, part)) for name, part in named.items()]
        return [Shard(str(self), _read_synthetic)]

    @property
    def _split(self) -> str:
        return getattr(self.spec, "split", None) or ("validation" if self.key.startswith("data.valid") else "train")


def open_corpora(
    config: DataConfig, open_one: Callable[[str, str, AnyCorpus | None], Corpus] = Corpus
) -> tuple[list[Corpus], list[Corpus]]:
    """Those to train on, and those to validate on."""
    if config.train is None:
        raise SeqloomError("no corpus: set data.train.source and data.train.target, or data.train.path")

    def open_all(key: str, specs: list[AnyCorpus]) -> list[Corpus]:
        named = {spec.name or str(number): spec for number, spec in enumerate(specs, 1)}
        return [open_one(f"{key}.{name}" if len(specs) > 1 else key, name, spec) for name, spec in named.items()]

    train = open_all("data.train", listed(config.train)) or [open_one("data.train", "1", None)]
    return train, open_all("data.valid", listed(config.valid))


def _format_of(path: Path) -> str | None:
    """The kind of table that a file's name says it is."""
    return _FORMATS.get((path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower())


def _read_synthetic() -> Iterator[Row]:
    return ((number, *pair) for number, pair in enumerate(SyntheticCorpus(), 1))
