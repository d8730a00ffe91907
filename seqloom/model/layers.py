"""The encoder layer and the decoder layer. Activations are [tokens, d_model], with all sentences end to end."""

from torch import Tensor, nn

from seqloom.config import ModelConfig
from seqloom.model.attention import Attend, KeyValue, MultiHeadAttention
from seqloom.model.kernels.dropout import Dropout, feed_forward_hidden
from seqloom.model.kernels.linear import Linear
from seqloom.model.kernels.norm import NoNorm, make_norm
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


class FeedForward(nn.Module):
    """down(dropout(activation(up(x)))). If it is gated, down(dropout(activation(gate(x)) * up(x)))."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[config.activation]
        self.gate = Linear(config.d_model, config.d_ff, config.bias) if config.gated else None
        self.up = Linear(config.d_model, config.d_ff, config.bias)
        self.dropout = Dropout(config.ff_dropout)
        self.down = Linear(config.d_ff, config.d_model, config.bias)

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, d_model] -> [tokens, d_model]."""
        hidden = feed_forward_hidden(x, self.up, self.gate, self.activation, self.dropout)  # [tokens, d_ff]
        return self.down(hidden)


class Residual(nn.Module):
    """The residual connection around a sublayer, with its dropout and norms.

    pre-norm:  x + dropout(sublayer(norm(x)))
    post-norm: norm(x + dropout(sublayer(x)))
    sandwich:  x + dropout(norm(sublayer(norm(x))))
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.input_norm = make_norm(config) if config.norm != "post" else NoNorm()
        self.output_norm = make_norm(config) if config.norm == "sandwich" else NoNorm()
        self.sum_norm = make_norm(config) if config.norm == "post" else NoNorm()
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, sublayer: nn.Module, *arguments: object) -> Tensor:
        """[tokens, d_model] -> [tokens, d_model]."""
        residual, sublayer_input = self.input_norm(x, with_residual=True)
        output = sublayer(sublayer_input, *arguments)
        output = self.output_norm(output)
        x = self.dropout(output, residual=residual)
        return self.sum_norm(x)


class EncoderLayer(nn.Module):
    """Self-attention, then feed-forward. Under a causal mask, it is also a decoder-only model's layer."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_residual = Residual(config)
        self.feed_forward = FeedForward(config)
        self.feed_residual = Residual(config)

    def forward(self, x: Tensor, attend: Attend, rotate: Rotation | None) -> Tensor:
        """[source tokens, d_model] -> [source tokens, d_model]."""
        x = self.self_residual(x, self.self_attention, attend, rotate)
        return self.feed_residual(x, self.feed_forward)


class DecoderLayer(nn.Module):
    """Causal self-attention, cross-attention to the source, then feed-forward."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.self_attention = MultiHeadAttention(config)
        self.self_residual = Residual(config)
        self.cross_attention = MultiHeadAttention(config)
        self.cross_residual = Residual(config)
        self.feed_forward = FeedForward(config)
        self.feed_residual = Residual(config)

    def forward(
        self, x: Tensor, attend_past: Attend, rotate: Rotation | None, attend_source: Attend, memory: KeyValue
    ) -> Tensor:
        """[target tokens, d_model] -> [target tokens, d_model]. `memory` has the source's keys and values."""
        x = self.self_residual(x, self.self_attention, attend_past, rotate)
        x = self.cross_residual(x, self.cross_attention, attend_source, None, memory)
        return self.feed_residual(x, self.feed_forward)
