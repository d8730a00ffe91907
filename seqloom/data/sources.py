"""Corpora, as streams of sentence pairs that can be read more than once."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

from seqloom.config import DataConfig
from seqloom.data.synthetic import SyntheticCorpus
from seqloom.data.text import read_lines
from seqloom.errors import SeqloomError

Pair = tuple[str, str]


@dataclass(frozen=True)
class ParallelText:
    source: Path
    target: Path

    def __iter__(self) -> Iterator[Pair]:
        sources, targets, uneven = 0, 0, False
        for source, target in zip_longest(read_lines(self.source), read_lines(self.target)):
            sources, targets = sources + (source is not None), targets + (target is not None)
            if source is not None and target is not None:
                yield source, target
            elif source or target:  # blank lines at one file's end misalign nothing
                uneven = True
        if uneven:
            raise SeqloomError(f"the line counts differ: {self.source} has {sources} and {self.target} has {targets}")
        if not (sources and targets):
            raise SeqloomError(f"{self} are empty")

    def __str__(self) -> str:
        return f"{self.source} and {self.target}"


def training_corpus(config: DataConfig) -> Iterable[Pair]:
    if config.train is None:
        raise SeqloomError("no corpus: set data.train.source and data.train.target")
    return SyntheticCorpus() if config.train == "synthetic" else _files("data.train", **dict(config.train))


def validation_corpus(config: DataConfig) -> Iterable[Pair] | None:
    return None if config.valid is None else _files("data.valid", **dict(config.valid))


def _files(key: str, **sides: Path) -> ParallelText:
    for side, path in sides.items():
        if not path.is_file():  # a pipe will not do either, as a corpus is read twice
            raise SeqloomError(f"{key}.{side}: {path} {'is not a regular file' if path.exists() else 'does not exist'}")
    return ParallelText(**sides)
