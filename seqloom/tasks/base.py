"""What a task is: how examples are read and encoded, which model learns them, and how it predicts and is scored."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

import pyarrow as pa
import torch

from seqloom.batch import Ints
from seqloom.config import ModelConfig, RunConfig, SearchConfig
from seqloom.config.data import AnyCorpus, listed
from seqloom.data.pairs import LengthStats, Pairs
from seqloom.data.plan import length_batches
from seqloom.data.sources import Corpus, Source
from seqloom.data.task import SIDES
from seqloom.data.text import read_lines
from seqloom.data.vocabulary import Vocabulary
from seqloom.metrics import Metric
from seqloom.model.network import Network
from seqloom.utils.errors import SeqloomError

TASKS: dict[str, type["Task"]] = {}


@dataclass(frozen=True)
class Task:
    """A task's definition. It holds the model's settings and nothing else: no weights, vocabulary or data.

    A subclass that sets `name` is registered under it. It must define `encode`, `build_model` and `predict`.
    """

    config: ModelConfig

    name: ClassVar[str]
    stacks: ClassVar[tuple[str, ...]]  # `encoder`, `decoder` or both
    metrics: ClassVar[tuple[type[Metric], ...]] = ()  # the first picks the best model. Without any, the loss does
    text_sides: ClassVar[tuple[str, ...]] = SIDES  # those that need a tokenizer
    source_type: ClassVar[pa.DataType] = pa.string()  # or `pa.binary()`, for sources that are bytes
    has_labels: ClassVar[bool] = False
    drops_long_examples: ClassVar[bool] = True  # or else `split_long` deals with them
    inputs_at_once: ClassVar[int | None] = None  # the most that `predict` is given, if inputs are large

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            TASKS[cls.name] = cls

    # Settings

    @classmethod
    def resolve_config(cls, config: RunConfig) -> RunConfig:
        """Fills in the settings that the task decides, and refuses those that it cannot follow."""
        choices = [*(metric.name for metric in cls.metrics), "loss"]
        if config.train.best_by and config.train.best_by not in choices:
            raise SeqloomError(f"train.best_by: {cls.name} has {', '.join(choices)}, not {config.train.best_by}")
        for stack in ("encoder", "decoder"):
            key = f"{stack}_layers"
            layers = getattr(config.model, key)
            if stack in cls.stacks and not layers:
                raise SeqloomError(f"model.{key}: {cls.name} needs at least 1")
            if stack not in cls.stacks:
                if layers and key in config.model.model_fields_set:
                    raise SeqloomError(f"model.{key}: {cls.name} has no {stack}; set it to 0, or use the task's preset")
                config = config.with_settings("model", **{key: 0})

        data = config.data
        is_parallel = cls(config.model).is_parallel
        has_prefix = any(corpus.prefix for corpus in (*listed(data.train), *listed(data.valid)))
        refusals = {
            "data.stream: the labels must be known beforehand": data.stream and cls.has_labels,
            "data.train: the synthetic corpus is for translation": data.train == "synthetic" and not is_parallel,
            "a prefix is for translation": has_prefix and not is_parallel,
            "data.tokenizer: it reads no text": data.tokenizer and not cls.text_sides,
            "data.symbols: it reads no text": data.symbols and not cls.text_sides,
            "data.subword_sampling: it reads no text": data.subword_sampling and not cls.text_sides,
            "data.tokenizer: it has one text, and needs one file": len(data.tokenizer_files) > 1 and not is_parallel,
        }
        for reason, applies in refusals.items():
            if applies:
                raise SeqloomError(f"task {cls.name}: {reason}")
        return config

    # From files to ids

    @property
    def is_parallel(self) -> bool:
        """Whether both sides are text, and so should be alike in length, line for line."""
        return self.text_sides == SIDES

    @property
    def cache_key(self) -> object:
        """Everything about the task that changes how examples are read or encoded."""
        return type(self).__qualname__

    def open_corpus(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return Corpus(key, name, spec, numeric_targets=self.has_labels)

    def labels_in(self, target: str) -> Sequence[str]:
        """The labels that a target stands for."""
        return ()

    def check_test_example(self, place: str, source: Source, target: str) -> None:
        """Refuses a faulty example. Training drops and counts such ones, but a score must cover them all."""
        if self.has_labels and source and not target:
            raise SeqloomError(f"{place}: has no label")

    def token_dtype(self, vocabulary: Vocabulary) -> str:
        """The NumPy type in which tokens are stored."""
        ids = max([len(vocabulary.labels) + 1, *map(len, vocabulary.tokenizers)])
        return "uint16" if ids <= 2**16 else "int32"

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        """Turns each example into a pair of token sequences."""
        raise NotImplementedError

    def split_long(self, vocabulary: Vocabulary, pairs: Pairs, max_length: int) -> Pairs:
        """Splits the pairs that are over `max_length`, for a task that does not drop them."""
        return pairs

    # The model

    def build_model(self, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> Network:
        raise NotImplementedError

    def scores_from_loss(self, nll: float) -> dict[str, float]:
        """Scores that follow from the mean negative log-likelihood."""
        return {}

    # Predicting

    def predict(
        self, trained: "TrainedModel[Any]", sources: Sequence[Source], options: SearchConfig, first_index: int = 0
    ) -> list[str]:
        """A prediction for each source, in the form of a target. `first_index` is their place in the whole input."""
        raise NotImplementedError

    def resolve_options(self, options: SearchConfig) -> SearchConfig:
        """Fills in the task's own defaults, and refuses the search options that it has no use for."""
        unused = sorted(options.model_fields_set - {"batch_tokens"})
        if unused:
            raise SeqloomError(f"{unused[0]} is for models that write text, and this one's task is {self.name}")
        return options

    def to_source(self, given: Any) -> Source:
        """Turns one of a user's inputs into a source, as a corpus would give it."""
        if not isinstance(given, str):
            raise SeqloomError(f"an input must be text, not {given!r:.60}")
        return given.strip()

    def to_output(self, prediction: str) -> Any:
        """Turns a prediction into what Python's `predict` returns."""
        return prediction

    def read_inputs(self, path: Path, open_table: Callable[[Path], Corpus]) -> Iterable[Any]:
        """The inputs in a file: its lines, or the source column of a table."""
        return open_table(path).sources() if Corpus.is_table(path) else read_lines(path)

    def has_columns(self, path: Path) -> bool:
        """Whether a test file is read by the columns that the training corpus had."""
        return True


