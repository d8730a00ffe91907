"""Validation: the loss and the task's scores on each set, shared among the ranks. Text is written greedily."""

from collections.abc import Callable, Mapping
from statistics import fmean
from time import monotonic
from typing import Any

import numpy as np

from seqloom.config import RunConfig, SearchConfig
from seqloom.data.encode import Encoder
from seqloom.data.pairs import Pairs
from seqloom.data.sources import Pair
from seqloom.data.vocabulary import Vocabulary, prefixed
from seqloom.device import backend_of
from seqloom.errors import SeqloomError
from seqloom.inference.predictor import Predictor, chunked, length_batches
from seqloom.tasks import find_task
from seqloom.tracking.dashboard import Sample
from seqloom.trainer.engine import Ranks

_GREEDY = SearchConfig(beam=1, batch_tokens=4096)
_CHUNK_LINES = 1024
_SAMPLES = 8
_DECODING_PASSES, _SCORING_SECONDS = 3, 0.0005  # greedy search, in passes for the loss; sacreBLEU, for a line


class Validation:
    def __init__(self, sets: dict[str, list[Pair]], vocabulary: Vocabulary, config: RunConfig) -> None:
        self.sets = {name: ValidationSet(pairs, vocabulary, config) for name, pairs in sets.items()}

    @property
    def signatures(self) -> dict[str, str]:
        return {name: each.scorer.signature for name, each in self.sets.items() if each.scorer.signature}

    @property
    def best_by(self) -> str:
        """The score that suits the references of the largest set."""
        return max(self.sets.values(), key=lambda each: len(each.sources)).scorer.best_by

    def description(self, best_by: str | None) -> str:
        scorers = [each.scorer for each in self.sets.values()]
        remarks = dict.fromkeys(remark for scorer in scorers for remark in scorer.remarks)
        return "; ".join([f"The best model is chosen by {best_by}", *remarks])

    def means(self, named: Mapping[str, float]) -> dict[str, float]:
        """`valid/bleu` and its like, from `valid/NAME/bleu`. Each set weighs as much as it has pairs."""
        prefix = f"valid/{next(iter(self.sets))}/"
        keys = [key.removeprefix(prefix) for key in named if key.startswith(prefix)]
        weights = [len(each.sources) for each in self.sets.values()]
        if len(weights) == 1:
            weights = [1]  # so that rounding leaves its scores as they are
        return {f"valid/{key}": fmean([named[f"valid/{name}/{key}"] for name in self.sets], weights) for key in keys}

    def __call__(
        self, predictor: Predictor[Any], ranks: Ranks, beat: Callable[[], None]
    ) -> tuple[dict[str, float], list[Sample]]:
        """The metrics, and a few answers."""
        predictor.model.eval()
        found, samples = {}, []
        for name, each in self.sets.items():
            found[name], answers = each.scores(predictor, ranks, beat)
            rows = zip(each.sources, each.scorer.references, answers, strict=True)
            shown = [row for row in rows if row[0] and "source" in predictor.reader.text_sides]
            count = max(2, _SAMPLES // len(self.sets))
            samples += [(name, *sample) for sample in shown[:: max(1, len(shown) // count)][:count]]
        predictor.model.train()
        named = {f"valid/{name}/{key}": value for name, scores in found.items() for key, value in scores.items()}
        return self.means(named) | (named if list(found) != ["1"] else {}), samples

    def memory_probe(self) -> Callable[[Predictor[Any]], object]:
        """A function that validates the longest examples alone, which take the most memory."""
        pairs = Pairs.join([each.encoded for each in self.sets.values()])
        lengths = pairs.lengths.max(1).tolist()
        longest = pairs.take(np.array(next(length_batches(lengths, _GREEDY.batch_tokens))))
        sources = sorted((source for each in self.sets.values() for source in each.sources), key=len)[-len(longest) :]

        def probe(predictor: Predictor[Any]) -> None:
            predictor.summed_loss(longest, np.arange(len(longest)), _GREEDY.batch_tokens)
            predictor.guesses(sources, _greedy_for(predictor))

        return probe

    def expected_seconds(self, predictor: Predictor[Any], ranks: Ranks) -> float:
        """From the loss of a tenth of the pairs. An untrained model's translations would tell nothing."""
        began = monotonic()
        for each in self.sets.values():
            predictor.summed_loss(each.encoded, np.arange(0, len(each.encoded), 10 * ranks.count), _GREEDY.batch_tokens)
        lines = sum(len(each.sources) for each in self.sets.values())
        return 10 * (monotonic() - began) * (1 + _DECODING_PASSES) + lines * _SCORING_SECONDS


class ValidationSet:
    """The scores cover every pair; the loss, those within the length limit. Both are computed in fp32."""

    def __init__(self, pairs: list[Pair], vocabulary: Vocabulary, config: RunConfig) -> None:
        task, max_length = find_task(config.task), config.data.max_length
        self.sources = [prefixed(*vocabulary.split_prefix(source)) for source, _ in pairs]
        references = [target for _, target in pairs]
        self.scorer = task.scorer(references)
        self.encoded = Encoder(vocabulary, max_length, reader=task.reader(config.model))(self.sources, references).pairs
        if not self.encoded:
            raise SeqloomError(f"every validation pair is longer than data.max_length ({max_length} tokens)")

    def scores(
        self, predictor: Predictor[Any], ranks: Ranks, beat: Callable[[], None]
    ) -> tuple[dict[str, float], list[str]]:
        """Ranks talk only at the end, so each decodes for as long as it needs. `beat` shows them alive."""
        rows, texts = np.arange(ranks.rank, len(self.encoded), ranks.count), []
        loss = predictor.summed_loss(self.encoded, rows, _GREEDY.batch_tokens, beat)
        for sources in chunked(self.sources[ranks.rank :: ranks.count], _CHUNK_LINES):
            texts += predictor.guesses(sources, _greedy_for(predictor))
            beat()

        losses, shares = zip(*ranks.gather((loss, texts)), strict=True)
        texts = [shares[index % ranks.count][index // ranks.count] for index in range(len(self.sources))]
        nll = sum(losses) / int(self.encoded.lengths[:, 1].sum())
        return {"nll": nll} | self.scorer.of_loss(nll) | self.scorer.of_answers(texts), texts


def _greedy_for(predictor: Predictor[Any]) -> SearchConfig:
    """A GPU sizes its batches by its spare memory."""
    return SearchConfig(beam=1) if backend_of(predictor.device).is_accelerator else _GREEDY
