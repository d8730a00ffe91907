"""Attention on the CPU, within bins of several widths."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqloom.batch import Bins
from seqloom.model.kernels.bins import Relative, additive_mask, bin_masks, pad, relative_square, unpad
from seqloom.model.kernels.dropout import dropped_out
from seqloom.utils.private import softmax_gradient

_WIDEST_MATMUL_BIN = 512  # above it, keeping every attention weight would take too much memory


class CpuAttention:
    """Batched matmuls over the bins of each width, or SDPA if they are very wide."""

    def __init__(self, queries: Bins, keys: Bins, causal: bool, dropout: float, relative: Relative | None) -> None:
        self.queries = queries
        self.keys = keys
        self.dropout = dropout
        self.masks = bin_masks(queries, keys, causal)
        self.relative = relative_square(relative, queries)
        self._biases: list[Tensor] = []

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # The number of widths changes with every batch. As a decorator, `disable` would load the compiler for all.
        attend = torch.compiler.disable(self._attend) if torch.compiler.is_compiling() else self._attend
        return attend(query, key, value)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sides = (query, self.queries), (key, self.keys), (value, self.keys)
        padded = [pad(x.to(value.dtype).flatten(0, 1), bins) for x, bins in sides]
        widest = self.queries.shapes[0][1]
        with torch.autocast("cpu", enabled=False):
            attended = self._by_matmuls(*padded) if widest <= _WIDEST_MATMUL_BIN else self._by_sdpa(*padded)
        return unpad(attended, self.queries).unflatten(0, (-1, self.queries.heads))

    def _by_matmuls(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if not self._biases:
            with torch.no_grad():
                biases = [additive_mask(mask, self.relative, value.dtype) for mask in self.masks]
                self._biases = [bias.expand(-1, self.queries.heads, -1, -1).flatten(0, 1) for bias in biases]
        return _MatmulAttention.apply(query, key, value, self.relative, self._biases, self.dropout)

    def _by_sdpa(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        dtype = torch.promote_types(value.dtype, torch.float32)  # several times faster here than 16 bits
        parts = [self._by_width(x.to(dtype)) for x in (query, key, value)]
        attended = [
            F.scaled_dot_product_attention(q, k, v, additive_mask(mask, self.relative, dtype), self.dropout)
            for mask, q, k, v in zip(self.masks, *parts, strict=True)
        ]
        return torch.cat([each.flatten(0, 2) for each in attended]).to(value.dtype)

    def _by_width(self, padded: Tensor) -> list[Tensor]:
        """[slots, head_dim] -> for each width, [bins, heads, width, head_dim]."""
        shapes = [torch.Size([count, self.queries.heads, width]) for count, width in self.queries.shapes]
        parts = padded.split([shape.numel() for shape in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


class _MatmulAttention(torch.autograd.Function):
    """softmax(q k' / sqrt(head_dim) + bias) v as batched matmuls, which on short rows beat the CPU's SDPA.

    The gradient is written out so that each result lands in its place, with no copy. `biases` has `relative` in it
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
        attended = torch.empty_like(query)
        weights = []
        kept = []  # the weights after dropout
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
        weights = squares[: len(squares) // 2]
        after_dropout = iter(squares[len(squares) // 2 :])
        grads = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        d_relative = torch.zeros_like(relative) if ctx.needs_input_grad[3] else None
        for weight, q, k, v, d_out, d_q, d_k, d_v in _in_step(weights, query, key, value, grad, *grads):
            kept = next(after_dropout)
            torch.bmm(kept.mT, d_out, out=d_v)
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
        rows = slice(start, start + square.shape[:2].numel())
        start = rows.stop
        yield square, *(x[rows].unflatten(0, square.shape[:2]) for x in flat)
