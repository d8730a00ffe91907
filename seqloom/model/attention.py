"""Attention within packed sentences: the only place that knows where a sentence ends."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from seqloom.batch import Packed
from seqloom.model.bins import Grid, fill_bins
from seqloom.model.pointwise import dropped_out
from seqloom.private import softmax_gradient

Relative = Callable[[Tensor], Tensor]  # distances [...] -> biases [heads, ...]

_WIDEST_PLAIN_BIN = 512  # above it, keeping every weight would take too much memory


class Attend(Protocol):
    """Decides which keys each query sees. Tensors are [tokens, heads, head_dim]."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


def within_sentences(
    queries: Packed,
    keys: Packed,
    *,
    heads: int,
    head_dim: int,
    causal: bool = False,
    dropout: float = 0.0,
    relative: Relative | None = None,
) -> Attend:
    """Lets sentence i of `queries` attend to sentence i of `keys`, by the fastest kernel that can."""
    device = queries.ids.device
    if not flash_obstacle(device, torch.is_autocast_enabled(device.type), head_dim, dropout, relative is not None):
        return FlashAttention(queries, keys, causal)
    return BinnedAttention(queries, keys, heads, causal, dropout, relative)


def flash_obstacle(device: torch.device, narrow: bool, head_dim: int, dropout: float, relative: bool) -> str | None:
    """What flash attention needs and would lack. `narrow` is for 16-bit arithmetic."""
    needs = {
        "a GPU of compute capability 8.0 or more": has_flash_kernels(device),
        "bf16 or fp16": narrow,
        "heads whose width is a multiple of 8, up to 256": head_dim % 8 == 0 and head_dim <= 256,
        "model.attention_dropout=0": not dropout,
        "model.positions other than relative": not relative,
    }
    return next((need for need, met in needs.items() if not met), None)


def has_flash_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


class FlashAttention:
    """One variable-length kernel over all sentences. Nothing on the host depends on their lengths."""

    def __init__(self, queries: Packed, keys: Packed, causal: bool) -> None:
        self.layout, self.causal = (queries.offsets, keys.offsets, queries.bound, keys.bound), causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn  # it loads the compiler, which takes seconds

        query, key = query.to(value.dtype), key.to(value.dtype)
        attended = varlen_attn(query, key, value, *self.layout, window_size=(-1, 0) if self.causal else (-1, -1))
        assert isinstance(attended, Tensor)
        return attended


