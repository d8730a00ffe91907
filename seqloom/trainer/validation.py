"""Validation: the loss and the task's metrics on each set, shared among the ranks. Text is decoded greedily."""

from collections.abc import Callable, Mapping
from statistics import fmean
from time import monotonic
from typing import Any

import numpy as np

from seqloom.config import SearchConfig
from seqloom.data.encode import Encoder
from seqloom.data.pairs import Pairs
from seqloom.data.plan import length_batches
from seqloom.data.prefixes import resolve_prefixes
from seqloom.data.scan import ExampleSet
from seqloom.data.sources import Source
from seqloom.data.vocabulary import Vocabulary
from seqloom.device import backend_of
from seqloom.metrics import Scorer
from seqloom.tasks import Task, TrainedModel
from seqloom.tracking import Sample
from seqloom.trainer.distributed import Ranks
from seqloom.utils.errors import SeqloomError
from seqloom.utils.iteration import chunked

_BATCH_TOKENS = 4096
_LINES_PER_HEARTBEAT = 1024
_SAMPLES = 8
_DECODING_COST = 3  # of greedy search, in forward passes
_SCORING_SECONDS = 0.0005  # of sacreBLEU, for a line


class ValidationSet:
    """One set. The metrics cover every example, and the loss those within the length limit. Both are in fp32."""

    def __init__(self, name: str, examples: ExampleSet, task: Task, vocabulary: Vocabulary, max_length: int) -> None:
        self.name = name
        self.prefix = examples.prefix
        self.sources = [source for source, _ in examples.examples]
        self.scorer = Scorer(task.metrics, [target for _, target in examples.examples])
        self.prefixed_sources = self.sources
        if task.is_parallel:
            try:
                lines = resolve_prefixes(self.sources, vocabulary, self.prefix)
            except SeqloomError as error:
                raise SeqloomError(f"data.valid: set {name}: {error}") from None
            self.prefixed_sources = [line.joined for line in lines]
        self.pairs = Encoder(task, vocabulary, max_length)(self.prefixed_sources, self.scorer.references).pairs
        if not self.pairs:
            raise SeqloomError(f"every validation pair is longer than data.max_length ({max_length} tokens)")

    def run(
        self, trained: TrainedModel[Any], ranks: Ranks, heartbeat: Callable[[], None]
    ) -> tuple[dict[str, float], list[str]]:
        """The scores and the predictions. Ranks talk only at the end, so each decodes for as long as it needs."""
        own_rows = np.arange(ranks.rank, len(self.pairs), ranks.count)
        own_loss = trained.summed_loss(self.pairs, own_rows, _BATCH_TOKENS, heartbeat)
        own_predictions = []
        for sources in chunked(self.sources[ranks.rank :: ranks.count], _LINES_PER_HEARTBEAT):
            own_predictions += _predict(trained, sources, self.prefix)
            heartbeat()

        losses, by_rank = zip(*ranks.gather((own_loss, own_predictions)), strict=True)
        predictions = [by_rank[index % ranks.count][index // ranks.count] for index in range(len(self.sources))]
        nll = sum(losses) / int(self.pairs.lengths[:, 1].sum())
        return {"nll": nll} | trained.task.scores_from_loss(nll) | self.scorer.scores(predictions), predictions

    def samples(self, predictions: list[str], count: int) -> list[Sample]:
        """A few examples, evenly spread."""
        rows = zip(self.prefixed_sources, self.scorer.references, predictions, strict=True)
        samples = [Sample(self.name, *row) for row in rows if row[0]]
        return samples[:: max(1, len(samples) // count)][:count]


class Validation:
    """All of a run's validation sets."""

    def __init__(self, sets: Mapping[str, ExampleSet], task: Task, vocabulary: Vocabulary, max_length: int) -> None:
        self.sets = [ValidationSet(name, examples, task, vocabulary, max_length) for name, examples in sets.items()]

    def run(
        self, trained: TrainedModel[Any], ranks: Ranks, heartbeat: Callable[[], None]
    ) -> tuple[dict[str, float], list[Sample]]:
        """The metrics and a few predictions, of a model in evaluation mode. All ranks call this."""
        by_set: dict[str, float] = {}
        samples = []
        for each in self.sets:
            scores, predictions = each.run(trained, ranks, heartbeat)
            by_set |= {f"valid/{each.name}/{key}": value for key, value in scores.items()}
            if "source" in trained.task.text_sides:
                samples += each.samples(predictions, max(2, _SAMPLES // len(self.sets)))
        is_one_unnamed_set = [each.name for each in self.sets] == ["1"]
        return self.means(by_set) | ({} if is_one_unnamed_set else by_set), samples

    def means(self, by_set: Mapping[str, float]) -> dict[str, float]:
        """`valid/bleu` and its like, from `valid/NAME/bleu`. Each set is weighted by its number of examples."""
        prefix = f"valid/{self.sets[0].name}/"
        keys = [key.removeprefix(prefix) for key in by_set if key.startswith(prefix)]
        # A single set has the weight 1, so that rounding leaves its scores as they are.
        weights = [len(each.sources) for each in self.sets] if len(self.sets) > 1 else [1]
        means = {}
        for key in keys:
            means[f"valid/{key}"] = fmean([by_set[f"valid/{each.name}/{key}"] for each in self.sets], weights)
        return means

    @property
    def signatures(self) -> dict[str, str]:
        return {each.name: each.scorer.signature for each in self.sets if each.scorer.signature}

    @property
    def best_by(self) -> str:
        """The score that suits the references of the largest set."""
        return max(self.sets, key=lambda each: len(each.sources)).scorer.best_by

    def description(self, best_by: str | None) -> str:
        remarks = [remark for each in self.sets for metric in each.scorer.metrics for remark in metric.remarks]
        return "; ".join([f"The best model is chosen by {best_by}", *dict.fromkeys(remarks)])

    def memory_probe(self) -> Callable[[TrainedModel[Any]], None]:
        """A function that validates only the longest examples, which take the most memory."""
        pairs = Pairs.join([each.pairs for each in self.sets])
        longest = pairs.take(np.array(next(length_batches(pairs.lengths.max(1).tolist(), _BATCH_TOKENS))))
        longest_set = max(self.sets, key=lambda each: max(map(len, each.sources)))
        sources = sorted(longest_set.sources, key=len)[-len(longest) :]
        prefix = longest_set.prefix

        def probe(trained: TrainedModel[Any]) -> None:
            trained.summed_loss(longest, np.arange(len(longest)), _BATCH_TOKENS)
            _predict(trained, sources, prefix)

        return probe

    def expected_seconds(self, trained: TrainedModel[Any], ranks: Ranks) -> float:
        """An estimate from the loss of a tenth of the pairs. An untrained model's translations would tell nothing."""
        began = monotonic()
        for each in self.sets:
            trained.summed_loss(each.pairs, np.arange(0, len(each.pairs), 10 * ranks.count), _BATCH_TOKENS)
        loss_seconds = 10 * (monotonic() - began)
        lines = sum(len(each.sources) for each in self.sets)
        return loss_seconds * (1 + _DECODING_COST) + lines * _SCORING_SECONDS


def _predict(trained: TrainedModel[Any], sources: list[Source], prefix: str) -> list[str]:
    if not trained.task.metrics:  # the loss is the whole score
        return [""] * len(sources)
    if backend_of(trained.device).is_accelerator:  # it sizes its batches by its spare memory
        greedy = SearchConfig(beam=1, prefix=prefix)
    else:
        greedy = SearchConfig(beam=1, prefix=prefix, batch_tokens=_BATCH_TOKENS)
    return trained.task.predict(trained, sources, greedy)
