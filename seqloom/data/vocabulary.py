"""Everything that turns a model's examples into ids: its tokenizers, source prefixes and labels."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from seqloom.data.tokenizers import Tokenizer
from seqloom.data.tokenizers.pretrained import TOKEN_LIST_FILE, PretrainedTokenizer
from seqloom.data.tokenizers.subword import MODEL_FILE, SubwordTokenizer
from seqloom.utils.files import reading

SOURCE_SIDE = "source-"  # begins the names of the source tokenizer's files, if it has its own
TOKENIZER_FILES = [side + name for side in (SOURCE_SIDE, "") for name in (MODEL_FILE, TOKEN_LIST_FILE)]


@dataclass(frozen=True)
class Vocabulary:
    tokenizers: tuple[Tokenizer, ...]  # one for all text, or the source's and the target's, or none without text
    prefixes: tuple[str, ...] = ("",)  # that sources began with in training
    labels: tuple[str, ...] = ()  # by id, from 1
    accepts_any_prefix: bool = False  # true where `prefixes` may be incomplete, as for a model from the hub

    @classmethod
    def load(cls, folder: Path, prefixes: Sequence[str] = ("",), labels: Sequence[str] = ()) -> Self:
        sides = [side for side in (SOURCE_SIDE, "") if (folder / (side + MODEL_FILE)).exists()]
        return cls(tuple(_load_tokenizer(folder, side) for side in sides), tuple(prefixes), tuple(labels))

    @property
    def source(self) -> Tokenizer:
        return self.tokenizers[0]

    @property
    def target(self) -> Tokenizer:
        return self.tokenizers[-1]

    @property
    def start_id(self) -> int:
        """The decoder's first input. A model without text has no decoder, and never reads it."""
        return self.target.special.bos if self.tokenizers else 0

    @property
    def is_joint(self) -> bool:
        """Whether an id means the same on both sides, which may still split text differently."""
        if len(self.tokenizers) < 2:
            return True
        return bool(self.source.token_list) and self.source.token_list == self.target.token_list

    @property
    def size(self) -> int:
        """The size of the joint vocabulary, or of the target's."""
        return len(self.target) if self.tokenizers else 0

    @property
    def source_size(self) -> int | None:
        """The size of the source's vocabulary, if it has its own."""
        return None if self.is_joint else len(self.source)

    @cached_property
    def label_ids(self) -> dict[str, int]:
        return {label: index for index, label in enumerate(self.labels, 1)}

    @property
    def files(self) -> dict[str, bytes]:
        """The contents of the tokenizers' files, by name."""
        files = dict(self.target.files) if self.tokenizers else {}
        if len(self.tokenizers) > 1:
            files |= {SOURCE_SIDE + name: content for name, content in self.source.files.items()}
        return files

    def with_symbols(self, symbols: Sequence[str]) -> Self:
        return replace(self, tokenizers=tuple(each.with_symbols(symbols) for each in self.tokenizers))

    def __str__(self) -> str:
        counts = {"tokens": self.size, "for sources": self.source_size, "labels": len(self.labels)}
        return ", and ".join(f"{count:,} {what}" for what, count in counts.items() if count)


def _load_tokenizer(folder: Path, side: str) -> Tokenizer:
    tokenizer = SubwordTokenizer.load(folder / (side + MODEL_FILE))
    token_list = folder / (side + TOKEN_LIST_FILE)
    if not token_list.exists():
        return tokenizer
    with reading(token_list, ValueError, TypeError):
        return PretrainedTokenizer(tokenizer.proto, json.loads(token_list.read_bytes()))
