"""Dropout and RMSNorm, which torch runs slowly on the CPU. Elsewhere they are torch's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        """Cuts four 16-bit draws from each random word, where torch draws one number at a time."""
        if not (self.training and self.p and _is_eager_cpu(x)):
            return super().forward(x)
        seed = int(torch.randint(2**62, ()))  # so torch's generator still decides the mask
        draws = np.random.SFC64(seed).random_raw(x.numel() // 4 + 1).view(np.uint16)[: x.numel()]
        keep = torch.from_numpy((draws >= int(self.p * 2**16)).view(np.uint8)).view(x.shape)
        return (x * keep.to(x.dtype)).mul_(1 / (1 - self.p))


class RMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        """[tokens, d_model] -> the same, in the weight's precision."""
        x = x.to(self.weight.dtype)
        return _RMSNorm.apply(x, self.weight, self.eps) if _is_eager_cpu(x) else super().forward(x)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # LayerNorm's fused kernel with a mean of zero is right but for the term that centring adds.
        x, weight, scale = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, (True, True, False)
        )
        return grad_x.add_((grad @ weight)[:, None] * scale / len(weight)), grad_weight, None
