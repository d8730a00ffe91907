"""Rotary position embeddings (RoPE), in one pass over memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024  # pairs of features


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[tokens, heads, head_dim] -> the same. `cos` and `sin` are those of a `Rotation`.

    The backward pass overwrites its gradient, so only attention may read the result.
    """
    return _Rotate.apply(x, cos, sin)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _launch(x if x[:1].is_contiguous() else x.contiguous(), x.new_empty(x.shape), cos, sin, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        """In place, so that the gradients of query, key and value stay side by side."""
        cos, sin = ctx.saved_tensors
        grad = grad if grad[:1].is_contiguous() else grad.contiguous()
        return _launch(grad, grad, cos, sin, -1), None, None


def _launch(x: Tensor, output: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
    tokens, heads, head_dim = x.shape
    grid = (triton.cdiv(x.numel() // 2, _BLOCK),)
    _rotate[grid](x, output, cos, sin, tokens, x.stride(0), output.stride(0), heads, head_dim // 2, direction, _BLOCK)
    return output


@triton.jit
def _rotate(
    x: tl.tensor,
    output: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    OUTPUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    DIRECTION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pairs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = (pairs // (HEADS * HALF)).to(tl.int64)
    inside = token < tokens
    feature = pairs % HALF
    column = pairs // HALF % HEADS * (2 * HALF) + feature
    angle = token * (2 * HALF) + HALF + feature  # in the tables' second half, where the sine has its own sign
    c = tl.load(cos + angle, inside).to(tl.float32)
    s = tl.load(sin + angle, inside).to(tl.float32) * DIRECTION
    first = tl.load(x + token * STRIDE + column, inside).to(tl.float32)
    second = tl.load(x + token * STRIDE + column + HALF, inside).to(tl.float32)
    tl.store(output + token * OUTPUT_STRIDE + column, first * c - second * s, inside)
    tl.store(output + token * OUTPUT_STRIDE + column + HALF, second * c + first * s, inside)
