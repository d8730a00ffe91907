"""Dropout, with the activation before it or the residual connection after it, in one pass over memory.

No mask is kept. The backward pass draws it again from the same seed.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCKS = {"BLOCK": 2048, "num_warps": 4}

_DRAWS = tl.constexpr(2**16)  # a draw has 16 bits, so the rate is rounded down to a multiple of 1 / 65,536
_PHILOX_ROUNDS = tl.constexpr(7)  # the fewest that pass BigCrush (Salmon et al. 2011)


def fused_dropout(
    x: Tensor,
    rate: Tensor | None,
    activation: str = "identity",
    factor: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + dropout(activation(x) * factor), each [tokens, width]. `rate` is a tensor, or None for no dropout."""
    return _FusedDropout.apply(x, factor, residual, rate, activation)


class _FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, factor: Tensor | None, residual: Tensor | None, rate: Tensor | None, activation: str
    ) -> Tensor:
        if x.stride(1) != 1 or (factor is not None and factor.stride() != x.stride()):
            x = x.contiguous()
            factor = None if factor is None else factor.contiguous()
        residual = None if residual is None else residual.contiguous()
        # Drawn on the device by torch's generator, which gives each replay of a CUDA graph a new one.
        seed = None if rate is None else torch.randint(2**62, (), device=x.device)
        output = x.new_empty(x.shape, dtype=x.dtype if residual is None else residual.dtype)
        constants = {"WIDTH": x.shape[1], "STRIDE": x.stride(0), "ACTIVATION": activation}
        _dropout_forward[_grid(x)](x, factor, residual, output, rate, seed, len(x), **constants, **BLOCKS)

        ctx.activation = activation
        ctx.dtype = x.dtype
        ctx.adds = residual is not None
        if activation == "relu" and factor is None and residual is None:
            # Its output is above zero exactly where a gradient passes, and the next layer keeps it anyway.
            ctx.save_for_backward(output, None, rate, None)
        else:
            ctx.save_for_backward(None if activation == "identity" and factor is None else x, factor, rate, seed)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None, None]:
        x, factor, rate, seed = ctx.saved_tensors
        tokens, width = grad.shape
        # The two gradients lie side by side, as the matmul that made their inputs needs them.
        grads = grad.new_empty(tokens, width if factor is None else 2 * width, dtype=ctx.dtype)
        constants = {"WIDTH": width, "STRIDE": width if x is None else x.stride(0), "ACTIVATION": ctx.activation}
        _dropout_backward[_grid(grad)](x, factor, grad.contiguous(), grads, rate, seed, tokens, **constants, **BLOCKS)
        grad_factor = None if factor is None else grads[:, width:]
        return grads[:, :width], grad_factor, grad if ctx.adds else None, None, None


def _grid(x: Tensor) -> tuple[int]:
    return (triton.cdiv(x.numel(), BLOCKS["BLOCK"]),)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation, and its derivative."""
    if ACTIVATION == "identity":
        share = tl.full(x.shape, 1.0, tl.float32)
        slope = share
    elif ACTIVATION == "relu":
        share = (x > 0).to(tl.float32)
        slope = share
    elif ACTIVATION == "silu":
        share = tl.sigmoid(x)
        slope = share * (1 + x * (1 - share))
    elif ACTIVATION == "gelu":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        slope = share + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)
    else:
        tl.static_assert(ACTIVATION == "gelu_tanh")
        share = tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))  # (1 + tanh(z)) / 2 is sigmoid(2z)
        slope = share * (1 + x * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * x * x))
    return x * share, slope


@triton.jit
def _dropped(x: tl.tensor, rate: tl.tensor, seed: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """This block's values after dropout. Without a seed they are only scaled."""
    threshold = (tl.load(rate) * _DRAWS).to(tl.int32)
    x *= 1 / (1 - threshold.to(tl.float32) / _DRAWS)
    if seed is not None:
        # One counter gives four words, and so eight draws.
        counters = tl.program_id(0) * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
        a, b, c, d = tl.randint4x(tl.load(seed), counters, _PHILOX_ROUNDS)
        words = tl.interleave(tl.interleave(a, b), tl.interleave(c, d))
        draws = tl.interleave(words & 0xFFFF, (words >> 16) & 0xFFFF)
        x = tl.where(draws.to(tl.int32) >= threshold, x, 0.0)
    return x


@triton.jit
def _places(
    tokens: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This block's offsets in a tensor whose rows lie STRIDE apart, and which of them exist."""
    places = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = places < tl.cast(tokens, tl.int64) * WIDTH
    if STRIDE != WIDTH:
        places = places // WIDTH * STRIDE + places % WIDTH
    return places, inside


@triton.jit
def _dropout_forward(
    x: tl.tensor,
    factor: tl.tensor,
    residual: tl.tensor,
    output: tl.tensor,
    rate: tl.tensor,
    seed: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    dense, inside = _places(tokens, WIDTH, WIDTH, BLOCK)
    strided, _ = _places(tokens, WIDTH, STRIDE, BLOCK)
    y, _slope = _activate(tl.load(x + strided, inside).to(tl.float32), ACTIVATION)
    if factor is not None:
        y *= tl.load(factor + strided, inside).to(tl.float32)
    if rate is not None:
        y = _dropped(y, rate, seed, BLOCK)
    if residual is not None:
        y += tl.load(residual + dense, inside).to(tl.float32)
    tl.store(output + dense, y, inside)


@triton.jit
def _dropout_backward(
    x: tl.tensor,
    factor: tl.tensor,
    grad: tl.tensor,
    grads: tl.tensor,
    rate: tl.tensor,
    seed: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    dense, inside = _places(tokens, WIDTH, WIDTH, BLOCK)
    strided, _ = _places(tokens, WIDTH, STRIDE, BLOCK)
    g = tl.load(grad + dense, inside).to(tl.float32)
    if rate is not None:
        g = _dropped(g, rate, seed, BLOCK)
    if x is None:
        tl.store(grads + dense, g, inside)
    else:
        y, slope = _activate(tl.load(x + strided, inside).to(tl.float32), ACTIVATION)
        if factor is None:
            tl.store(grads + dense, g * slope, inside)
        else:
            paired, _ = _places(tokens, WIDTH, 2 * WIDTH, BLOCK)
            tl.store(grads + paired, g * slope * tl.load(factor + strided, inside).to(tl.float32), inside)
            tl.store(grads + paired + WIDTH, g * y, inside)
