"""Positional encodings: sinusoidal, learned, rotary (RoPE) and T5's relative bias."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from seqloom.config import ModelConfig
from seqloom.model.kernels.linear import Embedding, compute_dtype


class Rotation(NamedTuple):
    """RoPE (Su et al. 2021): turns features i and i + head_dim / 2 of each head by the token's angle."""

    cos: Tensor  # [tokens, 1, head_dim]
    sin: Tensor  # [tokens, 1, head_dim], with the first half negated

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, heads, head_dim] -> [tokens, heads, head_dim]."""
        swapped_halves = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * self.cos.to(x.dtype), swapped_halves, self.sin.to(x.dtype))


class RelativeBias(Embedding):
    """What each head adds to an attention score, by the key's distance (Raffel et al. 2020)."""

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__(config.relative_buckets, config.heads)
        self.causal = causal
        self.max_distance = config.relative_distance

    def forward(self, offsets: Tensor) -> Tensor:
        """The key's position minus the query's, [...] -> [heads, ...]."""
        if self.causal:
            buckets = self.num_embeddings
            distances = (-offsets).clamp(min=0)
        else:
            buckets = self.num_embeddings // 2  # for each direction
            distances = offsets.abs()

        # Near distances have a bucket each. Far ones share buckets that widen logarithmically.
        near = buckets // 2
        far = (distances.clamp(min=near) / near).log() / math.log(self.max_distance / near) * (buckets - near)
        bucket = torch.where(distances < near, distances, (near + far.long()).clamp(max=buckets - 1))
        if not self.causal:
            bucket = bucket + buckets * (offsets > 0)
        return super().forward(bucket).movedim(-1, 0)


class PositionalEncoding(nn.Module):
    """Tells the model each token's position, in the way that `model.positions` names."""

    training_rotation: type[Rotation] = Rotation  # an equivalent may be put here

    def __init__(self, config: ModelConfig, max_length: int, causal: bool = False) -> None:
        super().__init__()
        self.rotary = config.positions == "rotary"
        self.width = config.head_dim if self.rotary else config.d_model
        self.table = Embedding(max_length, config.d_model) if config.positions == "learned" else None
        self.relative = RelativeBias(config, causal) if config.positions == "relative" else None

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        """x [tokens, d_model], positions [tokens] -> x with positions added, and RoPE's rotation if there is one."""
        if self.relative is not None:  # attention applies it
            return x, None
        if self.table is not None:
            return x + self.table(positions), None
        table = sinusoids(positions, self.width, x.dtype)
        if not self.rotary:
            return x + table, None
        sin, cos = table[:, None].to(compute_dtype(x.device, x.dtype)).chunk(2, -1)  # once, for all layers
        rotation = self.training_rotation if self.training else Rotation
        return x, rotation(cos=torch.cat([cos, cos], -1), sin=torch.cat([-sin, sin], -1))


def sinusoids(positions: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """[tokens] -> [tokens, width]. All sines come first, as in Marian and Pegasus."""
    frequencies = 10000.0 ** (torch.arange(0, width, 2, device=positions.device, dtype=dtype) / -width)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)
