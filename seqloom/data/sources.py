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
        count = 0
        pairs = zip_longest(read_lines(self.source), read_lines(self.target))
        for count, (source, target) in enumerate(pairs, 1):
            if source is None or target is None:
                longer = count + sum(1 for _ in pairs)
                counts = (count - 1, longer) if source is None else (longer, count - 1)
                raise SeqloomError(
                    f"the line counts differ: {self.source} has {counts[0]} and {self.target} has {counts[1]}"
                )
            yield source, target
        if not count:
            raise SeqloomError(f"{self.source} and {self.target} are empty")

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
            raise SeqloomError(
                f"{key}.{side}: {path} {'is not a regular file' if path.exists() else 'does not exist'}"
            )
    return ParallelText(**sides)
