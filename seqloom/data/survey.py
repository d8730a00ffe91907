"""A first pass over the corpora, which writes nothing: checks them, fingerprints them and samples them."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import islice
from pathlib import Path
from time import time_ns

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import feather

from seqloom.config import DataConfig
from seqloom.console import counting
from seqloom.data import holdout
from seqloom.data.alignment import Alignment
from seqloom.data.cache import entry, making
from seqloom.data.encode import length_ratios
from seqloom.data.reader import Reader
from seqloom.data.sources import Chunk, Corpus, Pair, in_chunks, open_corpora
from seqloom.data.vocabulary import prefixed
from seqloom.errors import SeqloomError
from seqloom.files import atomically, read_json, write_json

_SAMPLE_PAIRS, _SAMPLE_BYTES = 500_000, 48 * 2**20  # the bytes are for all corpora together
_HEAD_PAIRS, _HEAD_SHARDS = 2**16, 8  # all that is read of a stream before training
_MOST_VALID_PAIRS, _MOST_LABELS = 200_000, 50_000
_SETTLED_NS = 2 * 10**9  # a file this fresh could change again within its time stamp's tick


@dataclass(frozen=True)
class Surveyed:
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
class Survey:
    reader: Reader
    corpora: list[Corpus]
    valid_corpora: list[Corpus]
    found: list[Surveyed]
    samples: list[pa.Table]  # of each corpus, fair and in random order
    valid: dict[str, list[Pair]]  # by name, with their prefixes
    valid_labels: dict[str, str]
    digests: dict[str, str]  # by config key
    warnings: list[str]
    stamps: list[object]
    folder: Path | None  # where it may be kept
    held_out: holdout.HeldOut = field(default_factory=holdout.HeldOut)

    @property
    def labels(self) -> dict[str, str]:
        return _all_labels(self.found)

    @property
    def commits(self) -> dict[str, str]:
        """Of the data sets on the hub, by their names and revisions."""
        return {each.hub_name: each.commit for each in (*self.corpora, *self.valid_corpora) if each.commit}

    def holding_out(self, choose: holdout.HoldOut = holdout.choose) -> "Survey":
        """With validation pairs from the training corpora, unless `data.valid` has some."""
        if self.valid_corpora:
            return self
        held_out = choose(self.samples, self.reader.parallel)
        sets = zip(self.corpora, held_out.sets, strict=True)
        return replace(self, valid=_by_name({each: pairs for each, pairs in sets if pairs}), held_out=held_out)

    def keep(self) -> None:
        """Spare later starts this pass, for as long as no file changes."""
        if self.folder is None:
            return
        with making(self.folder / "survey.json") as needed:
            if needed:
                for index, sample in enumerate(self.samples):
                    with atomically(self.folder / f"sample-{index}.arrow") as scratch:
                        feather.write_feather(sample, scratch, compression="uncompressed")
                fields = {name: getattr(self, name) for name in ("valid_labels", "digests", "warnings")}
                fields["valid"] = self.valid if self.valid_corpora else {}
                write_json(self.folder / "survey.json", fields | {"found": [asdict(each) for each in self.found]})

    def check_alignment(self) -> None:
        for corpus, found in zip(self.corpora, self.found, strict=True):
            if warning := found.alignment.badly_shifted:
                raise SeqloomError(f"{corpus.key}: {warning}. Mend the files, or set data.allow_shifted=true")

    def check_overlap(self) -> None:
        """A pattern such as `*.en` easily takes in the validation files."""
        validation = {path.resolve() for corpus in self.valid_corpora if corpus.names_files for path in corpus.files}
        for corpus in self.corpora:
            shared = [path for path in corpus.files if path.resolve() in validation]
            if shared and corpus.names_files and len(shared) < len(corpus.files) and len(corpus.shards) > 1:
                raise SeqloomError(
                    f"{corpus.key}: {corpus} takes in {shared[0]}, which is in data.valid. Narrow the pattern"
                )

    def check_unchanged(self) -> None:
        if _stamps(self.corpora) != self.stamps:
            raise SeqloomError("data.train: a file changed while it was being read; start again")


def survey(
    config: DataConfig, cache: Path, reader: Reader | None = None, commits: Mapping[str, str] | None = None
) -> Survey:
    """`commits` are those of an earlier survey, which hold in place of the hub's newest."""
    reader = reader or Reader()
    corpora, valid_corpora = open_corpora(config, reader.open)
    every, began = [*corpora, *valid_corpora], time_ns()
    for corpus in every:
        if commits and corpus.hub_name in commits:
            corpus.commit = commits[corpus.hub_name]
    specs = [(each.key, each.spec and each.spec.model_dump(exclude={"weight"}), each.commit) for each in every]
    stamps, folder = _stamps(corpora), entry(cache, "survey", specs, _stamps(every), config.stream, reader.identity)
    if (folder / "survey.json").exists():
        return _load(folder, reader, corpora, valid_corpora, stamps)

    checked = [read_whole(corpus, reader) for corpus in valid_corpora]
    with counting("Reading", "pairs") as advance:
        read = [_read(corpus, reader, _chunks(corpus, config.stream), len(corpora), advance) for corpus in corpora]
    found, samples = [each for each, _ in read], [sample for _, sample in read]
    valid = _by_name({corpus: pairs for corpus, (_, pairs) in zip(valid_corpora, checked, strict=True)})

    digests = {"data.train": _joined([each.digest for each in found]), "data.valid": "held out"}
    if config.stream:
        sizes = [(each.commit, [path.stat().st_size for path in each.files]) for each in corpora]
        digests["data.train"] = _joined(["stream", digests["data.train"], json.dumps(sizes)])
    if checked:
        digests["data.valid"] = _joined([each.digest for each, _ in checked])
    alignments = [each.alignment for each in (*found, *(each for each, _ in checked))]
    warnings = [
        f"{each.key}: {text}" for each, sides in zip(every, alignments, strict=True) for text in sides.warnings()
    ]
    settled = all(began - path.stat().st_ctime_ns > _SETTLED_NS for each in every for path in each.files)
    return Survey(
        reader=reader,
        corpora=corpora,
        valid_corpora=valid_corpora,
        found=found,
        samples=samples,
        valid=valid,
        valid_labels=_all_labels(each for each, _ in checked),
        digests=digests,
        warnings=warnings,
        stamps=stamps,
        folder=folder if settled else None,
    )


