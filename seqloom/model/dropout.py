"""Dropout, with the activation before it or the skip connection after it. Compiled code uses the plain forms."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqloom.device import scalar_zero
from seqloom.model.kernels.switch import HasTritonKernel, is_eager_cpu

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


class Dropout(nn.Dropout, HasTritonKernel):
    def __init__(self, p: float) -> None:
        super().__init__(p)
        self.full_rate = p
        self.live_rate: Tensor | None = None  # `p` on the device, so that a new rate needs no new kernel or graph

    def forward(self, x: Tensor, onto: Tensor | None = None) -> Tensor:
        """`x` with dropout, plus `onto`."""
        if self.runs_triton and self.full_rate:
            from seqloom.model.kernels.triton.dropout import fused_dropout

            return fused_dropout(x, self.live_rate, onto=onto)
        is_compiling = torch.compiler.is_compiling()
        if self.training and not is_compiling and self.p:
            if is_eager_cpu(x):
                return _Masked.apply(x, onto, *_draw_mask(x, self.p))
            if onto is not None and onto.dtype != x.dtype:
                return _DropoutOntoFp32.apply(x, onto, self.p)
        if self.training and is_compiling and self.live_rate is not None:
            x = (x * (torch.rand(x.shape, device=x.device) >= self.live_rate) / (1 - self.live_rate)).to(x.dtype)
        else:
            x = super().forward(x)
        return x if onto is None else onto + x

    def after_activation(self, activation: str, x: Tensor, factor: Tensor | None = None) -> Tensor:
        """dropout(activation(x) * factor). It may overwrite `x`."""
        if self.runs_triton:
            from seqloom.model.kernels.triton.dropout import fused_dropout

            return fused_dropout(x, self.live_rate, activation, factor)
        if factor is not None:
            return self(_ACTIVATIONS[activation](x) * factor)
        if activation == "relu":  # it commutes with dropout, and in this order one tensor fewer is kept
            return self(x).relu_()
        return self(_ACTIVATIONS[activation](x))

    def set_share(self, share: float) -> None:
        self.p = share * self.full_rate
        if self.live_rate is not None:
            self.live_rate.fill_(self.p)


class _DropoutOntoFp32(torch.autograd.Function):
    """onto + dropout(x) on a GPU, for 16-bit `x`. One kernel masks the gradient and casts it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, onto: Tensor, rate: float) -> Tensor:
        dropped, keep = torch.native_dropout(x, rate, True)
        ctx.save_for_backward(keep)
        ctx.scale, ctx.dtype = 1 / (1 - rate), x.dtype
        return onto + dropped

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        [keep] = ctx.saved_tensors
        masked = torch.empty_like(grad, dtype=ctx.dtype)
        return torch.addcmul(scalar_zero(grad.device), grad, keep, value=ctx.scale, out=masked), grad, None


def dropped_out(x: Tensor, rate: float) -> Tensor:
    """On the CPU, for a caller that takes its own gradient."""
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
    """onto + x * keep * scale, keeping a byte for each value."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, onto: Tensor | None, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale, ctx.added = scale, onto is not None
        return _add_masked(x.new_zeros(()) if onto is None else onto, x, keep, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        masked = _add_masked(grad.new_zeros(()), grad, ctx.saved_tensors[0], ctx.scale)
        return masked, grad if ctx.added else None, None, None


def _add_masked(onto: Tensor, x: Tensor, keep: Tensor, scale: float) -> Tensor:
    mask = keep.to(onto.dtype)
    return torch.addcmul(onto, x, mask, value=scale, out=mask)
