"""Builds a corpus's tokenizer and store once, and finds them again by content and settings."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from seqloom.config import DataConfig
from seqloom.console import say
from seqloom.data.sources import Pair
from seqloom.data.store import Store, encode_pairs, write_store
from seqloom.data.survey import Survey
from seqloom.data.tokenizer import Tokenizer
from seqloom.files import atomically

_CACHE_VERSION = 1  # raise it when the same text and settings would be prepared differently


def prepare_tokenizer(survey: Survey, config: DataConfig, cache: Path) -> Tokenizer:
    path = cache / f"tokenizer-{_key(survey, config.vocab_size)}.model"
    if not path.exists():
        say(f"Training the tokenizer on {len(survey.sample):,} pairs")
        with atomically(path) as scratch:
            scratch.write_bytes(Tokenizer.train(list(chain(*survey.sample)), config.vocab_size).proto)
    return Tokenizer.load(path)


def prepare_store(survey: Survey, tokenizer: Tokenizer, config: DataConfig, cache: Path) -> Store:
    folder = cache / f"store-{_key(survey, tokenizer.proto, config.max_length)}"
    if not folder.exists():
        say(f"Tokenizing {survey.corpus}")
        dropped: Counter[str] = Counter()
        chunks = encode_pairs(_without_held_out(survey, dropped), tokenizer, config.max_length, dropped)
        write_store(folder, chunks, len(tokenizer), dropped)
    return Store(folder)


def _without_held_out(survey: Survey, dropped: Counter[str]) -> Iterator[Pair]:
    for pair in survey.corpus:
        if pair[0] in survey.held_out:
            dropped["held_out"] += 1
        else:
            yield pair


def _key(survey: Survey, *settings: object) -> str:
    identity = _CACHE_VERSION, survey.digests["data.train"], sorted(survey.held_out), settings
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
