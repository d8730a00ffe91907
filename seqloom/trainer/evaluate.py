"""Validation loss, and the BLEU and chrF of greedy translations, on each set, shared among the ranks."""

from collections.abc import Callable
from statistics import fmean
from time import monotonic

import numpy as np
import torch

from seqloom.batch import Ints
from seqloom.config import SearchConfig
from seqloom.data.encode import Encoder
from seqloom.data.sources import Pair
from seqloom.data.tokenizer import Vocabulary, prefixed
from seqloom.errors import SeqloomError
from seqloom.inference.metrics import Scorer
from seqloom.inference.translator import Translator, length_batches
from seqloom.model.transformer import Transformer
from seqloom.tracking.dashboard import Sample
from seqloom.trainer.engine import Ranks

_GREEDY = SearchConfig(beam=1, batch_tokens=4096)
_CHUNK_LINES = 1024
_SAMPLES = 8
_DECODING_PASSES, _SCORING_SECONDS = 3, 0.0005  # greedy search, in passes for the loss; sacreBLEU, for a line


class Validation:
    def __init__(self, sets: dict[str, list[Pair]], vocabulary: Vocabulary, max_length: int) -> None:
        self.sets = {name: ValidationSet(pairs, vocabulary, max_length) for name, pairs in sets.items()}

    @property
    def signatures(self) -> dict[str, str]:
        return {name: each.scorer.signature for name, each in self.sets.items()}

    def __call__(
        self, translator: Translator, ranks: Ranks, beat: Callable[[], None]
    ) -> tuple[dict[str, float], list[Sample]]:
        """The metrics, and a few translations. `valid/bleu` and its like are means over the sets."""
        translator.model.eval()
        found, samples = {}, []
        for name, each in self.sets.items():
            found[name], translations = each.scores(translator, ranks, beat)
            shown = [row for row in zip(each.sources, each.scorer.references[0], translations, strict=True) if row[0]]
            count = max(2, _SAMPLES // len(self.sets))
            samples += [(name, *sample) for sample in shown[:: max(1, len(shown) // count)][:count]]
        translator.model.train()
        row = {f"valid/{key}": fmean(scores[key] for scores in found.values()) for key in next(iter(found.values()))}
        named = {f"valid/{name}/{key}": value for name, scores in found.items() for key, value in scores.items()}
        return row | (named if list(found) != ["1"] else {}), samples

    def expected_seconds(self, model: Transformer, ranks: Ranks) -> float:
        """From the loss of a tenth of the pairs. An untrained model's translations would tell nothing."""
        began = monotonic()
        for each in self.sets.values():
            each.loss(model, np.arange(0, len(each.encoded), 10 * ranks.count), ranks, lambda: None)
        lines = sum(len(each.sources) for each in self.sets.values())
        return 10 * (monotonic() - began) * (1 + _DECODING_PASSES) + lines * _SCORING_SECONDS


class ValidationSet:
    """BLEU covers every pair; the loss, those within the length limit. Both are computed in fp32."""

    def __init__(self, pairs: list[Pair], vocabulary: Vocabulary, max_length: int) -> None:
        self.sources = [prefixed(*vocabulary.split_prefix(source)) for source, _ in pairs]
        references = [target for _, target in pairs]
        self.scorer = Scorer(references)
        self.encoded = Encoder(vocabulary, max_length)(self.sources, references).pairs
        if not self.encoded:
            raise SeqloomError(f"every validation pair is longer than data.max_length ({max_length} tokens)")

    def scores(
        self, translator: Translator, ranks: Ranks, beat: Callable[[], None]
    ) -> tuple[dict[str, float], list[str]]:
        """Ranks talk only at the end, so each decodes for as long as it needs. `beat` shows them alive."""
        loss = self.loss(translator.model, np.arange(ranks.rank, len(self.encoded), ranks.count), ranks, beat)
        sources, texts = self.sources[ranks.rank :: ranks.count], []
        for start in range(0, len(sources), _CHUNK_LINES):
            texts += [best.text for [best] in translator.search(sources[start : start + _CHUNK_LINES], _GREEDY)]
            beat()

        losses, shares = zip(*ranks.gather((loss, texts)), strict=True)
        texts = [shares[index % ranks.count][index // ranks.count] for index in range(len(self.sources))]
        nll = sum(losses) / int(self.encoded.lengths[:, 1].sum())
        return {"nll": nll, "bleu": self.scorer.bleu(texts), "chrf": self.scorer.chrf(texts)}, texts

    @torch.no_grad()
    def loss(self, model: Transformer, pairs: Ints, ranks: Ranks, beat: Callable[[], None]) -> float:
        total = 0.0
        for rows in length_batches(self.encoded.lengths[pairs].max(1).tolist(), _GREEDY.batch_tokens):
            total += float(model(self.encoded.batch(pairs[rows]).to(ranks.device)).total)
            beat()
        return total
