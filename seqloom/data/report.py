"""What `seqloom data` tells of the corpora."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqloom.batch import Ints
from seqloom.config import RunConfig
from seqloom.data.encode import Encoder
from seqloom.data.pairs import Pairs
from seqloom.data.prepare import Prepared
from seqloom.data.store import Store
from seqloom.data.survey import Survey
from seqloom.data.task import SIDES
from seqloom.data.vocabulary import Vocabulary

_PAIRS_AT_ONCE = 2**18


def report(config: RunConfig, surveyed: Survey, prepared: Prepared) -> dict[str, Any]:
    """The facts that `seqloom data --json` prints."""
    store = prepared.store
    vocabulary = prepared.vocabulary
    assert store is not None
    corpora = list(_corpora(surveyed, store))
    lengths = _lengths(store)
    return {
        "read": sum(each["read"] for each in corpora),
        "kept": len(store),
        "dropped": dict(sum((Counter(each["dropped"]) for each in corpora), Counter())),
        "corpora": corpora,
        "lengths": lengths,
        "tokens_per_epoch": lengths["target"]["tokens"],
        "updates_per_epoch": lengths["target"]["tokens"] / config.train.batch_tokens,
        "unknown_tokens": sum(_unknown(part, vocabulary, surveyed.task.text_sides) for part in _parts(store)),
        "pieces": {
            "source": vocabulary.source_size or vocabulary.size,
            "target": vocabulary.size,
            "joint": vocabulary.is_joint,
        },
        "labels": vocabulary.labels,
        "vocabulary": str(vocabulary),
        "valid": _overlap(surveyed, prepared, store, config.data.max_length),
        "warnings": surveyed.warnings,
        "store": str(store.folder),
    }


def as_text(facts: dict[str, Any]) -> str:
    lines = []
    for corpus in facts["corpora"]:
        share = f", {corpus['share']:.1%} of training" if len(facts["corpora"]) > 1 else ""
        lines += [f"{corpus['key']}: {corpus['from']}", f"  {corpus['read']:,} read, {corpus['kept']:,} kept{share}"]
        for reason, count in corpus["dropped"].items():
            lines.append(f"  {count:,} dropped as {reason.replace('_', ' ')}: {_brief(corpus['examples'][reason])}")
        if corpus["identical"]:
            lines.append(f"  {corpus['identical']:,} with identical sides, which are kept")
    lines.append(f"Vocabulary: {facts['vocabulary']}")
    for side, each in facts["lengths"].items():
        figures = "mean {mean:.1f}, median {median}, 99% within {p99}, longest {max}".format(**each)
        lines.append(f"{side.title()} tokens: {figures}")
    lines.append(f"An epoch: {facts['tokens_per_epoch']:,} target tokens, {facts['updates_per_epoch']:,.1f} updates")
    if facts["unknown_tokens"]:
        lines.append(f"{facts['unknown_tokens']:,} tokens are unknown to the tokenizer")
    for name, each in facts["valid"].items():
        overlap = "training has {sources_in_training:,} of its sources and {pairs_in_training:,} of its pairs"
        title = f"Validation {name}" if len(facts["valid"]) > 1 else "Validation"
        lines.append(f"{title}: {each['pairs']:,} pairs; {overlap.format(**each)}")
    return "\n".join([*lines, f"Store: {facts['store']}", *(f"warning: {each}" for each in facts["warnings"])])


def _brief(places: list[str]) -> str:
    by_shard: dict[str, list[str]] = {}
    for shard, _, line in (place.rpartition(", line ") for place in places):
        by_shard.setdefault(shard, []).append(line)
    parts = []
    for shard, lines in by_shard.items():
        noun = "lines" if len(lines) > 1 else "line"
        parts.append(f"{shard}, {noun} {', '.join(lines)}")
    return "; ".join(parts)


def _corpora(surveyed: Survey, store: Store) -> Iterator[dict[str, Any]]:
    shares = store.shares or [tally.kept / len(store) for tally in store.tallies]
    for corpus, stats, tally, share in zip(surveyed.corpora, surveyed.stats, store.tallies, shares, strict=True):
        yield {
            "key": corpus.key,
            "from": str(corpus),
            "read": stats.read,
            "kept": tally.kept,
            "dropped": tally.dropped,
            "share": share,
            "examples": tally.places(stats.shards),
            **stats.alignment.counts,
        }


def _parts(store: Store) -> Iterator[Pairs]:
    whole = store.pairs
    for first in range(0, len(whole), _PAIRS_AT_ONCE):
        lengths = whole.lengths[first : first + _PAIRS_AT_ONCE]
        start = whole.starts[first]
        yield Pairs.of(whole.tokens[start : start + lengths.sum()], lengths)


def _unknown(pairs: Pairs, vocabulary: Vocabulary, text_sides: tuple[str, ...]) -> int:
    """The number of UNK tokens."""
    side_of_token = np.repeat(np.tile([0, 1], len(pairs)), pairs.lengths.ravel())
    count = 0
    for side in text_sides:
        tokens = pairs.tokens[side_of_token == SIDES.index(side)]
        count += int(np.count_nonzero(tokens == getattr(vocabulary, side).special.unk))
    return count


def _lengths(store: Store) -> dict[str, dict[str, float]]:
    size = int(store.pairs.lengths.max()) + 1
    counts = sum(np.stack([np.bincount(side, minlength=size) for side in part.lengths.T]) for part in _parts(store))
    return {side: _spread(each) for side, each in zip(SIDES, np.asarray(counts), strict=True)}


def _spread(counts: Ints) -> dict[str, float]:
    """Statistics of lengths, from the number of sentences of each length."""
    tokens = int(counts @ np.arange(len(counts)))
    pairs = int(counts.sum())
    median, most, longest = np.searchsorted(np.cumsum(counts), [pairs / 2, pairs * 0.99, pairs]).tolist()
    return {"tokens": tokens, "mean": tokens / pairs, "median": median, "p99": most, "max": longest}


def _overlap(surveyed: Survey, prepared: Prepared, store: Store, max_length: int) -> dict[str, dict[str, int]]:
    """How much of each validation set is in training. They are compared as ids, so the text is not read again."""
    overlap = {}
    for name, valid_set in surveyed.valid.items():
        targets = [target for _, target in valid_set.examples]
        encoder = Encoder(surveyed.task, prepared.vocabulary, max_length, valid_set.prefix)
        valid = encoder([source for source, _ in valid_set.examples], targets).pairs
        wanted = _as_bytes(Pairs.of(valid.tokens.astype(store.pairs.tokens.dtype), valid.lengths))
        found = np.zeros((2, len(valid)), bool)
        for part in _parts(store):
            for kind, (theirs, ours) in enumerate(zip(_as_bytes(part), wanted, strict=True)):
                found[kind] |= np.asarray(pc.is_in(ours, theirs.filter(pc.is_in(theirs, ours))))
        sources, whole = found.sum(1).tolist()
        sources = whole if surveyed.task.text_sides == ("target",) else sources
        overlap[name] = {"pairs": len(targets), "sources_in_training": sources, "pairs_in_training": whole}
    return overlap


def _as_bytes(pairs: Pairs) -> tuple[pa.Array, pa.Array]:
    """The sources, and the whole pairs, each as one binary value."""
    bounds = np.append(0, np.cumsum(pairs.lengths.ravel(), dtype=np.int64)) * pairs.tokens.itemsize
    sentences, wholes = (
        pa.Array.from_buffers(pa.large_binary(), len(each) - 1, [None, pa.py_buffer(each), pa.py_buffer(pairs.tokens)])
        for each in (bounds, bounds[::2].copy())
    )
    return sentences.take(np.arange(0, len(sentences), 2)), wholes
