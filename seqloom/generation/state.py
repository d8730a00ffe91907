"""The decoder as a stepwise state: start, step, reorder, drop and admit."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from seqloom.batch import Packed
from seqloom.config import SearchConfig
from seqloom.generation.kv_cache import GROWTH, SPARE_STEPS, KVCache
from seqloom.generation.logits import LogitsProcessor, Rows
from seqloom.model.attention import KeyValue
from seqloom.model.transformer import Generative


class DecoderState:
    """The sentences that one model, or an ensemble, is decoding. Each is at a position of its own.

    All sentences have the same number of hypotheses, in neighbouring rows. A sentence's hypotheses are the queries of
    one attention, so they share one copy of the source and of their common past.
    """

    def __init__(
        self,
        models: Sequence[Generative],
        memories: list[list[KeyValue]],
        source_mask: Tensor,
        processors: Sequence[LogitsProcessor],
    ) -> None:
        count = len(source_mask)
        self._models = models
        self._processors = processors
        self._memories = memories  # by model and layer: [sentences, heads, source tokens, head_dim]
        self._source_mask = source_mask  # [sentences, source tokens]
        self._caches = [[KVCache() for _ in model.decoder.layers] for model in models]
        self.sentences = torch.arange(count, device=source_mask.device)  # numbered in the order in which they came
        self.positions = torch.zeros_like(self.sentences)  # of each sentence's next token
        self._admitted = count
        self._owned_slots = source_mask.new_zeros(count, 0)  # [rows, slots]: each hypothesis's past in the KV cache
        self._slot_ages = self.positions[:0]  # [slots], in steps

    @classmethod
    def start(cls, models: Sequence[Generative], source: Packed, processors: Sequence[LogitsProcessor] = ()) -> Self:
        """Encodes the sources. Each has one hypothesis, until `reorder` gives it more."""
        return cls(models, *_encode(models, source), processors)

    @property
    def hypotheses(self) -> int:
        """The number of rows that each sentence has."""
        return len(self._owned_slots) // len(self.sentences)

    def step(self, ids: Tensor, rows: Tensor) -> Tensor:
        """Feeds each row's newest token, and returns the next token's log-probabilities for `rows`: [rows, vocab].

        `ids` has a token for every row. A row that is not in `rows` is not computed, and cannot be continued.
        """
        hypotheses = self.hypotheses
        newest = torch.eye(hypotheses, dtype=torch.bool, device=ids.device).repeat(len(self.sentences), 1)
        self._owned_slots = torch.cat([self._owned_slots, newest], 1)
        self._slot_ages = F.pad(self._slot_ages + 1, (0, hypotheses))

        sentence_of_row = rows // hypotheses
        current = Rows(sentences=self.sentences[sentence_of_row], positions=self.positions[sentence_of_row])
        by_model = [self._step_model(index, ids[rows], current.positions, rows) for index in range(len(self._models))]
        log_probs = log_mean_probability(by_model)
        for processor in self._processors:
            processor(log_probs, current)
        self.positions = self.positions + 1
        return log_probs

    def reorder(self, parents: Tensor) -> None:
        """Makes each row continue the row in `parents`, which is of the same sentence. There may be more of them."""
        self._owned_slots = self._owned_slots[parents]

    def drop(self, is_finished: Tensor) -> Tensor:
        """Removes these sentences. Returns the old index of each that stays, in its new order."""
        kept = compact_rows(~is_finished)
        count = len(kept)
        if count == len(self.sentences):
            return kept
        moved = (kept != torch.arange(count, device=kept.device)).nonzero()[:, 0]
        for cache in chain(*self._caches):
            cache.keep(kept, moved)
        for memories in self._memories:
            for layer, memory in enumerate(memories):
                for tensor in memory:
                    tensor[moved] = tensor[kept[moved]]
                memories[layer] = KeyValue(memory.key[:count], memory.value[:count])
        self._owned_slots = self._owned_slots.unflatten(0, (len(self.sentences), -1))[kept].flatten(0, 1)
        self._source_mask = self._source_mask[kept]
        self.sentences = self.sentences[kept]
        self.positions = self.positions[kept]
        return kept

    def admit(self, source: Packed, hypotheses: int) -> None:
        """Adds sentences after the others, at position 0. `hypotheses` is the number of rows that each sentence has."""
        new_memories, new_mask = _encode(self._models, source)
        count = len(new_mask)
        self._source_mask = _stack_padded(self._source_mask, new_mask, dim=1)
        for memories, new in zip(self._memories, new_memories, strict=True):
            for layer, (old_memory, new_memory) in enumerate(zip(memories, new, strict=True)):
                memories[layer] = KeyValue(*map(partial(_stack_padded, dim=2), old_memory, new_memory))

        first_used_slot = int((self._owned_slots.any(0).cumsum(0) == 0).sum())
        for cache in chain(*self._caches):
            cache.admit(count, first_used_slot)
        self._owned_slots = F.pad(self._owned_slots[:, first_used_slot:], (0, 0, 0, count * hypotheses))
        self._slot_ages = self._slot_ages[first_used_slot:]

        numbers = self._admitted + torch.arange(count, device=new_mask.device)
        self.sentences = torch.cat([self.sentences, numbers])
        self.positions = F.pad(self.positions, (0, count))
        self._admitted += count

    def _step_model(self, index: int, ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        model = self._models[index]
        relative = model.decoder.positions.relative
        bias = relative(-self._slot_ages[None]) if relative else None  # [heads, 1, slots]
        attend_past = [partial(self._attend_past, rows, cache, bias) for cache in self._caches[index]]
        attend_source = partial(self._attend, rows, self._source_mask[:, None, None])
        states = model.decode(ids, positions, attend_past, attend_source, self._memories[index])
        logits = model.logits(states)
        return torch.log_softmax(logits, -1, out=logits)

    def _attend_past(
        self, rows: Tensor, cache: KVCache, bias: Tensor | None, query: Tensor, key: Tensor, value: Tensor
    ) -> Tensor:
        past = cache.append(self._by_sentence(rows, key), self._by_sentence(rows, value))
        mask = self._owned_slots.unflatten(0, (len(self._source_mask), 1, -1))
        return self._attend(rows, mask, query, past.key, past.value, bias)

    def _attend(
        self, rows: Tensor, mask: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """Attention by plain matmuls, which with so few queries take half the time of SDPA."""
        scores = self._by_sentence(rows, query * query.shape[-1] ** -0.5) @ key.mT
        if bias is not None:
            scores += bias
        attended = scores.where(mask, -torch.inf).softmax(-1) @ value
        return attended.transpose(1, 2).flatten(0, 1).index_select(0, rows)

    def _by_sentence(self, rows: Tensor, x: Tensor) -> Tensor:
        """[rows, heads, head_dim] -> [sentences, heads, hypotheses, head_dim]."""
        every_row = x.new_zeros(len(self._owned_slots), *x.shape[1:]).index_copy_(0, rows, x)
        return every_row.unflatten(0, (len(self._source_mask), -1)).transpose(1, 2)


def compact_rows(stays: Tensor) -> Tensor:
    """The indices that stay. The last of them move into the gaps, so that most keep their place and are not copied."""
    staying = stays.nonzero()[:, 0]
    count = len(staying)
    order = torch.arange(count, device=stays.device)
    order[~stays[:count]] = staying[staying >= count]
    return order


def log_mean_probability(log_probs: Sequence[Tensor]) -> Tensor:
    """Log of the models' mean probability."""
    if len(log_probs) == 1:
        return log_probs[0]
    return torch.stack(list(log_probs)).logsumexp(0) - math.log(len(log_probs))


