"""The Transformer's blocks. Activations are flat: [tokens, d_model], with all sentences end to end."""

from typing import NamedTuple

from torch import Tensor, nn

from seqloom.config import ModelConfig
from seqloom.model.attention import Attend
from seqloom.model.dropout import Dropout
from seqloom.model.linear import Linear, project
from seqloom.model.norms import NoNorm, make_norm
from seqloom.model.positions import Rotation

# The function inside each `model.activation`.
_ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "swish": "silu",
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_tanh",
}


class KeyValue(NamedTuple):
    key: Tensor
    value: Tensor


class MultiHeadAttention(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_shape, width = (config.heads, config.head_dim), config.heads * config.head_dim
        self.query = Linear(config.d_model, width, config.bias)
        # Softmax would cancel a key's bias, and Adam would turn its gradient's rounding noise into steps.
        self.key = Linear(config.d_model, width, bias=False)
        self.value = Linear(config.d_model, width, config.bias)
        self.output = Linear(width, config.d_model, config.bias)

    @property
    def qkv(self) -> list[Linear]:
        return [self.query, self.key, self.value]

    def split_heads(self, x: Tensor) -> Tensor:
        """[tokens, heads * head_dim] -> [tokens, heads, head_dim]."""
        return x.unflatten(-1, self.head_shape)

    def forward(
        self, x: Tensor, attend: Attend, rotate: Rotation | None = None, memory: KeyValue | None = None
    ) -> Tensor:
        """[tokens, d_model] -> the same. Cross-attention to `memory`, or without one self-attention."""
        if memory is None:
            query, key, value = (self.split_heads(each) for each in project(x, self.qkv))
        else:
            query = self.split_heads(self.query(x))
            key, value = memory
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
        if self.gate is not None:
            gate, up = project(x, [self.gate, self.up])
            return self.down(self.dropout.after_activation(self.activation, gate, up))
        if self.activation == "relu" and not self.dropout.full_rate:
            return self.down(self.up(x, relu=True))
        return self.down(self.dropout.after_activation(self.activation, self.up(x)))


class Residual(nn.Module):
    """The skip connection around a sublayer, with its dropout and norms."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_norm = make_norm(config) if config.norm != "post" else NoNorm()
        self.output_norm = make_norm(config) if config.norm == "sandwich" else NoNorm()
        self.sum_norm = make_norm(config) if config.norm == "post" else NoNorm()
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, sublayer: nn.Module, *arguments: object) -> Tensor:
        """[tokens, d_model] -> the same."""
        x, sublayer_input = self.input_norm(x, with_skip=True)
        output = sublayer(sublayer_input, *arguments)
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
        """[target tokens, d_model] -> the same. `memory` has the source's keys and values for this layer."""
        x = self.self_residual(x, self.self_attention, attend_past, rotate)
        x = self.cross_residual(x, self.cross_attention, attend_source, None, memory)
        return self.feed_residual(x, self.feed_forward)
