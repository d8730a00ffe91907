"""The first reading of a run's corpora, which writes nothing until it is told to cache its results."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from time import time_ns

import pyarrow as pa
from pyarrow import feather

from seqloom.config import DataConfig
from seqloom.data import holdout
from seqloom.data.alignment import Alignment
from seqloom.data.cache import cache_entry, making
from seqloom.data.scan import CorpusStats, ExampleSet, read_test_corpus, scan_training_corpus
from seqloom.data.sources import Corpus, open_corpora
from seqloom.data.task import DataTask
from seqloom.utils.console import counting
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import atomically, read_json, write_json

_SUMMARY = "survey.json"
_SETTLED_NS = 2 * 10**9  # a file this fresh could change again within its time stamp's tick


@dataclass(frozen=True)
class Survey:
    """What a run's corpora hold."""

    task: DataTask
    corpora: list[Corpus]
    stats: list[CorpusStats]
    samples: list[pa.Table]  # of each training corpus, fair and in random order
    valid_corpora: list[Corpus]
    valid: dict[str, ExampleSet]  # by name
    valid_labels: dict[str, str]
    digests: dict[str, str]  # by config key
    warnings: list[str]
    stamps: list[object]  # of the training files, when they were read
    cache_folder: Path | None  # None if a file is too fresh for its stamp to be trusted
    held_out: holdout.HeldOut = field(default_factory=holdout.HeldOut)

    @property
    def labels(self) -> dict[str, str]:
        return _all_labels(self.stats)

    @property
    def commits(self) -> dict[str, str]:
        """The commit of each data set on the hub, by its name and revision."""
        return {each.hub_name: each.commit for each in (*self.corpora, *self.valid_corpora) if each.commit}

    def holding_out(self, choose: holdout.HoldOut = holdout.choose) -> "Survey":
        """A copy with validation pairs from the training corpora, unless `data.valid` has some."""
        if self.valid_corpora:
            return self
        held_out = choose(self.samples, self.task.is_parallel)
        sets = zip(self.corpora, held_out.sets, strict=True)
        valid = {corpus.name: ExampleSet(examples, corpus.prefix) for corpus, examples in sets if examples}
        return replace(self, valid=valid, held_out=held_out)

    def save(self) -> None:
        """Caches the survey, so that later starts need not read the corpora while no file changes."""
        folder = self.cache_folder
        if folder is None:
            return
        with making(folder / _SUMMARY) as is_needed:
            if not is_needed:
                return
            for index, sample in enumerate(self.samples):
                _write_table(sample, folder / f"sample-{index}.arrow")
            for index, corpus in enumerate(self.valid_corpora):
                sources, targets = zip(*self.valid[corpus.name].examples, strict=True)
                _write_table(pa.table({"source": sources, "target": targets}), folder / f"valid-{index}.arrow")
            summary = {
                "stats": [asdict(each) for each in self.stats],
                "valid_labels": self.valid_labels,
                "digests": self.digests,
                "warnings": self.warnings,
            }
            write_json(folder / _SUMMARY, summary)

    def check_alignment(self) -> None:
        for corpus, stats in zip(self.corpora, self.stats, strict=True):
            if warning := stats.alignment.badly_shifted:
                raise SeqloomError(f"{corpus.key}: {warning}. Mend the files, or set data.allow_shifted=true")

    def check_overlap(self) -> None:
        """Refuses a pattern, such as `*.en`, that takes in the validation files."""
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


def survey(config: DataConfig, cache: Path, task: DataTask, commits: Mapping[str, str] | None = None) -> Survey:
    """Reads the corpora, or a cached survey of them. `commits` pin data sets on the hub, as an earlier survey found."""
    corpora, valid_corpora = open_corpora(config, task.open_corpus)
    all_corpora = [*corpora, *valid_corpora]
    began = time_ns()
    for corpus in all_corpora:
        if commits and corpus.hub_name in commits:
            corpus.commit = commits[corpus.hub_name]
    stamps = _stamps(corpora)
    specs = [(each.key, each.spec and each.spec.model_dump(exclude={"weight"}), each.commit) for each in all_corpora]
    folder = cache_entry(cache, "survey", specs, _stamps(all_corpora), config.stream, task.cache_key)
    if (folder / _SUMMARY).exists():
        return _load(folder, task, corpora, valid_corpora, stamps)

    valid = {}
    valid_stats = []
    for corpus in valid_corpora:
        corpus_stats, valid[corpus.name] = read_test_corpus(corpus, task)
        valid_stats.append(corpus_stats)
    with counting("Reading", "pairs") as advance:
        scans = [scan_training_corpus(corpus, task, len(corpora), config.stream, advance) for corpus in corpora]
    stats = [corpus_stats for corpus_stats, _ in scans]

    train_digest = _joined([each.digest for each in stats])
    if config.stream:  # only its beginning has been read
        sizes = [(each.commit, [path.stat().st_size for path in each.files]) for each in corpora]
        train_digest = _joined(["stream", train_digest, json.dumps(sizes)])
    valid_digest = _joined([each.digest for each in valid_stats]) if valid_stats else "held out"

    warnings = []
    for corpus, corpus_stats in zip(all_corpora, [*stats, *valid_stats], strict=True):
        warnings += [f"{corpus.key}: {text}" for text in corpus_stats.alignment.warnings()]
    is_settled = all(began - path.stat().st_ctime_ns > _SETTLED_NS for each in all_corpora for path in each.files)
    return Survey(
        task=task,
        corpora=corpora,
        stats=stats,
        samples=[sample for _, sample in scans],
        valid_corpora=valid_corpora,
        valid=valid,
        valid_labels=_all_labels(valid_stats),
        digests={"data.train": train_digest, "data.valid": valid_digest},
        warnings=warnings,
        stamps=stamps,
        cache_folder=folder if is_settled else None,
    )


def _load(
    folder: Path, task: DataTask, corpora: list[Corpus], valid_corpora: list[Corpus], stamps: list[object]
) -> Survey:
    summary = read_json(folder / _SUMMARY)
    valid = {}
    for index, corpus in enumerate(valid_corpora):
        columns = feather.read_table(folder / f"valid-{index}.arrow").to_pydict()
        valid[corpus.name] = ExampleSet(list(zip(columns["source"], columns["target"], strict=True)), corpus.prefix)
    return Survey(
        task=task,
        corpora=corpora,
        stats=[CorpusStats(**each | {"alignment": Alignment(**each["alignment"])}) for each in summary["stats"]],
        samples=[
            feather.read_table(folder / f"sample-{index}.arrow", memory_map=True) for index in range(len(corpora))
        ],
        valid_corpora=valid_corpora,
        valid=valid,
        valid_labels=summary["valid_labels"],
        digests=summary["digests"],
        warnings=summary["warnings"],
        stamps=stamps,
        cache_folder=folder,
    )


def _write_table(table: pa.Table, path: Path) -> None:
    with atomically(path) as scratch:
        feather.write_feather(table, scratch, compression="uncompressed")


def _all_labels(stats: Iterable[CorpusStats]) -> dict[str, str]:
    return {label: place for each in stats for label, place in each.labels.items()}


def _stamps(corpora: list[Corpus]) -> list[object]:
    """What changes when a file does. Any write moves its ctime, and unlike its mtime, no program can set that back."""
    files = ((str(path), path.stat()) for corpus in corpora for path in corpus.files)
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files]


def _joined(digests: list[str]) -> str:
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()
