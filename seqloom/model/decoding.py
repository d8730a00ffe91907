"""Runs the decoder one token at a time, keeping the keys and values of earlier tokens."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from seqloom.batch import Packed
from seqloom.config import SearchConfig
from seqloom.model.layers import KeyValue
from seqloom.model.transformer import Generative

_GROWTH = 1.5


class KeyValueCache:
    """One layer's keys and values of every token that any hypothesis of a sentence has had. They never move."""

    def __init__(self) -> None:
        self.held: Tensor | None = None  # [2, sentences, heads, room, head_dim]
        self.length = 0

    def add(self, key: Tensor, value: Tensor) -> KeyValue:
        """[sentences, heads, hypotheses, head_dim] -> all so far, [sentences, heads, tokens, head_dim]."""
        start, self.length = self.length, self.length + key.shape[2]
        if self.held is None or self.length > self.held.shape[3]:
            grown = key.new_empty(2, *key.shape[:2], int(_GROWTH * self.length) + 4 * key.shape[2], key.shape[3])
            if self.held is not None:
                grown[:, :, :, :start] = self.held[:, :, :, :start]
            self.held = grown
        self.held[0, :, :, start : self.length], self.held[1, :, :, start : self.length] = key, value
        return KeyValue(*self.held[:, :, :, : self.length])

    def keep(self, sentences: Tensor, moved: Tensor) -> None:
        assert self.held is not None
        self.held[:, moved, :, : self.length] = self.held[:, sentences[moved], :, : self.length]
        self.held = self.held[:, : len(sentences)]


class CachedDecoder:
    """Holds the same number of hypotheses for each sentence, in neighbouring rows.

    A sentence's hypotheses are its queries, so they share one copy of the source and of their common past.
    """

    def __init__(self, model: Generative, source: Packed) -> None:
        self.model, self.position = model, 0
        places = torch.arange(int(source.lengths.max()), device=source.ids.device)
        real = places < source.offsets.diff()[:, None]  # [sentences, longest]
        tokens, self.mask = (source.offsets[:-1, None] + places) * real, real[:, None, None]
        memories = model.encode(source)  # to be [sentences, heads, longest, head_dim]
        self.memories = [KeyValue(*(x[tokens].transpose(1, 2).contiguous() for x in memory)) for memory in memories]
        self.caches = [KeyValueCache() for _ in model.decoder.layers]
        self.ancestry = real.new_zeros(len(real), 0)  # [hypotheses, cached tokens]: which are its own
        self.cached_positions = self.rows = places[:0]

    def step(self, ids: Tensor, rows: Tensor) -> Tensor:
        """The newest ids [hypotheses] -> log-probabilities of the next [rows, vocab]. Other rows cannot go on."""
        positions, sentences, self.rows = torch.full_like(rows, self.position), len(self.mask), rows
        self.position += 1
        newest = torch.eye(len(ids) // sentences, dtype=torch.bool, device=ids.device).repeat(sentences, 1)
        self.ancestry = torch.cat([self.ancestry, newest], 1)
        self.cached_positions = torch.cat([self.cached_positions, positions[:1].expand(newest.shape[1])])
        relative = self.model.decoder.positions.relative
        bias = relative(self.cached_positions[None] - positions[0]) if relative else None  # [heads, 1, cached tokens]
        attend_past = [partial(self._attend_past, cache, bias) for cache in self.caches]
        states = self.model.decode(ids[rows], positions, attend_past, partial(self._attend, self.mask), self.memories)
        logits = self.model.logits(states)
        return torch.log_softmax(logits, -1, out=logits)

    def select(self, parents: Tensor, sentences: Tensor) -> None:
        """Go on with the hypotheses `parents`, which belong to `sentences`. Only those that change rows are copied."""
        self.ancestry = self.ancestry[parents]
        if len(sentences) < len(self.mask):
            moved = (sentences != torch.arange(len(sentences), device=sentences.device)).nonzero()[:, 0]
            for cache in self.caches:
                cache.keep(sentences, moved)
            for x in (self.mask, *chain(*self.memories)):
                x[moved] = x[sentences[moved]]
            self.mask = self.mask[: len(sentences)]
            self.memories = [KeyValue(key[: len(sentences)], value[: len(sentences)]) for key, value in self.memories]

    def _attend_past(
        self, cache: KeyValueCache, bias: Tensor | None, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        past = cache.add(self._by_sentence(key), self._by_sentence(value))
        return self._attend(self.ancestry.unflatten(0, (len(self.mask), 1, -1)), query, *past, bias)

    def _attend(self, mask: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        """With so few queries, plain products take half the time of SDPA."""
        scores = self._by_sentence(query * query.shape[-1] ** -0.5) @ key.mT
        if bias is not None:
            scores += bias
        attended = scores.where(mask, -torch.inf).softmax(-1) @ value
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, self.rows)

    def _by_sentence(self, x: Tensor) -> Tensor:
        """[rows, heads, head_dim] -> [sentences, heads, hypotheses of each, head_dim]."""
        whole = x.new_zeros(len(self.ancestry), *x.shape[1:]).index_copy_(0, self.rows, x)
        return whole.unflatten(0, (len(self.mask), -1)).transpose(1, 2)


class Ensemble:
    """Decodes with the mean of several models' probabilities."""

    def __init__(self, models: Sequence[Generative], source: Packed) -> None:
        self.decoders = [CachedDecoder(model, source) for model in models]

    def step(self, ids: Tensor, rows: Tensor) -> Tensor:
        return mean_probability([decoder.step(ids, rows) for decoder in self.decoders])

    def select(self, parents: Tensor, sentences: Tensor) -> None:
        for decoder in self.decoders:
            decoder.select(parents, sentences)


def most_bytes(model: Generative, source_length: int, limit: int, options: SearchConfig) -> int:
    """The memory that one sentence takes in a search, if all its hypotheses run to the `limit`."""
    config, hypotheses = model.config, options.width
    keys_and_values = 2 * config.heads * config.head_dim
    # One layer's KV cache exists twice while it grows, and the source's while it is laid out by sentence.
    cache = (config.decoder_layers + 1) * keys_and_values * hypotheses * (_GROWTH * limit + 4)
    source = 2 * config.decoder_layers * keys_and_values * source_length
    encoder = source_length * (3 * config.d_ff + 8 * config.d_model + 4 * config.heads * max(64, source_length))
    scores = 4 * config.heads * hypotheses * hypotheses * limit
    logits = hypotheses * model.vocab_size * (8 if options.sample else 3)
    return int(model.output_weight.element_size() * (cache + source + encoder + scores + logits))


def mean_probability(log_probs: Sequence[Tensor]) -> Tensor:
    """As a logarithm."""
    return log_probs[0] if len(log_probs) == 1 else torch.stack(list(log_probs)).logsumexp(0) - math.log(len(log_probs))
