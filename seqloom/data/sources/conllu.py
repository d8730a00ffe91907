"""CoNLL-U, as sentences of words with a tag for each."""

import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from seqloom.data.sources.cells import Row
from seqloom.data.text import read_lines
from seqloom.utils.errors import SeqloomError

FIELDS = "id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"

_NOT_A_WORD = re.compile(r"\d+[-.]\d+")  # a multiword range, or an empty node


def read_conllu(path: Path, encoding: str, word_field: int, tag_field: int) -> Iterator[Row]:
    sentence: list[list[str]] = []
    first_line = 0
    for number, line in enumerate(chain(read_lines(path, encoding), [""]), 1):
        cells = line.split("\t")
        if line.startswith("#") or _NOT_A_WORD.fullmatch(cells[0]):
            continue
        if line and (len(cells) != len(FIELDS) or not cells[0].isdecimal()):
            raise SeqloomError(f"{path}, line {number}: not a CoNLL-U word, which has a number and 9 more fields")
        if sentence and cells[0] in ("", "1"):  # files joined with `cat` may lack the blank line
            words = " ".join(as_one_word(word[word_field]) for word in sentence)
            tags = " ".join(as_one_word(word[tag_field]) for word in sentence)
            yield first_line, words, tags
            sentence = []
        if line:
            if not sentence:
                first_line = number
            sentence.append(cells)


def as_one_word(word: str) -> str:
    """Joins a word that has spaces inside it, as CoNLL-U allows."""
    return "_".join(word.split()) or "_"
