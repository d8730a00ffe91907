"""Turns on a model's faster training paths, once it is on its device. Its parameters stay as they are."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from seqloom.model.kernels.fused_linear import WeightCasts
from seqloom.model.kernels.linear import Linear
from seqloom.model.kernels.switch import HasTritonKernel
from seqloom.model.layers import DecoderLayer, EncoderLayer, FeedForward
from seqloom.model.loss import smoothed_cross_entropy
from seqloom.model.network import Network, call_layer
from seqloom.model.positions import Rotation
from seqloom.model.transformer import Transformer
from seqloom.utils.private import without_duck_sizing


def fuse_linears(model: Network, dtype: torch.dtype) -> WeightCasts:
    """For mixed precision: linear layers with one input share a matmul. The caller must refresh the casts."""
    # These are the groups that the forward pass hands to `project`.
    groups = [model.cross_kv] if isinstance(model, Transformer) else []
    for module in model.modules():
        if isinstance(module, EncoderLayer | DecoderLayer):
            groups.append(module.self_attention.qkv)
        if isinstance(module, FeedForward) and module.gate is not None:
            groups.append([module.gate, module.up])
    grouped = {layer for group in groups for layer in group}
    alone = [[module] for module in model.modules() if isinstance(module, Linear) and module not in grouped]
    return WeightCasts([*groups, *alone], dtype)


def compile_layers(model: Network, **options: Any) -> None:
    """Runs each layer through torch.compile in training. All layers of a kind, and all shapes, share a compilation."""
    compiled = without_duck_sizing(torch.compile(call_layer, dynamic=True, **options))
    for stack in model.stacks:
        stack.call_training_layer = compiled
    _put_dropout_rates_on(model.output_weight.device, model)


def use_triton(model: Network, device: torch.device, dtype: torch.dtype) -> None:
    """Trains with the Triton kernels. `device` is given, since offloaded weights lie elsewhere between their uses."""
    for module in model.modules():
        if isinstance(module, HasTritonKernel):
            module.triton = True
    for stack in model.stacks:
        stack.positions.training_rotation = TritonRotation
        if dtype == torch.bfloat16:  # fp16 lacks the range for the residual stream
            stack.residual_dtype = dtype
    model.loss_function = partial(smoothed_cross_entropy, triton=True)
    _put_dropout_rates_on(device, model)


class TritonRotation(Rotation):
    """RoPE in one kernel."""

    def __call__(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return Rotation.__call__(self, x)
        from seqloom.model.kernels.triton.rotary import rotate

        return rotate(x, self.cos, self.sin)


def _put_dropout_rates_on(device: torch.device, model: Network) -> None:
    for dropout in model.dropouts():
        dropout.rate_on_device = torch.full((), dropout.p, device=device)
