"""Validation loss and greedy BLEU on each set, shared among the ranks."""

from collections.abc import Callable
from statistics import fmean

import numpy as np
import torch

from seqloom.config import SearchConfig
from seqloom.data.encode import Encoder
from seqloom.data.sources import Pair
from seqloom.data.tokenizer import Vocabulary, prefixed
from seqloom.errors import SeqloomError
from seqloom.inference.metrics import Scorer
from seqloom.inference.translator import Translator, length_batches
from seqloom.trainer.engine import Ranks

_GREEDY = SearchConfig(beam=1, batch_tokens=4096)
_CHUNK_LINES = 1024


class Validation:
    def __init__(self, sets: dict[str, list[Pair]], vocabulary: Vocabulary, max_length: int) -> None:
        self.sets = {name: ValidationSet(pairs, vocabulary, max_length) for name, pairs in sets.items()}

    def __call__(self, translator: Translator, ranks: Ranks, beat: Callable[[], None]) -> dict[str, float]:
        """`valid/bleu` and its like are means over the sets. `beat` shows a rank alive."""
        translator.model.eval()
        found = {name: each.scores(translator, ranks, beat) for name, each in self.sets.items()}
        translator.model.train()
        row = {f"valid/{key}": fmean(scores[key] for scores in found.values()) for key in next(iter(found.values()))}
        named = {f"valid/{name}/{key}": value for name, scores in found.items() for key, value in scores.items()}
        return row | (named if list(found) != ["1"] else {})


class ValidationSet:
    """BLEU covers every pair; the loss, those within the length limit. Both are computed in fp32."""

    def __init__(self, pairs: list[Pair], vocabulary: Vocabulary, max_length: int) -> None:
        self.sources = [prefixed(*vocabulary.split_prefix(source)) for source, _ in pairs]
        references = [target for _, target in pairs]
        self.scorer = Scorer(references)
        self.encoded = Encoder(vocabulary, max_length)(self.sources, references).pairs
        if not self.encoded:
            raise SeqloomError(f"every validation pair is longer than data.max_length ({max_length} tokens)")

    def scores(self, translator: Translator, ranks: Ranks, beat: Callable[[], None]) -> dict[str, float]:
        """Ranks talk only at the end, so each decodes for as long as it needs."""
        mine, loss, texts = np.arange(ranks.rank, len(self.encoded), ranks.count), 0.0, []
        for rows in length_batches(self.encoded.lengths[mine].max(1).tolist(), _GREEDY.batch_tokens):
            with torch.no_grad():
                loss += float(translator.model(self.encoded.batch(mine[rows]).to(ranks.device)))
            beat()
        sources = self.sources[ranks.rank :: ranks.count]
        for start in range(0, len(sources), _CHUNK_LINES):
            texts += [each.text for each in translator.search(sources[start : start + _CHUNK_LINES], _GREEDY)]
            beat()

        losses, shares = zip(*ranks.gather((loss, texts)), strict=True)
        translations = [shares[index % ranks.count][index // ranks.count] for index in range(len(self.sources))]
        return {"nll": sum(losses) / int(self.encoded.lengths[:, 1].sum()), "bleu": self.scorer.bleu(translations)}
