"""A corpus of any form, as shards that are read in chunks."""

import os
from base64 import b64encode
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
from seqloom.data.sources.cells import Row, Source, TableRequest, one_line
from seqloom.data.sources.columnar import rows_of
from seqloom.data.sources.formats import FORMATS, format_by_name, format_by_suffix
from seqloom.data.sources.globs import find_files, pair_files
from seqloom.data.sources.synthetic import SyntheticCorpus
from seqloom.data.text import read_parallel
from seqloom.utils.errors import SeqloomError

CHUNK_PAIRS = 2**15
_CHUNK_CHARACTERS = 2**22


@dataclass
class Chunk:
    """Neighbouring pairs of one shard."""

    lines: list[int] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    targets: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.lines)

    def hashes(self) -> NDArray[np.uint64]:
        """[pairs, 4]: each pair's SHA-256."""
        sources = self.sources
        if isinstance(sources[0], bytes):  # stored runs have digests of this form
            sources = [b64encode(source).decode() for source in sources]
        pairs = zip(sources, self.targets, strict=True)
        digests = b"".join([sha256(f"{source}\n{target}".encode()).digest() for source, target in pairs])
        return np.frombuffer(digests, ">u8").reshape(-1, 4)


@dataclass(frozen=True)
class Shard:
    """One file of a corpus, or a pair of files."""

    name: str
    read: Callable[[], Iterable[Row]]

    def rows(self) -> Iterator[Row]:
        """The rows, without the blank ones at the end."""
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
    chunk = Chunk()
    characters = 0
    for line, source, target in rows:
        chunk.lines.append(line)
        chunk.sources.append(source)
        chunk.targets.append(target)
        characters += len(source) + len(target)
        if characters >= _CHUNK_CHARACTERS or len(chunk.lines) == CHUNK_PAIRS:
            yield chunk
            chunk = Chunk()
            characters = 0
    if chunk:
        yield chunk


class Corpus:
    """One corpus of a config. Making it finds its files, and reads none. Without a `spec`, it is the synthetic one.

    A subclass may change how a `path` is found and read, and how a data set's tables are.
    """

    def __init__(self, key: str, name: str, spec: AnyCorpus | None, numeric_targets: bool = False) -> None:
        self.key = key  # in the config, for messages
        self.name = name
        self.spec = spec
        self.numeric_targets = numeric_targets
        self.prefix = spec.prefix if spec else ""
        self.weight = spec.weight if spec else None
        self._without_targets = False
        self._groups: list[tuple[Path, ...]] = []
        if isinstance(spec, TextFiles):
            self._groups = [*pair_files(key, *self.sides)]
        elif isinstance(spec, Table):
            if spec.format:
                format_by_name(key, spec.format)  # refuses an unknown one
            self._groups = self.find(spec.path)
        elif spec and (folder := hub.local_folder(spec)):
            inside = (path for path in sorted(folder.rglob("*")) if ".git" not in path.relative_to(folder).parts)
            self._groups = [(path,) for path in inside if path.is_file()]

    @property
    def given_sides(self) -> tuple[Any, Any]:
        """The `source` and `target` settings, each of which may be None."""
        return (self.spec.source, self.spec.target) if self.spec else (None, None)

    @property
    def sides(self) -> tuple[Any, Any]:
        """The two files, or the two columns, to read."""
        source, target = self.given_sides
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
        file_format = format_by_name(self.key, table.format) if table.format else format_by_suffix(path)
        request = TableRequest(
            table=table,
            columns=self.sides,
            numeric_targets=self.numeric_targets,
            keeps_blank_rows=self._without_targets,
        )
        return self._cleaned((file_format or FORMATS["tsv"]).read(path, request))

    def read_tables(self, name: str, tables: Iterable[pa.Table]) -> Iterable[Row]:
        return self._cleaned(rows_of(name, tables, self.sides, self.numeric_targets))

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
        """Whether `files` are just this corpus's. A data set's folder holds all its splits."""
        return not isinstance(self.spec, Dataset)

    @property
    def hub_name(self) -> str:
        return f"{self.spec.dataset}@{self.spec.revision or 'main'}" if isinstance(self.spec, Dataset) else ""

    @cached_property
    def commit(self) -> str | None:
        """The commit of a data set on the hub."""
        if isinstance(self.spec, Dataset) and not hub.local_folder(self.spec):
            return hub.find_commit(self.spec)
        return None

    @cached_property
    def shards(self) -> list[Shard]:
        return [Shard(shard.name, partial(self.checked, shard)) for shard in self._shards()]

    def checked(self, shard: Shard) -> Iterable[Row]:
        """A shard's rows. A subclass may check or tidy them."""
        return shard.read()

    def sources(self) -> Iterator[str]:
        """A source for every row of a table, which need have no targets."""
        self._without_targets = True
        return (source for shard in self.shards for _, source, _ in shard.read())

    @staticmethod
    def is_table(path: Path) -> bool:
        return format_by_suffix(path) is not None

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
    """The training corpora, and the validation corpora."""
    if config.train is None:
        raise SeqloomError("no corpus: set data.train.source and data.train.target, or data.train.path")

    def open_all(key: str, specs: list[AnyCorpus]) -> list[Corpus]:
        named = {spec.name or str(number): spec for number, spec in enumerate(specs, 1)}
        return [open_one(f"{key}.{name}" if len(specs) > 1 else key, name, spec) for name, spec in named.items()]

    train = open_all("data.train", listed(config.train)) or [open_one("data.train", "1", None)]
    return train, open_all("data.valid", listed(config.valid))


def _read_synthetic() -> Iterator[Row]:
    return ((number, *pair) for number, pair in enumerate(SyntheticCorpus(), 1))
