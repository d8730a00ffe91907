"""Linear layers in mixed precision: one cast of the weights to an update, and one matmul for layers with one input.

The parameters stay as they are, in fp32 and under their own names. So optimizers, checkpoints, DDP and ZeRO see no
difference.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqloom.device import backend_of
from seqloom.utils.private import addmm_relu, foreach_copy, relu_gradient


@dataclass(frozen=True, eq=False)
class FusedWeights:
    """A 16-bit copy of the weights of some linear layers, one after another."""

    weight: Tensor  # [all their outputs, inputs]
    bias: Tensor | None  # [all their outputs], and zero for a layer that has none
    has_epilogues: bool  # cuBLAS can apply ReLU to a matmul's result, or write it in fp32, within the same kernel


class WeightCasts:
    """Gives the first layer of each group its `FusedWeights`, and keeps them current."""

    def __init__(self, groups: Sequence[Sequence[nn.Linear]], dtype: torch.dtype) -> None:
        self._parameters: list[Tensor] = []
        self._copies: list[Tensor] = []
        for layers in groups:
            first = layers[0]
            sizes = [layer.out_features for layer in layers]
            device = first.weight.device
            weight = torch.zeros(sum(sizes), first.in_features, dtype=dtype, device=device)
            bias = torch.zeros(sum(sizes), dtype=dtype, device=device)
            for layer, weight_part, bias_part in zip(layers, weight.split(sizes), bias.split(sizes), strict=True):
                self._parameters.append(layer.weight)
                self._copies.append(weight_part)
                if layer.bias is not None:
                    self._parameters.append(layer.bias)
                    self._copies.append(bias_part)
            has_bias = any(layer.bias is not None for layer in layers)
            has_epilogues = backend_of(device).is_nvidia_ampere_or_newer(device)
            first.fused = FusedWeights(weight, bias if has_bias else None, has_epilogues)  # type: ignore[assignment]

    @torch.no_grad()
    def refresh(self) -> None:
        """Call this after the weights change, and before the next forward pass."""
        if self._copies:
            foreach_copy(self._copies, self._parameters)


def fused_linear(
    x: Tensor, fused: FusedWeights, layers: Sequence[nn.Linear], relu: bool = False, triton: bool = False
) -> Tensor:
    """[tokens, inputs] -> [tokens, the outputs of all `layers`]."""
    parameters = [each for layer in layers for each in (layer.weight, layer.bias)]
    has_epilogues = fused.has_epilogues and not torch.compiler.is_compiling()  # the compiler has its own
    options = _Options(
        sizes=[layer.out_features for layer in layers], relu=relu, has_epilogues=has_epilogues, triton=triton
    )
    return _FusedLinear.apply(x.to(fused.weight.dtype), fused.weight, fused.bias, options, *parameters)


def split_columns(x: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """`x.split(sizes, -1)`. Gradients that a kernel has written side by side are not copied again."""
    return _SplitColumns.apply(x, sizes)


class _SplitColumns(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: list[int]) -> tuple[Tensor, ...]:
        return x.split(sizes, -1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        first = grads[0]
        width = sum(each.shape[1] for each in grads)
        address = first.data_ptr()
        for each in grads:
            if each.stride() != (width, 1) or each.data_ptr() != address:
                return torch.cat(grads, 1), None
            address += each.shape[1] * each.element_size()
        return first.as_strided((len(first), width), (width, 1)), None


@dataclass(frozen=True)
class _Options:
    sizes: list[int]
    relu: bool
    has_epilogues: bool
    triton: bool


class _FusedLinear(torch.autograd.Function):
    """Computes with the 16-bit copy, and gives the gradient to the fp32 parameters: each layer's weight and bias."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: _Options, *parameters: Any
    ) -> Tensor:
        if options.relu and options.has_epilogues and bias is not None:
            output = addmm_relu(bias, x, weight.T)
        else:
            output = torch.mm(x, weight.T) if bias is None else torch.addmm(bias, x, weight.T)
            output = output.relu_() if options.relu else output
        ctx.options = options
        ctx.learns = [each is not None and each.requires_grad for each in parameters]
        ctx.save_for_backward(x if any(ctx.learns[::2]) else None, weight, output if options.relu else None)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, output = ctx.saved_tensors
        options = ctx.options
        if options.relu:
            grad = relu_gradient(grad, output)
        grads: list[Tensor | None] = [None] * len(ctx.learns)
        if any(ctx.learns[::2]):
            whole = torch.mm(grad.T, x, out_dtype=torch.float32) if options.has_epilogues else torch.mm(grad.T, x)
            grads[::2] = whole.float().split(options.sizes)
        if any(ctx.learns[1::2]):
            grads[1::2] = _bias_gradient(grad, options.triton).split(options.sizes)
        grad_x = torch.mm(grad, weight) if ctx.needs_input_grad[0] else None
        wanted = [each if learns else None for each, learns in zip(grads, ctx.learns, strict=True)]
        return grad_x, None, None, None, *wanted


def _bias_gradient(grad: Tensor, triton: bool) -> Tensor:
    if triton:
        from seqloom.model.kernels.triton.sums import column_sums

        return column_sums(grad)
    if backend_of(grad.device).is_accelerator:
        return grad.sum(0, dtype=torch.float32)
    return grad.sum(0).float()  # asked for an fp32 sum, a CPU would first copy the whole gradient to fp32
