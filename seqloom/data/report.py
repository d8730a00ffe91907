"""What `seqloom data` tells of the corpora."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqloom.batch import UNK, Ints
from seqloom.config import RunConfig
from seqloom.data.encode import Encoder
from seqloom.data.pairs import Pairs
from seqloom.data.prepare import Prepared
from seqloom.data.reader import SIDES
from seqloom.data.store import Store
from seqloom.data.survey import Survey

_PAIRS_AT_ONCE = 2**18


def report(config: RunConfig, surveyed: Survey, prepared: Prepared) -> dict[str, Any]:
    store, vocabulary = prepared.store, prepared.vocabulary
    assert store is not None
    corpora, lengths = list(_corpora(surveyed, store)), _lengths(store)
    pieces, source_pieces = vocabulary.sizes
    return {
        "read": sum(each["read"] for each in corpora),
        "kept": len(store),
        "dropped": dict(sum((Counter(each["dropped"]) for each in corpora), Counter())),
        "corpora": corpora,
        "lengths": lengths,
        "tokens_per_epoch": lengths["target"]["tokens"],
        "updates_per_epoch": lengths["target"]["tokens"] / config.train.batch_tokens,
        "unknown_tokens": sum(_unknown(part, surveyed.reader.text_sides) for part in _parts(store)),
        "pieces": {"source": source_pieces or pieces, "target": pieces, "joint": vocabulary.joint},
        "labels": vocabulary.labels,
        "vocabulary": str(vocabulary),
        "valid": _overlap(surveyed, prepared, store, config.data.max_length),
        "warnings": surveyed.warnings,
        "store": str(store.folder),
    }


def as_text(facts: dict[str, Any]) -> str:
    lines = []
    for corpus in facts["corpora"]:
        share = f", {corpus['share']:.1%} of training" * (len(facts["corpora"]) > 1)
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
    return "; ".join(f"{shard}, line{'s' * (len(lines) > 1)} {', '.join(lines)}" for shard, lines in by_shard.items())


def _corpora(surveyed: Survey, store: Store) -> Iterator[dict[str, Any]]:
    shares = store.shares or [tally.kept / len(store) for tally in store.tallies]
    for corpus, found, tally, share in zip(surveyed.corpora, surveyed.found, store.tallies, shares, strict=True):
        counts = {"read": found.read, "kept": tally.kept, "dropped": tally.dropped, "share": share}
        yield {"key": corpus.key, "from": str(corpus), **counts, "examples": tally.places(found.shards)} | (
            found.alignment.counts
        )


def _parts(store: Store) -> Iterator[Pairs]:
    whole = store.pairs
    for first in range(0, len(whole), _PAIRS_AT_ONCE):
        lengths, start = whole.lengths[first : first + _PAIRS_AT_ONCE], whole.starts[first]
        yield Pairs.of(whole.tokens[start : start + lengths.sum()], lengths)


def _unknown(pairs: Pairs, sides: tuple[str, ...]) -> int:
    is_text = np.repeat(np.tile([side in sides for side in SIDES], len(pairs)), pairs.lengths.ravel())
    return int(np.count_nonzero(pairs.tokens[is_text] == UNK)) if sides else 0


def _lengths(store: Store) -> dict[str, dict[str, float]]:
    size = int(store.pairs.lengths.max()) + 1
    counts = sum(np.stack([np.bincount(side, minlength=size) for side in part.lengths.T]) for part in _parts(store))
    return {side: _spread(each) for side, each in zip(SIDES, np.asarray(counts), strict=True)}


def _spread(counts: Ints) -> dict[str, float]:
    """Of the lengths that have these counts."""
    tokens, pairs = int(counts @ np.arange(len(counts))), int(counts.sum())
    median, most, longest = np.searchsorted(np.cumsum(counts), [pairs / 2, pairs * 0.99, pairs]).tolist()
    return {"tokens": tokens, "mean": tokens / pairs, "median": median, "p99": most, "max": longest}


def _overlap(surveyed: Survey, prepared: Prepared, store: Store, max_length: int) -> dict[str, dict[str, int]]:
    """Compared as ids, so the text is not read again."""
    overlap = {}
    for name, pairs in surveyed.valid.items():
        valid = Encoder(prepared.vocabulary, max_length, reader=surveyed.reader)(
            [a for a, _ in pairs], [b for _, b in pairs]
        ).pairs
        wanted = _as_bytes(Pairs.of(valid.tokens.astype(store.pairs.tokens.dtype), valid.lengths))
        found = np.zeros((2, len(valid)), bool)
        for part in _parts(store):
            for kind, (theirs, ours) in enumerate(zip(_as_bytes(part), wanted, strict=True)):
                found[kind] |= np.asarray(pc.is_in(ours, theirs.filter(pc.is_in(theirs, ours))))
        sources, whole = found.sum(1).tolist()
        sources = whole if surveyed.reader.text_sides == ("target",) else sources
        overlap[name] = {"pairs": len(pairs), "sources_in_training": sources, "pairs_in_training": whole}
    return overlap


def _as_bytes(pairs: Pairs) -> tuple[pa.Array, pa.Array]:
    """The sources, and the whole pairs, each as one binary value."""
    bounds = np.append(0, np.cumsum(pairs.lengths.ravel(), dtype=np.int64)) * pairs.tokens.itemsize
    sentences, wholes = (
        pa.Array.from_buffers(pa.large_binary(), len(each) - 1, [None, pa.py_buffer(each), pa.py_buffer(pairs.tokens)])
        for each in (bounds, bounds[::2].copy())
    )
    return sentences.take(np.arange(0, len(sentences), 2)), wholes
