"""LayerNorm and RMSNorm. The backward pass reads its tensors once, for all three gradients and the residual."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqloom.model.kernels.triton.sums import column_sums

FORWARD_BLOCKS = {"VALUES": 2048, "num_warps": 4}
BACKWARD_BLOCKS = {"VALUES": 2048, "num_warps": 4, "PROGRAMS": 512}  # each sums the weight's gradient over its rows


def norm_with_residual(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """x [tokens, d_model] -> x itself, and its norm in `dtype`. With a `bias` it is LayerNorm, and else RMSNorm."""
    return _Norm.apply(x, weight, bias, eps, dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        dense = x.contiguous()
        output = torch.empty_like(dense, dtype=dtype)
        ctx.constants = {"EPS": eps, "CENTRES": bias is not None}
        blocks = _blocks(x.shape[1], FORWARD_BLOCKS)
        grid = (triton.cdiv(len(x), blocks["ROWS"]),)
        _norm_forward[grid](dense, weight, bias, output, len(x), **ctx.constants, **blocks)
        ctx.save_for_backward(dense, weight)
        ctx.set_materialize_grads(False)
        return x, output

    @staticmethod
    def backward(ctx: Any, grad_skip: Tensor | None, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None, None]:
        x, weight = ctx.saved_tensors
        tokens, width = x.shape
        centres = ctx.constants["CENTRES"]
        blocks = _blocks(width, BACKWARD_BLOCKS)
        programs = min(BACKWARD_BLOCKS["PROGRAMS"], triton.cdiv(tokens, blocks["ROWS"]))
        grad_x = torch.empty_like(x)
        partial_sums = weight.new_empty(programs, 2 * width if centres else width)
        grad_skip = None if grad_skip is None else grad_skip.contiguous()
        tensors = x, weight, grad.contiguous(), grad_skip, grad_x, partial_sums
        _norm_backward[(programs,)](*tensors, tokens, **ctx.constants, **blocks)
        sums = column_sums(partial_sums)
        return grad_x, sums[:width], sums[width:] if centres else None, None, None


def _blocks(width: int, blocks: dict[str, int]) -> dict[str, int]:
    """A block is whole rows. Rows that are wider than usual get more warps."""
    padded = triton.next_power_of_2(width)
    warps = min(32, blocks["num_warps"] * max(1, padded // blocks["VALUES"]))
    return {"WIDTH": width, "PADDED": padded, "ROWS": max(1, blocks["VALUES"] // padded), "num_warps": warps}


@triton.jit
def _block(
    first_row: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets [ROWS, PADDED], and which of them exist."""
    rows = first_row + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED)[None, :]
    return rows.to(tl.int64) * WIDTH + columns, (rows < tokens) & (columns < WIDTH)


@triton.jit
def _normalised(
    x: tl.tensor, inside: tl.tensor, EPS: tl.constexpr, CENTRES: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows before the weight and the bias, and their scale [ROWS, 1]."""
    if CENTRES:
        x = tl.where(inside, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + EPS)
    return x * scale, scale


@triton.jit
def _norm_forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    CENTRES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    places, inside = _block(tl.program_id(0) * ROWS, tokens, WIDTH, PADDED, ROWS)
    columns = tl.arange(0, PADDED)
    y, _ = _normalised(tl.load(x + places, inside, 0.0).to(tl.float32), inside, EPS, CENTRES, WIDTH)
    y *= tl.load(weight + columns, columns < WIDTH)[None, :]
    if CENTRES:
        y += tl.load(bias + columns, columns < WIDTH)[None, :]
    tl.store(output + places, y, inside)


@triton.jit
def _norm_backward(
    x: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    grad_skip: tl.tensor,
    grad_x: tl.tensor,
    partial_sums: tl.tensor,
    tokens: tl.tensor,
    EPS: tl.constexpr,
    CENTRES: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0)[None, :]
    grad_weight = tl.zeros([ROWS, PADDED], tl.float32)
    grad_bias = tl.zeros([ROWS, PADDED], tl.float32)
    for first_row in range(tl.program_id(0) * ROWS, tokens, tl.num_programs(0) * ROWS):
        places, inside = _block(first_row, tokens, WIDTH, PADDED, ROWS)
        values = tl.load(x + places, inside, 0.0).to(tl.float32)
        g = tl.load(grad + places, inside, 0.0).to(tl.float32)
        total = tl.zeros_like(g) if grad_skip is None else tl.load(grad_skip + places, inside).to(tl.float32)
        y, scale = _normalised(values, inside, EPS, CENTRES, WIDTH)
        grad_weight += g * y
        grad_bias += g
        g *= gain
        projection = y * tl.sum(g * y, 1, keep_dims=True)
        if CENTRES:
            projection += tl.sum(g, 1, keep_dims=True)
        tl.store(grad_x + places, total + scale * (g - projection / WIDTH), inside)

    partial_sums += tl.program_id(0) * (2 * WIDTH if CENTRES else WIDTH)
    tl.store(partial_sums + columns, tl.sum(grad_weight, 0), columns < WIDTH)
    if CENTRES:
        tl.store(partial_sums + WIDTH + columns, tl.sum(grad_bias, 0), columns < WIDTH)
