"""Everything that turns a model's examples into ids: its tokenizers, prefixes and labels."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from seqloom.data.tokenizer import ListedTokenizer, Tokenizer
from seqloom.files import reading

TOKENIZER, PIECES, SOURCE = "tokenizer.model", "pieces.json", "source-"
TOKENIZER_FILES = [side + name for side in (SOURCE, "") for name in (TOKENIZER, PIECES)]


@dataclass(frozen=True)
class Vocabulary:
    tokenizers: tuple[Tokenizer, ...]  # one for all text, or the source's and the target's, or none without text
    prefixes: tuple[str, ...] = ("",)  # that sources began with in training
    labels: tuple[str, ...] = ()  # by id, from 1

    @classmethod
    def load(cls, folder: Path, prefixes: Sequence[str] = ("",), labels: Sequence[str] = ()) -> Self:
        sides = [side for side in (SOURCE, "") if (folder / (side + TOKENIZER)).exists()]
        return cls(tuple(_load_tokenizer(folder, side) for side in sides), tuple(prefixes), tuple(labels))

    @property
    def source(self) -> Tokenizer:
        return self.tokenizers[0]

    @property
    def target(self) -> Tokenizer:
        return self.tokenizers[-1]

    @property
    def joint(self) -> bool:
        """Whether an id means the same on both sides, which may still cut text differently."""
        return len(self.tokenizers) < 2 or (bool(self.source.listed) and self.source.listed == self.target.listed)

    @property
    def sizes(self) -> tuple[int, int | None]:
        """The target's, and the source's unless it is the same vocabulary."""
        return len(self.target) if self.tokenizers else 0, None if self.joint else len(self.source)

    @cached_property
    def label_ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels, 1)}

    @property
    def files(self) -> dict[str, bytes]:
        files = {}
        for side, tokenizer in zip(("", SOURCE), reversed(self.tokenizers), strict=False):
            files[side + TOKENIZER] = tokenizer.proto
            if tokenizer.listed:
                files[side + PIECES] = json.dumps(tokenizer.listed, ensure_ascii=False).encode()
        return files

    def with_symbols(self, symbols: Sequence[str]) -> Self:
        return replace(self, tokenizers=tuple(each.with_symbols(symbols) for each in self.tokenizers))

    def split_prefix(self, line: str) -> tuple[str, str]:
        """The prefix that a line begins with, and the rest. A prefix that all sources had goes without saying."""
        for prefix in sorted(filter(None, self.prefixes), key=len, reverse=True):
            if f"{line} ".startswith(f"{prefix} "):
                return prefix, line.removeprefix(prefix).lstrip()
        return self.prefixes[0] if len(self.prefixes) == 1 else "", line

    def __str__(self) -> str:
        target, source = self.sizes
        counts = {"pieces": target, "for sources": source, "labels": len(self.labels)}
        return ", and ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def prefixed(prefix: str, text: str) -> str:
    return f"{prefix} {text}" if prefix and text else text


def _load_tokenizer(folder: Path, side: str) -> Tokenizer:
    tokenizer, pieces = Tokenizer.load(folder / (side + TOKENIZER)), folder / (side + PIECES)
    with reading(pieces, ValueError, TypeError):
        return ListedTokenizer(tokenizer.proto, json.loads(pieces.read_bytes())) if pieces.exists() else tokenizer
