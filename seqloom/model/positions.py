"""How a token's place in its sentence reaches the model."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqloom.config import ModelConfig


class Rotation(NamedTuple):
    """Rotary positions: turns features i and i + head_dim / 2 of each head by the token's angle."""

    cos: Tensor  # [tokens, 1, head_dim]
    sin: Tensor  # [tokens, 1, head_dim], the first half negated

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, heads, head_dim] -> the same."""
        partners = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * self.cos.to(x.dtype), partners, self.sin.to(x.dtype))


class PositionalEncoding(nn.Module):
    def __init__(self, config: ModelConfig, max_length: int) -> None:
        super().__init__()
        self.rotary = config.positions == "rotary"
        self.width = config.head_dim if self.rotary else config.d_model
        self.table = nn.Embedding(max_length, config.d_model) if config.positions == "learned" else None

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        """x [tokens, d_model], positions [tokens] -> x with positions added, or with its rotation."""
        if self.table is not None:
            return x + self.table(positions), None
        frequencies = 10000.0 ** (torch.arange(0, self.width, 2, device=x.device, dtype=x.dtype) / -self.width)
        angles = positions[:, None] * frequencies  # [tokens, width / 2]
        sin, cos = angles.sin(), angles.cos()
        if self.rotary:
            return x, Rotation(torch.cat([cos, cos], -1)[:, None], torch.cat([-sin, sin], -1)[:, None])
        return x + torch.cat([sin, cos], -1), None  # all sines first, as in Marian and Pegasus