def peak_bytes(model: Generative, source_length: int, limit: int, options: SearchConfig) -> int:
    """The memory that one sentence takes in a search, if all its hypotheses run to the length limit."""
    config = model.config
    hypotheses = options.hypotheses
    keys_and_values = 2 * config.heads * config.head_dim
    # One layer's KV cache exists twice while it grows, and the source's while it is laid out by sentence.
    cache = (config.decoder_layers + 1) * keys_and_values * hypotheses * (GROWTH * limit + SPARE_STEPS)
    source = 2 * config.decoder_layers * keys_and_values * source_length
    encoder = source_length * (3 * config.d_ff + 8 * config.d_model + 4 * config.heads * max(64, source_length))
    scores = 4 * config.heads * hypotheses * hypotheses * limit
    logits = hypotheses * model.vocab_size * (8 if options.sample else 3)
    return int(model.output_weight.element_size() * (cache + source + encoder + scores + logits))


def _encode(models: Sequence[Generative], source: Packed) -> tuple[list[list[KeyValue]], Tensor]:
    """Each model's cross-attention keys and values, padded to the longest source, and the mask of real tokens."""
    positions = torch.arange(int(source.lengths.max()), device=source.ids.device)
    mask = positions < source.offsets.diff()[:, None]  # [sentences, longest]
    tokens = (source.offsets[:-1, None] + positions) * mask

    def by_sentence(packed: Tensor) -> Tensor:
        return packed[tokens].transpose(1, 2).contiguous()

    return [[KeyValue(*map(by_sentence, memory)) for memory in model.encode(source)] for model in models], mask


def _stack_padded(first: Tensor, second: Tensor, dim: int) -> Tensor:
    """Joins two sets of sentences, with zeros after the shorter ones along `dim`."""
    longest = max(first.shape[dim], second.shape[dim])
    later_dims = [0, 0] * (first.dim() - 1 - dim)
    return torch.cat([F.pad(each, [*later_dims, 0, longest - each.shape[dim]]) for each in (first, second)])