class BinnedAttention:
    """Attention within bins of a few sentences each, which are padded for this one operation only."""

    def __init__(
        self, queries: Packed, keys: Packed, heads: int, causal: bool, dropout: float, relative: Relative | None = None
    ) -> None:
        query_places, key_places, widths = fill_bins(queries.lengths, keys.lengths)
        self.queries = Grid(queries, query_places, widths, heads)
        self.keys = self.queries if keys is queries else Grid(keys, key_places, widths, heads)
        self.heads, self.dropout = heads, dropout
        self.plain = queries.ids.is_cpu and widths[0] <= _WIDEST_PLAIN_BIN
        self.masks = []  # for each width, [bins, 1, width, width]: true where a query sees a key
        for asking, asked in zip(self.queries.sentences, self.keys.sentences, strict=True):
            sees = (asking[:, :, None] == asked[:, None]) | (asking[:, :, None] < 0)  # padding must see something
            sees = sees & np.tri(asking.shape[1], dtype=bool) if causal else sees
            self.masks.append(torch.from_numpy(sees)[:, None].to(queries.ids.device))
        self._biases: list[Tensor] = []
        self.relative = None  # [heads, widest, widest]. A sentence lies in one piece, so places give its distances
        if relative:
            places = torch.arange(widths[0], device=queries.ids.device)
            self.relative = relative(places - places[:, None])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The number of widths changes with every batch. As a decorator, `disable` would load the compiler for all.
        attend = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        return attend(query, key, value)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype = value.dtype
        flat = self.queries.pad(query.to(dtype)), self.keys.pad(key.to(dtype)), self.keys.pad(value)
        with torch.autocast("cpu", enabled=False):
            if self.plain:
                with torch.no_grad():
                    self._biases = self._biases or [self._as_bias(mask, dtype).flatten(0, 1) for mask in self.masks]
                return self.queries.unpad(_PlainAttention.apply(*flat, self.relative, self._biases, self.dropout))
            # On the CPU, SDPA is several times faster in fp32 than in 16 bits.
            wide = [x.to(torch.promote_types(dtype, torch.float32)) if x.is_cpu else x for x in flat]
            masks = self.masks if self.relative is None else [self._as_bias(mask, wide[0].dtype) for mask in self.masks]
            attended = [
                F.scaled_dot_product_attention(q, k, v, mask, self.dropout).flatten(0, 2)
                for mask, q, k, v in zip(masks, *map(self._by_width, wide), strict=True)
            ]
        return self.queries.unpad(torch.cat(attended).to(dtype))

    def _as_bias(self, mask: Tensor, dtype: torch.dtype) -> Tensor:
        """[bins, heads, width, width]."""
        width = mask.shape[-1]
        seen = torch.zeros(()) if self.relative is None else self.relative[:, :width, :width]
        return torch.where(mask, seen.to(dtype), -torch.inf).expand(-1, self.heads, -1, -1)

    def _by_width(self, flat: Tensor) -> list[Tensor]:
        shapes = [torch.Size([len(mask), self.heads, mask.shape[-1]]) for mask in self.masks]
        parts = flat.split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


class _PlainAttention(torch.autograd.Function):
    """softmax(q k' / sqrt(head_dim) + bias) v as batched products, which on short rows beat the CPU's SDPA.

    The gradient is written out so that each product lands in its place, with no copy. `biases` has `relative` in it
    already, which is given only to take its gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        relative: Tensor | None,
        biases: list[Tensor],
        dropout: float,
    ) -> Tensor:
        attended, weights, kept = torch.empty_like(query), [], []
        for bias, q, k, v, out in _in_step(biases, query, key, value, attended):
            weights.append(torch.baddbmm(bias, q, k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1))
            kept.append(dropped_out(weights[-1], dropout) if dropout else weights[-1])
            torch.bmm(kept[-1], v, out=out)
        ctx.save_for_backward(query, key, value, relative, *weights, *kept)
        ctx.dropout = dropout
        return attended

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None, None, None]:
        query, key, value, relative, *squares = ctx.saved_tensors
        weights, after_dropout = squares[: len(squares) // 2], iter(squares[len(squares) // 2 :])
        grads = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        d_relative = torch.zeros_like(relative) if ctx.needs_input_grad[3] else None
        for weight, q, k, v, d_out, d_q, d_k, d_v in _in_step(weights, query, key, value, grad, *grads):
            torch.bmm((kept := next(after_dropout)).mT, d_out, out=d_v)
            if ctx.dropout:
                d_scores = (d_out @ v.mT).mul_(kept)
                d_scores.addcmul_(weight, d_scores.sum(-1, keepdim=True), value=-1)
            else:
                d_scores = softmax_gradient(d_out @ v.mT, weight)
            if d_relative is not None:
                width = weight.shape[-1]
                d_relative[:, :width, :width] += d_scores.unflatten(0, (-1, len(relative))).sum(0)
            torch.bmm(d_scores.mul_(q.shape[-1] ** -0.5), k, out=d_q)
            torch.bmm(d_scores.mT, q, out=d_k)
        return *grads, d_relative, None, None


def _in_step(squares: list[Tensor], *flat: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each of `squares` [bins * heads, width, width], with the rows of each flat tensor that belong to it."""
    start = 0
    for square in squares:
        rows = slice(start, start := start + square.shape[:2].numel())
        yield square, *(x[rows].unflatten(0, square.shape[:2]) for x in flat)
