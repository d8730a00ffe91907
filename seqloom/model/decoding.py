"""Runs the decoder one token at a time, keeping the keys and values of earlier tokens."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from seqloom.batch import Packed
from seqloom.model.layers import KeyValue
from seqloom.model.linear import linear
from seqloom.model.transformer import Transformer


class KeyValueCache:
    """One layer's self-attention over the tokens so far, for hypotheses that may fork and end."""

    def __init__(self) -> None:
        self.past: Tensor | None = None  # [length, hypotheses, 2, heads, head_dim]
        self.parents: Tensor | None = None  # the hypothesis of `past` that each hypothesis continues

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        grown = key.new_empty(1 if self.past is None else len(self.past) + 1, len(key), 2, *key.shape[1:])
        if self.past is not None:
            assert self.parents is not None
            torch.index_select(self.past, 1, self.parents, out=grown[:-1])
        grown[-1, :, 0], grown[-1, :, 1] = key, value
        self.past, self.parents = grown, None
        keys, values = grown.permute(2, 1, 3, 0, 4)
        return F.scaled_dot_product_attention(query[:, :, None], keys, values)[:, :, 0]


class CachedDecoder:
    """Holds the same number of hypotheses for each sentence, in neighbouring rows."""

    def __init__(self, model: Transformer, source: Packed) -> None:
        self.model, self.position = model, 0
        places = torch.arange(source.lengths.max(), device=source.ids.device)
        real = places < source.offsets.diff()[:, None]  # [sentences, longest]
        tokens, self.mask = (source.offsets[:-1, None] + places) * real, real[:, None, None]
        memories = model.encode(source)  # to be [sentences, heads, longest, head_dim]
        self.memories = [KeyValue(*(x[tokens].transpose(1, 2).contiguous() for x in memory)) for memory in memories]
        self.caches = [KeyValueCache() for _ in self.memories]

    def step(self, ids: Tensor) -> Tensor:
        """The newest ids [hypotheses] -> log-probabilities of the next [hypotheses, vocab]."""
        positions = torch.full_like(ids, self.position)
        self.position += 1
        states = self.model.decode(ids, positions, self.caches, self._attend_source, self.memories)
        logits = linear(states, self.model.output_weight)
        return torch.log_softmax(logits, -1, out=logits)

    def select(self, parents: Tensor, sentences: Tensor) -> None:
        """Go on with the hypotheses `parents`, which belong to `sentences`."""
        for cache in self.caches:
            cache.parents = parents
        if len(sentences) < len(self.mask):
            self.mask = self.mask[sentences]
            self.memories = [KeyValue(key[sentences], value[sentences]) for key, value in self.memories]

    def _attend_source(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # A sentence's hypotheses are its queries, so they share one copy of the source.
        query = query.unflatten(0, (len(key), -1)).transpose(1, 2)
        return F.scaled_dot_product_attention(query, key, value, self.mask).transpose(1, 2).flatten(0, 1)


class Ensemble:
    """Decodes with the mean of several models' probabilities."""

    def __init__(self, models: Sequence[Transformer], source: Packed) -> None:
        self.decoders = [CachedDecoder(model, source) for model in models]

    def step(self, ids: Tensor) -> Tensor:
        return mean_probability([decoder.step(ids) for decoder in self.decoders])

    def select(self, parents: Tensor, sentences: Tensor) -> None:
        for decoder in self.decoders:
            decoder.select(parents, sentences)


def mean_probability(log_probs: Sequence[Tensor]) -> Tensor:
    """As a logarithm."""
    return log_probs[0] if len(log_probs) == 1 else torch.stack(list(log_probs)).logsumexp(0) - math.log(len(log_probs))
