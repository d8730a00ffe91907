"""Validation loss and greedy BLEU, shared among the ranks."""

from collections import Counter
from collections.abc import Callable
from itertools import chain

import torch

from seqloom.batch import Batch
from seqloom.config import SearchConfig
from seqloom.data.sources import Pair
from seqloom.data.store import EncodedPair, encode_pairs
from seqloom.data.tokenizer import Tokenizer
from seqloom.errors import SeqloomError
from seqloom.inference.metrics import Scorer
from seqloom.inference.translator import Translator, length_batches
from seqloom.model.transformer import Transformer
from seqloom.trainer.engine import Ranks

_GREEDY = SearchConfig(beam=1, batch_tokens=4096)
_CHUNK_PAIRS = 1024


class Validation:
    """BLEU covers every pair; the loss, those that training would keep. Both are computed in fp32."""

    def __init__(self, pairs: list[Pair], tokenizer: Tokenizer, max_length: int) -> None:
        self.sources = [source for source, _ in pairs]
        self.scorer = Scorer([target for _, target in pairs])
        self.encoded = list(chain.from_iterable(encode_pairs(pairs, tokenizer, max_length, Counter())))
        if not self.encoded:
            raise SeqloomError(f"every validation pair is longer than data.max_length ({max_length} tokens)")

    def __call__(self, translator: Translator, ranks: Ranks, beat: Callable[[], None]) -> dict[str, float]:
        """Ranks talk only at the end, so each decodes for as long as it needs. `beat` shows them alive."""
        mine = slice(ranks.rank, None, ranks.count)
        pairs, sources, loss, texts = self.encoded[mine], self.sources[mine], 0.0, []
        translator.model.eval()
        for start in range(0, len(sources), _CHUNK_PAIRS):
            chunk = slice(start, start + _CHUNK_PAIRS)
            loss += _summed_loss(translator.model, pairs[chunk], ranks.device)
            texts += [translation.text for translation in translator.search(sources[chunk], _GREEDY)]
            beat()
        translator.model.train()

        losses, shares = zip(*ranks.gather((loss, texts)), strict=True)
        translations = [shares[index % ranks.count][index // ranks.count] for index in range(len(self.sources))]
        tokens = sum(len(target) for _, target in self.encoded)
        return {"valid/nll": sum(losses) / tokens, "valid/bleu": self.scorer.bleu(translations)}


@torch.no_grad()
def _summed_loss(model: Transformer, pairs: list[EncodedPair], device: torch.device) -> float:
    total = 0.0
    for rows in length_batches([max(map(len, pair)) for pair in pairs], _GREEDY.batch_tokens):
        batch = Batch.from_lists([pairs[row][0] for row in rows], [pairs[row][1] for row in rows])
        total += float(model(batch.to(device)))
    return total
