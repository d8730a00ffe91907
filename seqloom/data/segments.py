"""Splits a line that is longer than any the model has seen, and joins the translated parts."""

import re
from collections.abc import Iterable
from itertools import pairwise

from seqloom.data.tokenizers import Tokenizer

# From the best place to cut to the worst.
_SENTENCE_END = re.compile(r"[.!?…؟।][\"'”’»)]*\s+|[。！？]+[”’」』）]*")
_WEAKER_ENDS = (re.compile(r"[,;:]\s+|[，；：、]"), re.compile(r"\s+"), re.compile("."))
_UNSPACED = re.compile("[\u3000-\u30ff\u3400-\u9fff\uff00-\uffef]")  # Chinese and Japanese


def split_line(line: str, tokenizer: Tokenizer, limit: int) -> list[str]:
    """Every sentence of `line`, itself halved until it has at most `limit` tokens."""
    cuts = [0, *(end.end() for end in _SENTENCE_END.finditer(line)), len(line)]
    return [part for start, stop in pairwise(cuts) for part in _halve(line[start:stop], tokenizer, limit)]


def join_parts(parts: Iterable[str]) -> str:
    joined: list[str] = []
    for part in filter(None, parts):
        spaced = joined and not (_UNSPACED.match(joined[-1][-1]) and _UNSPACED.match(part[0]))
        joined.append(f" {part}" if spaced else part)
    return "".join(joined)


def _halve(text: str, tokenizer: Tokenizer, limit: int) -> list[str]:
    text = text.strip()
    if len(text) <= 1 or len(tokenizer.encode([text])[0]) <= limit:
        return [text] if text else []
    middle = len(text) // 2
    # A cut near either end would leave a scrap with no context.
    ends = (pattern.finditer(text, middle // 2, middle + middle // 2) for pattern in _WEAKER_ENDS)
    choices = next(filter(None, ([end.end() for end in found] for found in ends)), [middle])
    cut = min(choices, key=lambda place: abs(place - middle))
    return _halve(text[:cut], tokenizer, limit) + _halve(text[cut:], tokenizer, limit)
