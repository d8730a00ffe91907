"""What the data pipeline asks of a task. `seqloom.tasks.Task` implements it, and documents each member."""

from collections.abc import Sequence
from typing import ClassVar, Protocol

import pyarrow as pa

from seqloom.config.data import AnyCorpus
from seqloom.data.pairs import Pairs
from seqloom.data.sources import Corpus, Source
from seqloom.data.vocabulary import Vocabulary

SIDES = "source", "target"


class DataTask(Protocol):
    text_sides: ClassVar[tuple[str, ...]]
    source_type: ClassVar[pa.DataType]
    has_labels: ClassVar[bool]
    drops_long_examples: ClassVar[bool]

    @property
    def is_parallel(self) -> bool: ...

    @property
    def cache_key(self) -> object: ...

    def open_corpus(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus: ...

    def labels_in(self, target: str) -> Sequence[str]: ...

    def check_test_example(self, place: str, source: Source, target: str) -> None: ...

    def token_dtype(self, vocabulary: Vocabulary) -> str: ...

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs: ...

    def split_long(self, vocabulary: Vocabulary, pairs: Pairs, max_length: int) -> Pairs: ...
