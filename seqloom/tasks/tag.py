"""`tag`: a label for each word. Words and labels are each one line, with spaces between them."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.batch import Batch, Ints
from seqloom.config import SearchConfig
from seqloom.config.data import AnyCorpus, Table
from seqloom.data.pairs import Pairs
from seqloom.data.sources import Corpus, Shard
from seqloom.data.sources.cells import Row, find_column
from seqloom.data.sources.conllu import FIELDS, as_one_word, read_conllu
from seqloom.data.vocabulary import Vocabulary
from seqloom.metrics.accuracy import Accuracy, LabelMetric, MacroF1
from seqloom.model.network import mean_by_group
from seqloom.tasks.base import TrainedModel
from seqloom.tasks.labels import ANY_LABEL, LabelTask, PooledEncoder, best_labels, label_log_probs
from seqloom.utils.errors import SeqloomError


class TaggedCorpus(Corpus):
    """CoNLL-U, or any corpus whose sides have as many words as each other."""

    def read_files(self, table: Table, *files: Path) -> Iterable[Row]:
        if table.format or self.is_table(files[0]):
            return super().read_files(table, *files)
        word_field = find_column(self.key, "form" if table.source is None else table.source, FIELDS)
        tag_field = find_column(self.key, "upos" if table.target is None else table.target, FIELDS)
        return read_conllu(files[0], table.encoding, word_field, tag_field)

    def checked(self, shard: Shard) -> Iterator[Row]:
        for line, words, tags in shard.read():
            _check_counts(f"{shard.name}, line {line}", words, tags)
            yield line, _single_spaced(words), _single_spaced(tags)


class WordEncoder(PooledEncoder):
    """An encoder that predicts each word's label from the mean of its subwords' hidden states."""

    def add_modules(self, vocabulary: Vocabulary) -> None:
        # This is no buffer, since a model is loaded through the meta device, which would lose its values.
        self._word_starts = torch.from_numpy(_word_starts(vocabulary))
        self._eos = vocabulary.source.special.eos

    def hidden_states(self, batch: Batch) -> Tensor:
        source = batch.source
        self._word_starts = self._word_starts.to(source.ids.device)
        states = self.encoder(self.embed(batch), source)
        is_in_word = source.is_real & (source.ids != self._eos)
        return mean_by_group(states, self._word_starts[source.ids] & is_in_word, is_in_word, len(batch.labels))


class _ByWord(LabelMetric):
    def labels_in(self, line: str) -> list[str]:
        return _words(line)


class WordAccuracy(_ByWord, Accuracy):
    """The share of words whose tag is right."""


class WordMacroF1(_ByWord, MacroF1):
    """The mean F1 of the tags."""


class TaggingTask(LabelTask):
    name = "tag"
    metrics = WordAccuracy, WordMacroF1
    network = WordEncoder

    def open_corpus(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return TaggedCorpus(key, name, spec)

    def labels_in(self, target: str) -> Sequence[str]:
        return _words(target)

    def check_test_example(self, place: str, source: str, target: str) -> None:
        super().check_test_example(place, source, target)
        _check_counts(place, source, target)

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        _word_starts(vocabulary)  # refuses a tokenizer that has none
        return super().encode(vocabulary, sources, pc.if_else(pc.equal(sources, ""), "", targets))

    def predict(
        self, trained: TrainedModel[PooledEncoder], sources: Sequence[str], options: SearchConfig, first_index: int = 0
    ) -> list[str]:
        """A sentence that is too long is tagged in parts."""
        tokenizer = trained.vocabulary.source
        word_starts = _word_starts(trained.vocabulary)
        parts = []
        for row, ids in enumerate(tokenizer.encode(sources, eos=False)):
            words = np.split(np.array(ids), np.flatnonzero(word_starts[ids]))[1:]
            parts += [(row, part) for part in _in_parts(words, trained.model.max_length - 1)]
        eos = tokenizer.special.eos
        pairs = Pairs.from_lists([([*np.concatenate(words), eos], [ANY_LABEL] * len(words)) for _, words in parts])
        tags: list[list[str]] = [[] for _ in sources]
        for (row, _), log_probs in zip(parts, label_log_probs(trained, pairs, options.batch_tokens), strict=True):
            tags[row] += best_labels(trained.vocabulary, log_probs)
        return [" ".join(each) for each in tags]

    def to_source(self, given: Any) -> str:
        """A sentence is a list of words, or a line with spaces between them."""
        if isinstance(given, list | tuple):
            given = " ".join(as_one_word(str(word)) for word in given)
        return _single_spaced(super().to_source(given))

    def to_output(self, prediction: str) -> list[str]:
        return _words(prediction)

    def read_inputs(self, path: Path, open_table: Callable[[Path], Corpus]) -> Iterable[Any]:
        if ".conllu" in map(str.lower, path.suffixes):
            return (words for _, words, _ in read_conllu(path, "utf-8", FIELDS.index("form"), FIELDS.index("id")))
        return super().read_inputs(path, open_table)


def _word_starts(vocabulary: Vocabulary) -> NDArray[np.bool_]:
    if vocabulary.source.word_starts is None:
        raise SeqloomError("data.tokenizer: tag needs one that seqloom trained, whose tokens show each word's start")
    return vocabulary.source.word_starts


def _in_parts(words: list[Ints], max_tokens: int) -> list[list[Ints]]:
    """Groups whole words into parts of at most `max_tokens`. A longer word is judged by its beginning."""
    parts: list[list[Ints]] = []
    room = 0
    for word in words:
        word = word[:max_tokens]
        if len(word) > room:
            parts.append([])
            room = max_tokens
        parts[-1].append(word)
        room -= len(word)
    return parts


def _check_counts(place: str, words: str, tags: str) -> None:
    word_count = len(_words(words))
    tag_count = len(_words(tags))
    if word_count and tag_count and word_count != tag_count:
        raise SeqloomError(f"{place}: {word_count} words and {tag_count} tags")


def _words(line: str) -> list[str]:
    return re.findall(r"[^ \t]+", line)


def _single_spaced(line: str) -> str:
    return " ".join(_words(line))
