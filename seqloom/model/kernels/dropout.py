"""Dropout, fused with the activation before it or the residual sum after it. Compiled code uses the plain forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqloom.device import scalar_zero
from seqloom.model.kernels.linear import Linear, project
from seqloom.model.kernels.switch import HasTritonKernel, is_eager_cpu

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Dropout(nn.Dropout, HasTritonKernel):
    """`nn.Dropout`, whose rate can be scaled during a run."""

    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.full_rate = p
        self.rate_on_device: Tensor | None = None  # so that a new rate needs no new kernel or graph

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """dropout(x) + residual."""
        if self.runs_triton and self.full_rate:
            from seqloom.model.kernels.triton.dropout import fused_dropout

            return fused_dropout(x, self.rate_on_device, residual=residual)
        is_compiling = torch.compiler.is_compiling()
        if self.training and not is_compiling and self.p:
            if is_eager_cpu(x):
                return _Masked.apply(x, residual, *_draw_mask(x, self.p))
            if residual is not None and residual.dtype != x.dtype:
                return _DropoutPlusFp32Residual.apply(x, residual, self.p)
        if self.training and is_compiling and self.rate_on_device is not None:
            x = (x * (torch.rand(x.shape, device=x.device) >= self.rate_on_device) / (1 - self.rate_on_device)).to(
                x.dtype
            )
        else:
            x = super().forward(x)
        return x if residual is None else residual + x

    def after_activation(self, activation: str, x: Tensor, factor: Tensor | None = None) -> Tensor:
        """dropout(activation(x) * factor). It may overwrite `x`."""
        if self.runs_triton:
            from seqloom.model.kernels.triton.dropout import fused_dropout

            return fused_dropout(x, self.rate_on_device, activation, factor)
        if factor is not None:
            return self(_ACTIVATIONS[activation](x) * factor)
        if activation == "relu":  # it commutes with dropout, and in this order one tensor fewer is kept
            return self(x).relu_()
        return self(_ACTIVATIONS[activation](x))

    def set_scale(self, scale: float) -> None:
        self.p = scale * self.full_rate
        if self.rate_on_device is not None:
            self.rate_on_device.fill_(self.p)


def feed_forward_hidden(x: Tensor, up: Linear, gate: Linear | None, activation: str, dropout: Dropout) -> Tensor:
    """dropout(activation(up(x))), or with a gate dropout(activation(gate(x)) * up(x))."""
    if gate is not None:
        return dropout.after_activation(activation, *project(x, [gate, up]))
    if activation == "relu" and not dropout.full_rate:
        return up(x, relu=True)
    return dropout.after_activation(activation, up(x))


class _DropoutPlusFp32Residual(torch.autograd.Function):
    """residual + dropout(x) on a GPU, for 16-bit `x`. One kernel masks the gradient and casts it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor, rate: float) -> Tensor:
        dropped, keep = torch.native_dropout(x, rate, True)
        ctx.save_for_backward(keep)
        ctx.scale = 1 / (1 - rate)
        ctx.dtype = x.dtype
        return residual + dropped

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        [keep] = ctx.saved_tensors
        masked = torch.empty_like(grad, dtype=ctx.dtype)
        return torch.addcmul(scalar_zero(grad.device), grad, keep, value=ctx.scale, out=masked), grad, None


def dropped_out(x: Tensor, rate: float) -> Tensor:
    """Dropout on the CPU, for a caller that takes its own gradient."""
    return _add_masked(x.new_zeros(()), x, *_draw_mask(x, rate))


def _draw_mask(x: Tensor, rate: float) -> tuple[Tensor, float]:
    """A byte for each value, 1 to keep it, and the scale that keeps the mean.

    Each random word gives eight draws, where torch draws one number at a time. A byte gives rates in 256ths, so each
    mask takes one of the two next to `rate`, at random, and on average the rate is right.
    """
    seed = int(torch.randint(2**62, ()))  # so torch's generator still decides the mask
    words = np.random.SFC64(seed).random_raw(x.numel() // 8 + 2)
    dropped = min(255, int(256 * rate + words[-1] / 2**64))
    keep = torch.from_numpy((words.view(np.uint8)[: x.numel()] >= dropped).view(np.uint8)).view(x.shape)
    return keep, 256 / (256 - dropped)


class _Masked(torch.autograd.Function):
    """residual + x * keep * scale, keeping a byte for each value."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        ctx.has_residual = residual is not None
        return _add_masked(x.new_zeros(()) if residual is None else residual, x, keep, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        masked = _add_masked(grad.new_zeros(()), grad, ctx.saved_tensors[0], ctx.scale)
        return masked, grad if ctx.has_residual else None, None, None


def _add_masked(residual: Tensor, x: Tensor, keep: Tensor, scale: float) -> Tensor:
    mask = keep.to(residual.dtype)
    return torch.addcmul(residual, x, mask, value=scale, out=mask)
