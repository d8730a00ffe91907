"""A first pass over the corpus, which writes nothing: checks it, fingerprints it and samples it."""

import hashlib
import heapq
from collections.abc import Iterable
from dataclasses import dataclass

from seqloom.config import DataConfig
from seqloom.data.sources import Pair, training_corpus, validation_corpus
from seqloom.errors import SeqloomError

_SAMPLE_PAIRS = 500_000
_HELD_OUT_PAIRS, _HELD_OUT_SHARE = 1000, 0.05


@dataclass(frozen=True)
class Survey:
    corpus: Iterable[Pair]
    sample: list[Pair]  # to train the tokenizer on
    valid: list[Pair]
    held_out: frozenset[str]  # source sentences that training must skip, in all their occurrences
    digests: dict[str, str]  # of the text, by config key, however the files were saved


def survey(config: DataConfig) -> Survey:
    corpus, valid_corpus = training_corpus(config), validation_corpus(config)
    valid = [pair for pair in valid_corpus or () if any(pair)]
    if valid_corpus and not any(map(all, valid)):
        raise SeqloomError(f"data.valid: {valid_corpus} have no pair with text on both sides")
    digest, sample = _digest_and_sample(corpus)
    if not sample:
        raise SeqloomError(f"data.train: {corpus} have no pair with text on both sides")
    digests = {"data.train": digest, "data.valid": _digest_and_sample(valid)[0] if valid else "held out"}
    if valid:
        return Survey(corpus, sample, valid, frozenset(), digests)

    by_source = dict(sample)
    if len(by_source) < 2:
        raise SeqloomError("data.train has too few different sentences to hold some out: set data.valid")
    valid = list(by_source.items())[: min(_HELD_OUT_PAIRS, max(1, int(len(by_source) * _HELD_OUT_SHARE)))]
    held_out = frozenset(source for source, _ in valid)
    return Survey(corpus, [pair for pair in sample if pair[0] not in held_out], valid, held_out, digests)


def _digest_and_sample(corpus: Iterable[Pair]) -> tuple[str, list[Pair]]:
    """The pairs with the highest hashes are a fair sample in bounded memory, in no order of the file's."""
    whole = hashlib.sha256()
    heap: list[tuple[bytes, Pair]] = []
    for pair in filter(any, corpus):
        digest = hashlib.sha256("\n".join(pair).encode()).digest()
        whole.update(digest)
        if all(pair):
            (heapq.heappush if len(heap) < _SAMPLE_PAIRS else heapq.heappushpop)(heap, (digest, pair))
    return whole.hexdigest(), [pair for _, pair in sorted(heap, reverse=True)]
