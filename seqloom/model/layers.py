"""The Transformer's blocks. Activations are flat: [tokens, d_model], with all sentences end to end."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqloom.config import ModelConfig
from seqloom.model.attention import Attend
from seqloom.model.linear import Linear
from seqloom.model.pointwise import Dropout, RMSNorm
from seqloom.model.positions import Rotation

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "swish": F.silu,
    "swiglu": F.silu,
    "geglu": F.gelu,
    "geglu_tanh": partial(F.gelu, approximate="tanh"),
}


class KeyValue(NamedTuple):
    key: Tensor
    value: Tensor


def make_norm(config: ModelConfig) -> nn.Module:
    return RMSNorm(config.d_model, eps=1e-6) if config.norm_type == "rms" else nn.LayerNorm(config.d_model)


def in_compute_precision(x: Tensor) -> Tensor:
    """Cast once for all the projections of `x`. Autocast would make and keep a copy for each."""
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class MultiHeadAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_shape, width = (config.heads, config.head_dim), config.heads * config.head_dim
        self.query = Linear(config.d_model, width, config.bias)
        # Softmax would cancel a key's bias, and Adam would turn its gradient's rounding noise into steps.
        self.key = Linear(config.d_model, width, bias=False)
        self.value = Linear(config.d_model, width, config.bias)
        self.output = Linear(width, config.d_model, config.bias)

    def remember(self, context: Tensor) -> KeyValue:
        """[tokens, d_model] -> keys and values, each [tokens, heads, head_dim]."""
        return KeyValue(*(project(context).unflatten(-1, self.head_shape) for project in (self.key, self.value)))

    def forward(
        self, x: Tensor, attend: Attend, rotate: Rotation | None = None, memory: KeyValue | None = None
    ) -> Tensor:
        """[tokens, d_model] -> the same. Attends to `memory`, or without one to `x` itself."""
        query = self.query(x).unflatten(-1, self.head_shape)
        key, value = memory or self.remember(x)
        if rotate:
            query, key = rotate(query), rotate(key)
        return self.output(attend(query, key, value).flatten(1))


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.activation]
        self.gate = Linear(config.d_model, config.d_ff, config.bias) if config.gated else None
        self.up = Linear(config.d_model, config.d_ff, config.bias)
        self.dropout = Dropout(config.ff_dropout)
        self.down = Linear(config.d_ff, config.d_model, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, d_model] -> [tokens, d_ff] -> [tokens, d_model]."""
        hidden = self.up(x)
        if self.activation is F.relu:  # it commutes with dropout, and in this order one tensor fewer is kept
            return self.down(self.dropout(hidden).relu_())
        hidden = self.activation(hidden) if self.gate is None else self.activation(self.gate(x)) * hidden
        return self.down(self.dropout(hidden))


class Residual(nn.Module):
    """The skip connection around a sublayer, with its dropout and norms."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_norm = make_norm(config) if config.norm != "post" else nn.Identity()
        self.output_norm = make_norm(config) if config.norm == "sandwich" else nn.Identity()
        self.sum_norm = make_norm(config) if config.norm == "post" else nn.Identity()
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, sublayer: nn.Module, *arguments: object) -> Tensor:
        """[tokens, d_model] -> the same."""
        output = sublayer(in_compute_precision(self.input_norm(x)), *arguments)
        return self.sum_norm(self.dropout(self.output_norm(output), onto=x))


class EncoderLayer(nn.Module):
    """Under a causal mask, it is also the layer of a decoder that has no source."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention, self.self_residual = MultiHeadAttention(config), Residual(config)
        self.feed_forward, self.feed_residual = FeedForward(config), Residual(config)

    def forward(self, x: Tensor, attend: Attend, rotate: Rotation | None) -> Tensor:
        """[source tokens, d_model] -> the same."""
        x = self.self_residual(x, self.self_attention, attend, rotate)
        return self.feed_residual(x, self.feed_forward)


class DecoderLayer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention, self.self_residual = MultiHeadAttention(config), Residual(config)
        self.cross_attention, self.cross_residual = MultiHeadAttention(config), Residual(config)
        self.feed_forward, self.feed_residual = FeedForward(config), Residual(config)

    def forward(
        self, x: Tensor, attend_past: Attend, rotate: Rotation | None, attend_source: Attend, memory: KeyValue
    ) -> Tensor:
        """[target tokens, d_model] -> the same. `memory` is the source as this layer remembers it."""
        x = self.self_residual(x, self.self_attention, attend_past, rotate)
        x = self.cross_residual(x, self.cross_attention, attend_source, None, memory)
        return self.feed_residual(x, self.feed_forward)
