"""Reads one corpus through: checks it, fingerprints it and draws a sample of it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.data.alignment import Alignment
from seqloom.data.encode import length_ratios
from seqloom.data.sources import Chunk, Corpus, Example, in_chunks
from seqloom.data.task import DataTask
from seqloom.utils.errors import SeqloomError

_SAMPLE_PAIRS = 500_000
_SAMPLE_BYTES = 48 * 2**20  # for all corpora together
_HEAD_PAIRS = 2**16  # all that is read of a stream before training
_HEAD_SHARDS = 8
_MAX_TEST_EXAMPLES = 200_000
_MAX_LABELS = 50_000


@dataclass(frozen=True)
class CorpusStats:
    """What one corpus holds."""

    digest: str  # of its text, however the files were saved
    layout: str  # a digest of where each pair stands
    read: int
    blank: int  # pairs with one empty side
    usual_ratio: float
    shards: list[str]
    alignment: Alignment
    labels: dict[str, str]  # each with the place where it first stands


@dataclass(frozen=True)
class ExampleSet:
    """A validation or test set."""

    examples: list[Example]
    prefix: str = ""


def scan_training_corpus(
    corpus: Corpus, task: DataTask, corpora: int, is_stream: bool, advance: Callable[[int], None]
) -> tuple[CorpusStats, pa.Table]:
    """Also returns a fair sample in random order. `corpora` is the number that share the memory for samples."""
    return _scan(corpus, task, _chunks(corpus, is_stream), _SAMPLE_BYTES // corpora, advance)


def read_test_corpus(corpus: Corpus, task: DataTask) -> tuple[CorpusStats, ExampleSet]:
    """Reads a validation or test set whole."""
    examples: list[Example] = []
    chunks = []
    for shard, chunk in _chunks(corpus, heads_only=False):
        chunks.append((shard, chunk))
        for line, source, target in zip(chunk.lines, chunk.sources, chunk.targets, strict=True):
            task.check_test_example(f"{shard}, line {line}", source, target)
            if source or target:
                examples.append((source, target))
        if len(examples) > _MAX_TEST_EXAMPLES:
            raise SeqloomError(f"{corpus.key}: {corpus}: over {_MAX_TEST_EXAMPLES:,} pairs; a few thousand will do")
    stats, _ = _scan(corpus, task, chunks, _SAMPLE_BYTES, lambda _: None)
    return stats, ExampleSet(examples, corpus.prefix)


def check_labels(found: Mapping[str, str], known: Sequence[str]) -> None:
    """Refuses labels that are not `known`. `found` has the place of each."""
    unseen = found.keys() - set(known)
    if unseen:
        label = next(label for label in found if label in unseen)
        more = f", nor were {len(unseen) - 1:,} more" if len(unseen) > 1 else ""
        raise SeqloomError(f"{found[label]}: the label {label!r} was not seen in training{more}")


def _chunks(corpus: Corpus, heads_only: bool) -> Iterator[tuple[str, Chunk]]:
    shards = corpus.shards
    rows_per_shard = None
    if heads_only:
        shards = shards[:: ceil(len(shards) / _HEAD_SHARDS)]
        rows_per_shard = _HEAD_PAIRS // len(shards)
    for shard in shards:
        for chunk in in_chunks(islice(shard.rows(), rows_per_shard)):
            yield shard.name, chunk


def _scan(
    corpus: Corpus,
    task: DataTask,
    chunks: Iterable[tuple[str, Chunk]],
    sample_bytes: int,
    advance: Callable[[int], None],
) -> tuple[CorpusStats, pa.Table]:
    content = hashlib.sha256()
    layout = hashlib.sha256()
    alignment = Alignment()
    sampler = _Sampler(sample_bytes)
    labels: dict[str, str] = {}
    read = 0
    blank = 0
    for shard, chunk in chunks:
        sources = pa.array(chunk.sources, task.source_type)
        targets = pa.array(chunk.targets, pa.string())
        hashes = chunk.hashes()
        has_source = pc.binary_length(sources).to_numpy() > 0
        has_target = pc.binary_length(targets).to_numpy() > 0
        content.update(hashes[has_source | has_target])
        layout.update(np.array([*chunk.lines, -1]).tobytes() + has_source.tobytes() + has_target.tobytes())
        if task.is_parallel:
            alignment.add(shard, chunk, sources, targets)
        if task.has_labels:
            _collect_labels(labels, task, shard, chunk)
        table = pa.table({"hash": hashes[:, 0].astype(np.uint64), "source": sources, "target": targets})
        sampler.add(table.filter(has_source & has_target))
        read += len(chunk)
        blank += int(np.count_nonzero(has_source != has_target))
        advance(len(chunk))

    sample = sampler.table()
    if not len(sample):
        raise SeqloomError(f"{corpus.key}: {corpus}: no pair has text on both sides")
    stats = CorpusStats(
        digest=content.hexdigest(),
        layout=layout.hexdigest(),
        read=read,
        blank=blank,
        usual_ratio=float(np.median(length_ratios(sample["source"], sample["target"]))),
        shards=[shard.name for shard in corpus.shards],
        alignment=alignment,
        labels=labels,
    )
    return stats, sample


def _collect_labels(labels: dict[str, str], task: DataTask, shard: str, chunk: Chunk) -> None:
    for line, target in zip(chunk.lines, chunk.targets, strict=True):
        for label in task.labels_in(target):
            if label not in labels:
                labels[label] = f"{shard}, line {line}"
    if len(labels) > _MAX_LABELS:
        raise SeqloomError(f"{shard}: over {_MAX_LABELS:,} different labels; is `target` the right column?")


class _Sampler:
    """Keeps the pairs with the highest hashes: a fair sample in bounded memory, whatever the order of the file."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._lowest_hash = pa.scalar(0, pa.uint64())
        self._parts: list[pa.Table] = []

    def add(self, pairs: pa.Table) -> None:
        self._parts.append(pairs.filter(pc.greater_equal(pairs["hash"], self._lowest_hash)))
        if sum(part.nbytes for part in self._parts) > 1.5 * self._max_bytes:
            self._parts = [self.table()]

    def table(self) -> pa.Table:
        whole = pa.concat_tables(self._parts)
        order = np.argsort(~whole["hash"].to_numpy(), kind="stable")
        sizes = _sizes(whole["source"]) + _sizes(whole["target"]) + 16
        count = min(_SAMPLE_PAIRS, int(np.searchsorted(np.cumsum(sizes[order]), self._max_bytes)) + 1)
        if count < len(whole):
            self._lowest_hash = whole["hash"][order[count - 1]]
        return whole.take(order[:count])


def _sizes(column: pa.ChunkedArray) -> NDArray[np.int32]:
    """Bytes count as they would in Base64. A stored run's held-out pairs depend on the size of its sample."""
    sizes = pc.binary_length(column).to_numpy()
    return (sizes + 2) // 3 * 4 if pa.types.is_binary(column.type) else sizes
