"""LayerNorm and RMSNorm, in fewer or faster kernels than torch's own. Compiled code uses the plain forms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqloom.config import ModelConfig
from seqloom.model.kernels.linear import compute_dtype
from seqloom.model.kernels.switch import HasTritonKernel, is_eager_cpu
from seqloom.utils.private import layer_norm_gradients


class Norm(HasTritonKernel):
    """LayerNorm if it has a bias, and otherwise RMSNorm."""

    def __init__(self, width: int, eps: float, bias: bool) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def forward(self, x: Tensor, with_residual: bool = False) -> Any:
        """[tokens, d_model] -> the same.

        `with_residual` gives a pair: `x` for the residual connection, and the norm in the precision of matmuls.
        """
        dtype = compute_dtype(x.device, x.dtype) if with_residual else x.dtype
        if self.runs_triton:
            from seqloom.model.kernels.triton.norm import norm_with_residual

            x, normed = norm_with_residual(x, self.weight, self.bias, self.eps, dtype)
            return (x, normed) if with_residual else normed
        normed = self._plain(x.to(self.weight.dtype))
        return (x, normed.to(dtype)) if with_residual else normed

    def _plain(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, self.eps)
        if is_eager_cpu(x):
            return _RMSNorm.apply(x, self.weight, self.eps)
        return F.rms_norm(x, x.shape[-1:], self.weight, self.eps)


class NoNorm(nn.Module):
    """Stands where a layout has no norm."""

    def forward(self, x: Tensor, with_residual: bool = False) -> Any:
        return _with_cast(x, compute_dtype(x.device, x.dtype)) if with_residual else x


def make_norm(config: ModelConfig) -> Norm:
    if config.norm_type == "rms":
        return Norm(config.d_model, eps=1e-6, bias=False)
    return Norm(config.d_model, eps=1e-5, bias=True)


def _with_cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x`, and `x` in `dtype`."""
    if x.dtype == dtype or torch.compiler.is_compiling():
        return x, x.to(dtype)
    return _WithCast.apply(x, dtype)


class _WithCast(torch.autograd.Function):
    """A cast whose gradient is one addition of mixed types, where autograd would cast and then add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return x, x.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, cast_grad: Tensor) -> tuple[Tensor, None]:
        return grad + cast_grad, None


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
        grad_x, grad_weight = layer_norm_gradients(grad, x, torch.zeros_like(scale), scale, weight)
        return grad_x.add_((grad @ weight)[:, None] * scale / len(weight)), grad_weight, None
