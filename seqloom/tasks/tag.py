"""`tag`: a label for each word. Words and labels are each one line, with spaces between them."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from seqloom.batch import EOS, UNK, Batch
from seqloom.config import SearchConfig
from seqloom.config.data import AnyCorpus, Table
from seqloom.data.pairs import Pairs
from seqloom.data.reader import LabelReader
from seqloom.data.sources import Corpus, Shard
from seqloom.data.sources.cells import Row, find_column
from seqloom.data.text import read_lines
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError
from seqloom.inference.metrics import Accuracy
from seqloom.inference.predictor import as_text
from seqloom.model.network import mean_by_group
from seqloom.tasks.classify import Classifier, PooledEncoder

_FIELDS = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"
_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword range, or an empty node


class TaggedCorpus(Corpus):
    """CoNLL-U, or any corpus whose sides have as many words as each other."""

    def read_files(self, table: Table, *files: Path) -> Iterable[Row]:
        if table.format or self.is_table(files[0]):
            return super().read_files(table, *files)
        wanted = ("form", table.source), ("upos", table.target)
        form, tag = (find_column(self.key, usual if own is None else own, _FIELDS) for usual, own in wanted)
        return _read_conllu(files[0], table.encoding, form, tag)

    def checked(self, shard: Shard) -> Iterator[Row]:
        for line, words, tags in shard.read():
            words, tags = _spaced(words), _spaced(tags)
            _check_counts(f"{shard.name}, line {line}", words, tags)
            yield line, words, tags


class TagReader(LabelReader):
    def open(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return TaggedCorpus(key, name, spec)

    def labels_in(self, target: str) -> Sequence[str]:
        return _words(target)

    def check_test_example(self, place: str, source: str, target: str) -> None:
        super().check_test_example(place, source, target)
        _check_counts(place, source, target)

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        if not vocabulary.source.word_by_word:
            raise SeqloomError(
                "data.tokenizer: tag needs one that seqloom trained, whose pieces show each word's start"
            )
        return super().encode(vocabulary, sources, pc.if_else(pc.equal(sources, ""), "", targets))


class WordEncoder(PooledEncoder):
    """Each word's label comes from the mean of its pieces' states."""

    def add_parts(self, vocabulary: Vocabulary) -> None:
        self._begins_word = torch.from_numpy(vocabulary.source.begins_word)

    def states(self, batch: Batch) -> Tensor:
        """[words, d_model]."""
        ids = batch.source.ids
        self._begins_word = self._begins_word.to(ids.device)
        states = self.encoder(self.embed(batch), batch.source)
        return mean_by_group(states, self._begins_word[ids], ids > UNK, len(batch.labels))


class WordAccuracy(Accuracy):
    def split(self, line: str) -> list[str]:
        return _words(line)


class Tagger(Classifier):
    task = "tag"
    reader = TagReader
    scorer = WordAccuracy
    network = WordEncoder

    def predict(self, inputs: Iterable[Any], **options: float | str) -> list[Any]:
        """A list of tags for each sentence, which is a list of words, or a line with spaces between them."""
        return [_words(line) for line in super().predict(inputs, **options)]

    def as_source(self, given: Any) -> str:
        if isinstance(given, list | tuple):
            given = as_text([_one_word(str(word)) for word in given])
        return _spaced(super().as_source(given))

    def inputs_in(self, path: Path) -> Iterable[Any]:
        if ".conllu" in map(str.lower, path.suffixes):
            return (words for _, words, _ in _read_conllu(path, "utf-8", _FIELDS.index("form"), 0))
        return super().inputs_in(path)

    def answers(self, sources: Sequence[str], options: SearchConfig) -> list[str]:
        """A sentence that is too long is tagged in parts."""
        parts = [(row, part) for row, ids in enumerate(self._words_of(sources)) for part in self._parts(ids)]
        pairs = Pairs.from_lists([([*np.concatenate(words), EOS], [1] * len(words)) for _, words in parts])
        tags: list[list[str]] = [[] for _ in sources]
        for (row, _), log_probs in zip(parts, self.label_log_probs(pairs, options.batch_tokens), strict=True):
            tags[row] += self.best_labels(log_probs)
        return [" ".join(each) for each in tags]

    def _words_of(self, sources: Sequence[str]) -> Iterator[list[Any]]:
        tokenizer = self.vocabulary.source
        for ids in tokenizer.encode(sources, eos=False):
            yield np.split(np.array(ids), np.flatnonzero(tokenizer.begins_word[ids]))[1:]

    def _parts(self, words: list[Any]) -> list[list[Any]]:
        parts: list[list[Any]] = []
        room, most = 0, self.model.max_length - 1
        for word in (word[:most] for word in words):
            if len(word) > room:
                parts, room = [*parts, []], most
            parts[-1].append(word)
            room -= len(word)
        return parts


def _read_conllu(path: Path, encoding: str, form: int, tag: int) -> Iterator[Row]:
    rows: list[list[str]] = []
    first = 0
    for number, line in enumerate(_then_blank(read_lines(path, encoding)), 1):
        if line.startswith("#") or _NOT_A_WORD.fullmatch((cells := line.split("\t"))[0]):
            continue
        if line and (len(cells) != len(_FIELDS) or not cells[0].isdecimal()):
            raise SeqloomError(f"{path}, line {number}: not a CoNLL-U word, which has a number and 9 more fields")
        if rows and cells[0] in ("", "1"):  # files joined with `cat` may lack the blank line
            yield first, *(" ".join(_one_word(row[field]) for row in rows) for field in (form, tag))  # type: ignore[misc]
            rows = []
        if line:
            first = first if rows else number
            rows.append(cells)


def _check_counts(place: str, words: str, tags: str) -> None:
    counts = len(_words(words)), len(_words(tags))
    if all(counts) and counts[0] != counts[1]:
        raise SeqloomError(f"{place}: {counts[0]} words and {counts[1]} tags")


def _then_blank(lines: Iterable[str]) -> Iterator[str]:
    yield from lines
    yield ""


def _one_word(word: str) -> str:
    """CoNLL-U allows a space inside a word."""
    return "_".join(word.split()) or "_"


def _words(line: str) -> list[str]:
    return re.findall(r"[^ \t]+", line)


def _spaced(line: str) -> str:
    return " ".join(_words(line))
