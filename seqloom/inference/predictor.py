"""A trained model of any task, with what it needs to answer. A subclass is a task: see docs/library.md."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import isnan
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch

from seqloom.batch import Ints
from seqloom.config import DataConfig, ModelConfig, RunConfig, SearchConfig, check
from seqloom.config.data import listed
from seqloom.data.pairs import Lengths, Pairs
from seqloom.data.reader import Reader
from seqloom.data.sources import Corpus, Pair
from seqloom.data.survey import check_labels, read_whole
from seqloom.data.text import read_lines, read_parallel
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError
from seqloom.inference.metrics import Scorer
from seqloom.model.network import Network

Examples = str | Path | Mapping[str, Any] | Iterable[Any]

CHUNK_LINES = 5000  # sorted by length together
TASKS: dict[str, type["Predictor[Any]"]] = {}


@dataclass
class Predictor[N: Network]:
    model: N
    vocabulary: Vocabulary
    seen: Lengths
    columns: dict[str, Any] = field(default_factory=dict)  # how the training table was read

    task: ClassVar[str]
    reader: ClassVar[type[Reader]]
    scorer: ClassVar[type[Scorer]]
    stacks: ClassVar[tuple[str, ...]]  # `encoder`, `decoder` or both

    def __init_subclass__(cls) -> None:
        if "task" in vars(cls):
            TASKS[cls.task] = cls

    @classmethod
    def build(cls, config: ModelConfig, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> N:
        raise NotImplementedError

    def answers(self, sources: Sequence[str], options: SearchConfig) -> list[str]:
        """For sources as the reader gives them, in the form of its targets."""
        raise NotImplementedError

    @classmethod
    def settle(cls, config: RunConfig) -> RunConfig:
        """`config` as this task takes it. What it cannot do is refused."""
        choices = [*cls.scorer.names, "loss"]
        if (best_by := config.train.best_by) and best_by not in choices:
            raise SeqloomError(f"train.best_by: {cls.task} has {', '.join(choices)}, not {best_by}")
        for stack in ("encoder", "decoder"):
            layers = getattr(config.model, key := f"{stack}_layers")
            if stack in cls.stacks and not layers:
                raise SeqloomError(f"model.{key}: {cls.task} needs at least 1")
            if stack not in cls.stacks:
                if layers and key in config.model.model_fields_set:
                    raise SeqloomError(f"model.{key}: {cls.task} has no {stack}; set it to 0, or use the task's preset")
                config = config.with_settings("model", **{key: 0})
        data, reader = config.data, cls.reader(config.model)
        refusals = {
            "data.stream: the labels must be known beforehand": data.stream and reader.labelled,
            "data.train: the synthetic corpus is for translation": data.train == "synthetic" and not reader.parallel,
            "a prefix is for translation": not reader.parallel
            and any(corpus.prefix for corpus in (*listed(data.train), *listed(data.valid))),
            "data.tokenizer: it reads no text": not reader.text_sides and data.tokenizer,
            "data.symbols: it reads no text": not reader.text_sides and data.symbols,
            "data.subword_sampling: it reads no text": not reader.text_sides and data.subword_sampling,
            "data.tokenizer: it has one text, and needs one file": not reader.parallel and data.tokenizer_files[1:],
        }
        for reason, applies in refusals.items():
            if applies:
                raise SeqloomError(f"task {cls.task}: {reason}")
        return config

    def predict(self, inputs: Iterable[Any], **options: float | str) -> list[Any]:
        """An answer for each input, in order. `options` are those of `SearchConfig`."""
        chunks = self.stream_answers(chunked(each_of(inputs)), check(SearchConfig, options))
        return [each for chunk in chunks for each in chunk]

    def stream_answers(self, chunks: Iterable[Sequence[Any]], options: SearchConfig) -> Iterator[list[str]]:
        return self.stream_sources((list(map(self.as_source, chunk)) for chunk in chunks), options)

    def stream_sources(self, chunks: Iterable[Sequence[str]], options: SearchConfig) -> Iterator[list[str]]:
        if unused := sorted(options.model_fields_set - {"batch_tokens"}):
            raise SeqloomError(f"{unused[0]} is for models that write text, and this one's task is {self.task}")
        return (self.answers(chunk, options) for chunk in chunks)

    def guesses(self, sources: Sequence[str], options: SearchConfig) -> list[str]:
        """The answers that are scored, without remarks on standard error."""
        return self.answers(sources, options)

    def as_source(self, given: Any) -> str:
        """One of `predict`'s inputs, as the reader would give it."""
        if not isinstance(given, str):
            raise SeqloomError(f"an input must be text, not {given!r:.60}")
        return given.strip()

    def inputs_in(self, path: Path) -> Iterable[Any]:
        """What `seqloom predict` answers for a file: its lines, or the source column of a table."""
        corpus = self._corpus(path) if Corpus.is_table(path) else None
        return corpus.sources() if corpus else read_lines(path)

    def evaluate(self, source: Examples, reference: Examples | None = None, **options: float | str) -> dict[str, Any]:
        """The task's scores, on a corpus as `data.valid` names one, on two files of lines, or on two lists."""
        search, reader = check(SearchConfig, options), self.reader(self.model.config)
        if reference is None and isinstance(source, str | Path | Mapping):
            found, pairs = read_whole(self._corpus(source), reader)
            check_labels(found.labels, self.vocabulary.labels)
            return self.measure(pairs, search)
        if isinstance(source, str | Path) and isinstance(reference, str | Path):
            rows = {f"{reference}, line {line}": pair for line, *pair in read_parallel(Path(source), Path(reference))}
        else:
            sides = [list(each_of(side)) for side in (source, source if reference is None else reference)]
            if len(sides[0]) != len(sides[1]) or not sides[0] or (reference is None and "source" in reader.text_sides):
                raise SeqloomError("give a corpus, two files, or two lists of the same length")
            rows = {f"reference {number}": list(pair) for number, pair in enumerate(zip(*sides, strict=True), 1)}
        for place, (_, wanted) in rows.items():
            is_missing = wanted is None or (isinstance(wanted, float) and isnan(wanted))
            if is_missing or not (reader.labelled or isinstance(wanted, str)):
                raise SeqloomError(f"{place} must be one text, not {wanted!r:.60}")
        pairs = [(self.as_source(given), as_text(wanted).strip()) for given, wanted in rows.values()]
        labels: dict[str, str] = {}
        for place, pair in zip(rows, pairs, strict=True):
            reader.check_test_example(place, *pair)
            for label in reader.labels_in(pair[1]):
                labels.setdefault(label, place)
        check_labels(labels, self.vocabulary.labels)
        return self.measure(pairs, search)

    def measure(self, pairs: Sequence[Pair], options: SearchConfig) -> dict[str, Any]:
        scorer = self.scorer([target for _, target in pairs])
        chunks = self.stream_sources(chunked(source for source, _ in pairs), options)
        return scorer.report([each for chunk in chunks for each in chunk])

    @property
    def device(self) -> torch.device:
        return self.model.output_weight.device

    @torch.inference_mode()
    def summed_loss(
        self, pairs: Pairs, rows: Ints, batch_tokens: int, beat: Callable[[], None] = lambda: None
    ) -> float:
        total = 0.0
        for some in length_batches(pairs.lengths[rows].max(1).tolist(), batch_tokens):
            total += float(self.model(pairs.batch(rows[some]).to(self.device)).total)
            beat()
        return total

    @torch.inference_mode()
    def label_log_probs(self, pairs: Pairs, batch_tokens: int) -> list[torch.Tensor]:
        """For each pair, [its target's length, labels]. What the target holds does not matter."""
        found: dict[int, torch.Tensor] = {}
        for rows in length_batches(pairs.lengths[:, 0].tolist(), batch_tokens):
            logits = self.model.logits(self.model.states(pairs.batch(np.array(rows)).to(self.device)))
            found |= zip(rows, logits[:, 1:].log_softmax(-1).cpu().split(pairs.lengths[rows, 1].tolist()), strict=True)
        return [found[row] for row in range(len(pairs))]

    def usual_columns(self, path: Path | None) -> dict[str, Any]:
        """For that file, or for a data set."""
        return {key: value for key, value in self.columns.items() if path or key != "header"}

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("translate", "n_best", "score", "attention"):
            raise wrong_task("this model", self.task, "translate")
        raise AttributeError(f"{type(self).__name__} has no {name}")

    def _corpus(self, name: str | Path | Mapping[str, Any]) -> Corpus:
        """Unless it names its columns, they are those of training."""
        keys = dict(name) if isinstance(name, Mapping) else {"path": name}
        if not keys.keys() & {"source", "target"}:
            keys = self.usual_columns(Path(keys["path"]) if "path" in keys else None) | keys
        [spec] = listed(check(DataConfig, {"valid": keys}).valid)
        return self.reader(self.model.config).open("input", "1", spec)


def wrong_task(what: str, found: str, wanted: str) -> SeqloomError:
    return SeqloomError(f"{what} was trained for the task {found}, not {wanted}: use predict or evaluate")


def as_text(answer: object) -> str:
    return " ".join(map(str, answer)) if isinstance(answer, list | tuple) else str(answer)


def each_of(inputs: Iterable[Any] | Path) -> Iterable[Any]:
    if isinstance(inputs, str | Path):
        raise SeqloomError("give a list of lines, not one string")
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):  # iterating would give the columns' names
        raise SeqloomError(f"give a list of lines, such as one column, not a whole {type(inputs).__name__}")
    return inputs


def chunked[T](items: Iterable[T], size: int = 0) -> Iterator[list[T]]:
    items = iter(items)
    return iter(lambda: list(islice(items, size or CHUNK_LINES)), [])


def length_batches(
    lengths: Sequence[int], tokens: int, least_size: Callable[[int], int] = lambda _: 1
) -> Iterator[list[int]]:
    """Indices grouped by length, so that a group's size times its longest is at most `tokens`.

    `least_size` may ask for more, given the length of a group's longest.
    """
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        longest = lengths[order[start]]
        size = max(1, tokens // longest, least_size(longest))
        yield order[start : start + size]
        start += size
