"""The object that `seqloom.load` returns for a model of any task."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from seqloom.config import SearchConfig, check
from seqloom.data.encode import Encoder
from seqloom.data.sources import Example, Source
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.test_sets import Examples, check_is_list, open_like_training, read_test_set
from seqloom.metrics import Scorer
from seqloom.model.network import Network
from seqloom.tasks import Task, TrainedModel
from seqloom.utils.errors import SeqloomError
from seqloom.utils.iteration import chunked

CHUNK_LINES = 5000  # are sorted by length together


class Predictor[N: Network]:
    """Predicts and evaluates with a trained model. Its task decides what a prediction is."""

    def __init__(self, trained: TrainedModel[N]) -> None:
        self.trained = trained

    @property
    def task(self) -> Task:
        return self.trained.task

    @property
    def model(self) -> N:
        return self.trained.model

    @property
    def vocabulary(self) -> Vocabulary:
        return self.trained.vocabulary

    def predict(self, inputs: Iterable[Any], **options: float | str) -> list[Any]:
        """A prediction for each input, in order. `options` are those of `SearchConfig`."""
        chunks = self.stream(in_chunks(check_is_list(inputs)), check(SearchConfig, options))
        return [self.task.to_output(prediction) for chunk in chunks for prediction in chunk]

    def evaluate(self, source: Examples, reference: Examples | None = None, **options: float | str) -> dict[str, Any]:
        """The task's scores on a corpus as `data.valid` names one, on two files of lines, or on two lists."""
        search = check(SearchConfig, options)
        test_set = read_test_set(self.trained, source, reference)
        if test_set.prefix:
            if search.prefix not in ("", test_set.prefix):
                raise SeqloomError(f"prefix: {search.prefix} is asked for, but the corpus has {test_set.prefix}")
            search = search.model_copy(update={"prefix": test_set.prefix})
        if not self.task.metrics:
            return self._loss_scores(test_set.examples, search.batch_tokens)

        scorer = Scorer(self.task.metrics, [target for _, target in test_set.examples])
        chunks = self._stream_sources(in_chunks(source for source, _ in test_set.examples), search)
        scores: dict[str, Any] = scorer.scores([prediction for chunk in chunks for prediction in chunk])
        if scorer.signature:
            scores["signature"] = scorer.signature
        return scores

    def stream(self, chunks: Iterable[Sequence[Any]], options: SearchConfig) -> Iterator[list[str]]:
        """Predictions as text, a chunk of inputs at a time."""
        return self._stream_sources((map(self.task.to_source, chunk) for chunk in chunks), options)

    def read_inputs(self, path: Path) -> Iterable[Any]:
        """The inputs in a file or folder, as `seqloom predict` reads them."""
        return self.task.read_inputs(path, partial(open_like_training, self.trained))

    def __getattr__(self, name: str) -> NoReturn:
        if name in ("translate", "n_best", "score", "attention"):
            raise wrong_task("this model", self.task.name, "translate")
        raise AttributeError(f"{type(self).__name__} has no {name}")

    def _stream_sources(self, chunks: Iterable[Iterable[Source]], options: SearchConfig) -> Iterator[list[str]]:
        options = self.task.resolve_options(options)
        done = 0
        for chunk in chunks:
            predictions = []
            for sources in chunked(chunk, self.task.inputs_at_once or CHUNK_LINES):
                predictions += self.task.predict(self.trained, sources, options, done)
                done += len(sources)
            yield predictions

    def _loss_scores(self, examples: Sequence[Example], batch_tokens: int) -> dict[str, Any]:
        encoder = Encoder(self.task, self.vocabulary, self.model.max_length)
        total = 0.0
        tokens = 0
        for chunk in in_chunks(examples):
            # The loss reads only the targets of a task that has no source text.
            targets = [target for _, target in chunk]
            sources = [source for source, _ in chunk] if "source" in self.task.text_sides else targets
            pairs = encoder(sources, targets).pairs
            total += self.trained.summed_loss(pairs, np.arange(len(pairs)), batch_tokens)
            tokens += int(pairs.lengths[:, 1].sum())
        if not tokens:
            raise SeqloomError("there is no text to score")
        nll = total / tokens
        return self.task.scores_from_loss(nll) | {"nll": nll, "tokens": tokens}


def in_chunks[T](items: Iterable[T]) -> Iterator[list[T]]:
    return chunked(items, CHUNK_LINES)


def wrong_task(what: str, found: str, wanted: str) -> SeqloomError:
    return SeqloomError(f"{what} was trained for the task {found}, not {wanted}: use predict or evaluate")