def check_labels(found: Mapping[str, str], known: Sequence[str]) -> None:
    if unseen := found.keys() - set(known):
        label = next(label for label in found if label in unseen)
        more = f", nor were {len(unseen) - 1:,} more" * (len(unseen) > 1)
        raise SeqloomError(f"{found[label]}: the label {label!r} was not seen in training{more}")


def _all_labels(found: Iterable[Surveyed]) -> dict[str, str]:
    return {label: place for each in found for label, place in each.labels.items()}


def _stamps(corpora: list[Corpus]) -> list[object]:
    """Any write moves a file's ctime, and unlike its mtime, no program can set that back."""
    files = ((str(path), path.stat()) for corpus in corpora for path in corpus.files)
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files]


def _load(
    folder: Path, reader: Reader, corpora: list[Corpus], valid_corpora: list[Corpus], stamps: list[object]
) -> Survey:
    kept = read_json(folder / "survey.json")
    found = [Surveyed(**each | {"alignment": Alignment(**each["alignment"])}) for each in kept.pop("found")]
    samples = [feather.read_table(folder / f"sample-{index}.arrow", memory_map=True) for index in range(len(found))]
    valid = {name: [(source, target) for source, target in pairs] for name, pairs in kept.pop("valid").items()}
    return Survey(reader, corpora, valid_corpora, found, samples, valid, **kept, stamps=stamps, folder=folder)