@dataclass(frozen=True)
class TrainedModel[N: Network]:
    """A model with everything else that it needs to predict."""

    task: Task
    model: N
    vocabulary: Vocabulary
    length_stats: LengthStats
    columns: dict[str, Any] = field(default_factory=dict)  # how the training table was read
    ensemble: Sequence[N] = ()  # further models, whose probabilities are averaged with this one's

    @property
    def models(self) -> list[N]:
        return [self.model, *self.ensemble]

    @property
    def device(self) -> torch.device:
        return self.model.output_weight.device

    @torch.inference_mode()
    def summed_loss(
        self, pairs: Pairs, rows: Ints, batch_tokens: int, heartbeat: Callable[[], None] = lambda: None
    ) -> float:
        """The negative log-likelihood of these rows' targets."""
        total = 0.0
        for some in length_batches(pairs.lengths[rows].max(1).tolist(), batch_tokens):
            batch = pairs.batch(rows[some], self.vocabulary.start_id)
            total += float(self.model(batch.to(self.device)).total)
            heartbeat()
        return total


def find_task(name: str) -> type[Task]:
    """The task of that name. It never imports anything: a user's task is known once its class has been defined."""
    if name not in TASKS:
        raise SeqloomError(f"task: {name} is none of {', '.join(sorted(TASKS))}; if it is your own, import its class")
    return TASKS[name]


def task_of(config: RunConfig) -> Task:
    return find_task(config.task)(config.model)
