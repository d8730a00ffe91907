"""Attention within packed sentences: the only place that knows where a sentence ends."""

from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqloom.batch import Ints, Packed, starts_of

# What one more SDPA call costs, in the padded tokens that could be processed instead.
_BUCKET_COST = 96


class Attend(Protocol):
    """Decides which keys each query sees. Tensors are [tokens, heads, head_dim]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


def within_sentences(
    queries: Packed, keys: Packed, *, heads: int, head_dim: int, causal: bool = False, dropout: float = 0.0
) -> Attend:
    """Lets sentence i of `queries` attend to sentence i of `keys`, by the fastest kernel that can."""
    device = queries.ids.device
    flash = (
        device.type == "cuda"
        and torch.is_autocast_enabled("cuda")
        and not dropout
        and head_dim % 8 == 0
        and head_dim <= 256
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    if flash:
        return FlashAttention(queries, keys, causal)
    return BucketedAttention(queries, keys, heads, causal, dropout)


class FlashAttention:
    """One variable-length kernel over all sentences: CUDA, 16-bit, and no dropout."""

    def __init__(self, queries: Packed, keys: Packed, causal: bool) -> None:
        self.layout = queries.offsets, keys.offsets, int(queries.lengths.max()), int(keys.lengths.max())
        self.window = (-1, 0) if causal else (-1, -1)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        query, key = query.to(value.dtype), key.to(value.dtype)
        attended = varlen_attn(query, key, value, *self.layout, window_size=self.window)
        assert isinstance(attended, Tensor)
        return attended


class BucketedAttention:
    """SDPA over groups of neighbouring sentences, padded for this one operation only."""

    def __init__(self, queries: Packed, keys: Packed, heads: int, causal: bool, dropout: float) -> None:
        buckets = _buckets(np.maximum(queries.lengths, keys.lengths))
        self.queries = Grid(queries, buckets, heads)
        self.keys = self.queries if keys is queries else Grid(keys, buckets, heads)
        self.causal, self.dropout = causal, dropout

    @torch.compiler.disable  # the number of buckets changes with every batch
    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype = value.dtype
        # On the CPU, SDPA is several times faster in fp32 than in 16 bits.
        wide = torch.promote_types(dtype, torch.float32) if value.is_cpu else dtype
        buckets = zip(
            self.queries.pad(query, wide),
            self.keys.pad(key, wide),
            self.keys.pad(value, wide),
            self.keys.masks,
            strict=True,
        )
        with torch.autocast("cpu", enabled=False):
            attended = [
                # Padding follows a sentence, so the causal mask hides it already.
                F.scaled_dot_product_attention(q, k, v, None if self.causal else mask, self.dropout, self.causal)
                for q, k, v, mask in buckets
            ]
        return self.queries.unpad(attended, dtype)


class Grid:
    """Moves packed tokens into padded buckets [sentences, heads, longest, head_dim], and back."""

    def __init__(self, packed: Packed, buckets: list[slice], heads: int) -> None:
        device, starts = packed.ids.device, starts_of(packed.lengths)
        self.heads = heads
        self.shapes: list[tuple[int, ...]] = []
        self.masks: list[Tensor] = []  # [sentences, 1, 1, longest], true on real tokens
        rows, real = [], []  # for each place in the grid: its row of [tokens * heads], and if it is a token
        for bucket in buckets:
            lengths = packed.lengths[bucket, None, None]
            places = np.arange(lengths.max())
            tokens = starts[bucket, None, None] + np.minimum(places, lengths - 1)  # padding repeats a token
            grid = tokens * heads + np.arange(heads)[:, None]
            rows.append(grid.ravel())
            real.append(np.broadcast_to(places < lengths, grid.shape).ravel())
            self.shapes.append(grid.shape)
            self.masks.append(torch.from_numpy(places < lengths)[:, None].to(device))
        row, is_real = np.concatenate(rows), np.concatenate(real)
        place = np.empty(is_real.sum(), np.int64)
        place[row[is_real]] = np.flatnonzero(is_real)
        self.sizes = [len(each) for each in rows]
        self.row, self.place, self.padding = (
            torch.from_numpy(index).to(device) for index in (row, place, np.flatnonzero(~is_real))
        )

    def pad(self, x: Tensor, dtype: torch.dtype) -> list[Tensor]:
        flat = _Gather.apply(x.flatten(0, 1), self.row, self.place, None).to(dtype)
        return [part.unflatten(0, shape) for part, shape in zip(flat.split(self.sizes), self.shapes, strict=True)]

    def unpad(self, buckets: list[Tensor], dtype: torch.dtype) -> Tensor:
        flat = torch.cat([bucket.flatten(0, 2) for bucket in buckets]).to(dtype)
        return _Gather.apply(flat, self.place, self.row, self.padding).unflatten(0, (-1, self.heads))


class _Gather(torch.autograd.Function):
    """Row selection whose gradient is the inverse selection, since padding neither gives nor takes any.

    Autograd's own would scatter and add, which is slower, and not repeatable on CUDA.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, unused: Tensor | None) -> Tensor:
        ctx.inverse, ctx.unused = inverse, unused
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.inverse)
        return grad if ctx.unused is None else grad.index_fill_(0, ctx.unused, 0), None, None, None


def _buckets(lengths: Ints) -> list[slice]:
    """Cut where padding the sentences so far would cost more than another call. Best on sorted lengths."""
    cuts, longest, tokens = [0], 0, 0
    for index, length in enumerate(lengths.tolist()):
        longest, tokens = max(longest, length), tokens + length
        if longest * (index + 1 - cuts[-1]) - tokens > _BUCKET_COST:
            cuts.append(index)
            longest = tokens = length
    return [slice(*bounds) for bounds in pairwise([*cuts, len(lengths)])]