def _chunks(corpus: Corpus, heads_only: bool = False) -> Iterator[tuple[str, Chunk]]:
    shards = corpus.shards[:: -(-len(corpus.shards) // _HEAD_SHARDS)] if heads_only else corpus.shards
    for shard in shards:
        rows = islice(shard.rows(), _HEAD_PAIRS // len(shards) if heads_only else None)
        yield from ((shard.name, chunk) for chunk in in_chunks(rows))


def _read(
    corpus: Corpus, reader: Reader, chunks: Iterable[tuple[str, Chunk]], among: int, advance: Callable[[int], None]
) -> tuple[Surveyed, pa.Table]:
    text, layout, alignment = hashlib.sha256(), hashlib.sha256(), Alignment()
    sample, read, blank = _Sample(_SAMPLE_BYTES // among), 0, 0
    labels: dict[str, str] = {}
    for shard, chunk in chunks:
        sources, targets, hashes = pa.array(chunk.sources), pa.array(chunk.targets), chunk.hashes()
        has_source, has_target = (pc.binary_length(side).to_numpy() > 0 for side in (sources, targets))
        text.update(hashes[has_source | has_target])
        layout.update(np.array([*chunk.lines, -1]).tobytes() + has_source.tobytes() + has_target.tobytes())
        if reader.parallel:
            alignment.add(shard, chunk, sources, targets)
        if reader.labelled:
            _note_labels(labels, reader, shard, chunk)
        read += len(chunk)
        both = pa.table({"hash": hashes[:, 0].astype(np.uint64), "source": sources, "target": targets})
        sample.add(both.filter(has_source & has_target))
        blank += int(np.count_nonzero(has_source != has_target))
        advance(len(chunk))
    table = sample.table()
    if not len(table):
        raise SeqloomError(f"{corpus.key}: {corpus}: no pair has text on both sides")
    ratio = float(np.median(length_ratios(table["source"], table["target"])))
    names = [shard.name for shard in corpus.shards]
    return Surveyed(text.hexdigest(), layout.hexdigest(), read, blank, ratio, names, alignment, labels), table


def _note_labels(labels: dict[str, str], reader: Reader, shard: str, chunk: Chunk) -> None:
    for line, target in zip(chunk.lines, chunk.targets, strict=True):
        for label in reader.labels_in(target):
            if label not in labels:
                labels[label] = f"{shard}, line {line}"
    if len(labels) > _MOST_LABELS:
        raise SeqloomError(f"{shard}: over {_MOST_LABELS:,} different labels; is `target` the right column?")


class _Sample:
    """The pairs with the highest hashes are a fair sample in bounded memory, in no order of the file's."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._floor = most_bytes, pa.scalar(0, pa.uint64())
        self._parts: list[pa.Table] = []

    def add(self, pairs: pa.Table) -> None:
        self._parts.append(pairs.filter(pc.greater_equal(pairs["hash"], self._floor)))
        if sum(part.nbytes for part in self._parts) > 1.5 * self._most_bytes:
            self._parts = [self.table()]

    def table(self) -> pa.Table:
        whole = pa.concat_tables(self._parts)
        order = np.argsort(~whole["hash"].to_numpy(), kind="stable")
        sizes = pc.binary_length(whole["source"]).to_numpy() + pc.binary_length(whole["target"]).to_numpy() + 16
        count = min(_SAMPLE_PAIRS, int(np.searchsorted(np.cumsum(sizes[order]), self._most_bytes)) + 1)
        if count < len(whole):
            self._floor = whole["hash"][order[count - 1]]
        return whole.take(order[:count])


def read_whole(corpus: Corpus, reader: Reader) -> tuple[Surveyed, list[Pair]]:
    """A validation or test set."""
    pairs: list[Pair] = []
    chunks = []
    for shard, chunk in _chunks(corpus):
        chunks.append((shard, chunk))
        for line, source, target in zip(chunk.lines, chunk.sources, chunk.targets, strict=True):
            reader.check_test_example(f"{shard}, line {line}", source, target)
        pairs += filter(any, zip(chunk.sources, chunk.targets, strict=True))
        if len(pairs) > _MOST_VALID_PAIRS:
            raise SeqloomError(f"{corpus.key}: {corpus}: over {_MOST_VALID_PAIRS:,} pairs; a few thousand will do")
    return _read(corpus, reader, chunks, 1, lambda _: None)[0], pairs


def _by_name(sets: Mapping[Corpus, list[Pair]]) -> dict[str, list[Pair]]:
    return {each.name: [(prefixed(each.prefix, a), b) for a, b in pairs] for each, pairs in sets.items()}


def _joined(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()
