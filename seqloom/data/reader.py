"""How a task's examples are read, as pairs of texts, and turned into ids. The rest of `data` is the same for all."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqloom.batch import EOS
from seqloom.config import ModelConfig
from seqloom.config.data import AnyCorpus
from seqloom.data.pairs import Pairs
from seqloom.data.sources import Corpus
from seqloom.data.tokenizer import Tokenizer
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError

SIDES = "source", "target"

_WORDS_IN_A_LINE = 32


@dataclass(frozen=True)
class Reader:
    """For translation. Other tasks change what differs."""

    model: ModelConfig | None = None
    text_sides: ClassVar[tuple[str, ...]] = SIDES  # those that a tokenizer cuts
    labelled: ClassVar[bool] = False
    drops_long: ClassVar[bool] = True  # or else `shorten` deals with them

    @property
    def parallel(self) -> bool:
        """Whether the sides should be alike in length, line for line."""
        return self.text_sides == SIDES

    @property
    def identity(self) -> object:
        """What the cache must tell apart."""
        return type(self).__qualname__

    def open(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return Corpus(key, name, spec, numbers=self.labelled)

    def labels_in(self, target: str) -> Sequence[str]:
        return ()

    def check_test_example(self, place: str, source: str, target: str) -> None:
        """Training drops and counts a faulty example, but a score must cover them all."""
        if self.labelled and source and not target:
            raise SeqloomError(f"{place}: has no label")

    def token_type(self, vocabulary: Vocabulary) -> str:
        """NumPy's name for it."""
        ids = max([len(vocabulary.labels) + 1, *map(len, vocabulary.tokenizers)])
        return "uint16" if ids <= 2**16 else "int32"

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        """A pair for each row."""
        return side_by_side(ids_of(sources, vocabulary.source), ids_of(targets, vocabulary.target))

    def shorten(self, pairs: Pairs, max_length: int) -> Pairs:
        return pairs


class LabelReader(Reader):
    """Text, and a label for it."""

    text_sides: ClassVar[tuple[str, ...]] = ("source",)
    labelled = True

    def labels_in(self, target: str) -> Sequence[str]:
        return [target] if target else []

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        return side_by_side(ids_of(sources, vocabulary.source), self.label_ids(vocabulary, targets))

    def label_ids(self, vocabulary: Vocabulary, targets: pa.Array) -> pa.ListArray:
        try:
            ids = [[vocabulary.label_ids[label] for label in self.labels_in(each)] for each in targets.to_pylist()]
        except KeyError as label:
            raise SeqloomError(f"the label {label} is not among those that the model was first trained on") from None
        return pa.array(ids, pa.list_(pa.int32()))


def side_by_side(sources: pa.ListArray, targets: pa.ListArray) -> Pairs:
    sentences = pa.concat_arrays([sources, targets]).take(np.arange(2 * len(sources)).reshape(2, -1).T.ravel())
    return Pairs.of(sentences.flatten().to_numpy(), sentences.value_lengths().to_numpy())


def ids_of(lines: pa.Array, tokenizer: Tokenizer) -> pa.ListArray:
    """Each line's pieces, then EOS. Where it is safe, a word is cut once however often it comes."""
    if not tokenizer.word_by_word:
        return pa.array(tokenizer.encode(lines.to_pylist()), pa.list_(pa.int32()))
    words = pc.split_pattern(lines, " ")
    distinct = words.values.dictionary_encode()
    # SentencePiece is twice as fast on lines as on single words, and a piece shows where a word begins.
    names = distinct.dictionary.to_pylist()
    joined = [
        " ".join([*names[start : start + _WORDS_IN_A_LINE], ""]) for start in range(0, len(names), _WORDS_IN_A_LINE)
    ]
    ids = np.fromiter(chain.from_iterable(line[:-1] for line in tokenizer.encode(joined, eos=False)), np.int32)
    bounds = np.append(np.flatnonzero(tokenizer.begins_word[ids]), len(ids))
    pieces = pa.ListArray.from_arrays(bounds, ids).take(distinct.indices)
    offsets = pieces.offsets.take(words.offsets).to_numpy()
    ended = np.insert(pieces.values.to_numpy(), offsets[1:], EOS)
    return pa.ListArray.from_arrays(offsets + np.arange(len(offsets), dtype=np.int32), ended)
