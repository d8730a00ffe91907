"""Attention on a GPU. No kernel here reads a length on the host, so a CUDA graph can replay each of them."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqloom.batch import Bins, Packed
from seqloom.model.kernels.bins import TILE, Relative, additive_mask, bin_masks, pad, relative_square, sees, unpad
from seqloom.utils.private import flash_attention, without_duck_sizing


class FlashAttention:
    """One variable-length kernel over all sentences. Each sentence takes a whole tile or more."""

    def __init__(self, queries: Packed, keys: Packed, causal: bool) -> None:
        self.offsets = queries.offsets, keys.offsets
        self.bounds = queries.length_bound, keys.length_bound
        self.causal = causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query = query.to(value.dtype)
        key = key.to(value.dtype)
        if not torch.compiler.is_compiling():
            return flash_attention(query, key, value, self.offsets, self.bounds, self.causal)
        from torch.nn.attention.varlen import varlen_attn  # the form that the compiler knows

        window = (-1, 0) if self.causal else (-1, -1)
        attended = varlen_attn(query, key, value, *self.offsets, *self.bounds, window_size=window)
        assert isinstance(attended, Tensor)
        return attended


class SdpaAttention:
    """torch's scaled dot-product attention, with a mask, over bins of one width."""

    def __init__(
        self,
        queries: Bins,
        keys: Bins,
        causal: bool,
        dropout: float | None,
        relative: Relative | None,
        dtype: torch.dtype,
    ) -> None:
        self.queries = queries
        self.keys = keys
        self.has_dropout = dropout is not None
        self.dropout = dropout or 0.0
        [mask] = bin_masks(queries, keys, causal)
        self.bias = additive_mask(mask, relative_square(relative, queries), dtype)  # once, for all layers

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Under torch.compile, each new dropout probability would be compiled anew.
        if torch.compiler.is_compiling() and self.has_dropout:
            return torch.compiler.disable(self._attend)(query, key, value)
        return self._attend(query, key, value)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        count = len(self.bias)
        inputs = _into_bins(query, key, value, self.queries, self.keys, count)
        attended = F.scaled_dot_product_attention(*inputs, self.bias, self.dropout if self.has_dropout else 0.0)
        return _out_of_bins(attended, self.queries)


class FlexAttention:
    """FlexAttention over bins of whole tiles. Several sentences share a tile, and it takes a relative bias."""

    def __init__(self, queries: Bins, keys: Bins, causal: bool, relative: Relative | None, bound: int) -> None:
        from torch.nn.attention.flex_attention import BlockMask  # it loads the compiler, which takes seconds

        self.queries = queries
        self.keys = keys
        query_sentences = queries.sentences
        key_sentences = keys.sentences

        def mask_mod(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            visible = sees(query_sentences[query], key_sentences[key])
            return visible & (query >= key) if causal else visible

        # Each tile attends to the tiles of its own bin, which lie side by side.
        assert queries.tiles is not None
        first, counts = queries.tiles
        tiles = torch.arange(len(first), dtype=first.dtype, device=first.device)
        columns = (first[:, None] + tiles) % len(tiles)
        self.block_mask = BlockMask.from_kv_blocks(
            counts.clone()[None, None], columns[None, None], BLOCK_SIZE=TILE, mask_mod=mask_mod
        )
        self.score_mod = _relative_score_mod(relative, bound, first.device) if relative else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from torch.nn.attention.flex_attention import flex_attention

        # Uncompiled, it would hold the scores of every pair of tokens in the micro-batch.
        attend: Any = flex_attention if torch.compiler.is_compiling() else _compiled_flex_attention()
        inputs = _into_bins(query, key, value, self.queries, self.keys, 1)
        attended = attend(*inputs, score_mod=self.score_mod, block_mask=self.block_mask)
        assert isinstance(attended, Tensor)
        return _out_of_bins(attended, self.queries)


def _relative_score_mod(relative: Relative, bound: int, device: torch.device) -> Callable[..., Tensor]:
    """No bin is wider than `bound`, so the table has every distance that a tile can ask for."""
    table = relative(torch.arange(-bound, bound, device=device)).contiguous()  # [heads, distances]
    middle = torch.full((), bound, device=device)  # a number would be compiled in

    def score_mod(score: Tensor, _batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + table[head, (key - query + middle).clamp(min=0).minimum(2 * middle - 1)]

    return score_mod


@cache
def _compiled_flex_attention() -> Callable[..., Any]:
    from torch.nn.attention.flex_attention import flex_attention

    return without_duck_sizing(torch.compile(flex_attention, dynamic=True, fullgraph=True))


def _into_bins(
    query: Tensor, key: Tensor, value: Tensor, queries: Bins, keys: Bins, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each [tokens, heads, head_dim] -> [count, heads, width, head_dim], with its heads still side by side."""

    def into_bins(x: Tensor, bins: Bins) -> Tensor:
        return pad(x.to(value.dtype), bins).unflatten(0, (count, -1)).transpose(1, 2)

    return into_bins(query, queries), into_bins(key, keys), into_bins(value, keys)


def _out_of_bins(attended: Tensor, queries: Bins) -> Tensor:
    return unpad(attended.transpose(1, 2).flatten(0, 1), queries)
