"""What the rest of seqloom asks of a tokenizer."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class SpecialIds(NamedTuple):
    pad: int
    bos: int  # the decoder's start token
    eos: int
    unk: int


class Tokenizer(Protocol):
    """Turns text into ids and back. A class that inherits from this gets the methods that have a body."""

    special: SpecialIds
    token_list: tuple[str, ...] = ()  # the tokens by id, if they come from a pretrained model

    def __len__(self) -> int:
        """The vocabulary size."""

    def encode(self, lines: Sequence[str], eos: bool = True) -> list[list[int]]:
        """Each line's ids, followed by EOS."""

    def decode(self, ids: Sequence[int]) -> str: ...

    def tokens_of(self, ids: Sequence[int]) -> list[str]: ...

    def id_of(self, token: str) -> int:
        """The id of `token`, or UNK if the vocabulary lacks it."""

    def with_symbols(self, symbols: Sequence[str]) -> "Tokenizer":
        """A copy that keeps `symbols` whole. Those that are new take the next ids."""

    @property
    def files(self) -> dict[str, bytes]:
        """The contents of the files that store it, by name."""

    def encode_column(self, lines: pa.Array) -> pa.ListArray:
        """`encode` for an Arrow column of non-empty lines. A tokenizer may have a faster way."""
        return pa.array(self.encode(lines.to_pylist()), pa.list_(pa.int32()))

    def subwords(self) -> dict[str, int]:
        """The ids of the tokens that subword sampling may split, and split into."""
        return {}

    @property
    def word_starts(self) -> NDArray[np.bool_] | None:
        """Which ids begin a word. It is None unless a line's tokens are sure to be those of its words."""
        return None
