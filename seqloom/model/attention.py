"""Multi-head attention (Vaswani et al. 2017, section 3.2)."""

from typing import NamedTuple, Protocol

from torch import Tensor, nn

from seqloom.config import ModelConfig
from seqloom.model.kernels.linear import Linear, project
from seqloom.model.positions import Rotation


class Attend(Protocol):
    """Computes softmax(q k' / sqrt(head_dim)) v over the keys that each query may see.

    It alone knows the masks. In training it keeps each token within its sentence, and in decoding it reads the KV
    cache. So the same layers serve both. All tensors are [tokens, heads, head_dim].
    """

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor: ...


class KeyValue(NamedTuple):
    key: Tensor
    value: Tensor


class MultiHeadAttention(nn.Module):
    """Self-attention, or cross-attention to the encoder's keys and values."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_shape = config.heads, config.head_dim
        width = config.heads * config.head_dim
        self.query = Linear(config.d_model, width, config.bias)
        # Softmax would cancel a key's bias, and Adam would turn its gradient's rounding noise into steps.
        self.key = Linear(config.d_model, width, bias=False)
        self.value = Linear(config.d_model, width, config.bias)
        self.output = Linear(width, config.d_model, config.bias)

    def forward(
        self, x: Tensor, attend: Attend, rotate: Rotation | None = None, memory: KeyValue | None = None
    ) -> Tensor:
        """[tokens, d_model] -> [tokens, d_model]. With a `memory`, it is cross-attention."""
        if memory is None:
            query, key, value = (self.split_heads(each) for each in project(x, self.qkv))
        else:
            query = self.split_heads(self.query(x))
            key, value = memory
        if rotate:
            query = rotate(query)
            key = rotate(key)
        attended = attend(query, key, value)  # [tokens, heads, head_dim]
        return self.output(attended.flatten(1))

    @property
    def qkv(self) -> list[Linear]:
        return [self.query, self.key, self.value]

    def split_heads(self, x: Tensor) -> Tensor:
        """[tokens, heads * head_dim] -> [tokens, heads, head_dim]."""
        return x.unflatten(-1, self.head_shape)
