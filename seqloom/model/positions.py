"""How a token's place in its sentence reaches the model."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from seqloom.config import ModelConfig
from seqloom.model.kernels.switch import HasTritonKernel
from seqloom.model.linear import Embedding, compute_dtype


class Rotation(NamedTuple):
    """Rotary positions: turns features i and i + head_dim / 2 of each head by the token's angle."""

    cos: Tensor  # [tokens, 1, head_dim]
    sin: Tensor  # [tokens, 1, head_dim], the first half negated
    triton: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        """[tokens, heads, head_dim] -> the same."""
        if self.triton and not torch.compiler.is_compiling():
            from seqloom.model.kernels.triton.rotary import rotate

            return rotate(x, self.cos, self.sin)
        partners = x.roll(x.shape[-1] // 2, dims=-1)
        return torch.addcmul(x * self.cos.to(x.dtype), partners, self.sin.to(x.dtype))


class RelativeBias(Embedding):
    """What each head adds to a score, by the key's distance. Far ones share buckets (Raffel et al. 2020)."""

    def __init__(self, config: ModelConfig, causal: bool) -> None:
        super().__init__(config.relative_buckets, config.heads)
        self.causal, self.farthest = causal, config.relative_distance

    def forward(self, offsets: Tensor) -> Tensor:
        """The key's position less the query's [...] -> [heads, ...]."""
        buckets = self.num_embeddings if self.causal else self.num_embeddings // 2  # for one direction
        distances, near = (-offsets).clamp(min=0) if self.causal else offsets.abs(), buckets // 2
        far = (distances.clamp(min=near) / near).log() / math.log(self.farthest / near) * (buckets - near)
        bucket = torch.where(distances < near, distances, (near + far.long()).clamp(max=buckets - 1))
        return super().forward(bucket if self.causal else bucket + buckets * (offsets > 0)).movedim(-1, 0)


class PositionalEncoding(HasTritonKernel):
    def __init__(self, config: ModelConfig, max_length: int, causal: bool = False) -> None:
        super().__init__()
        self.rotary = config.positions == "rotary"
        self.width = config.head_dim if self.rotary else config.d_model
        self.table = Embedding(max_length, config.d_model) if config.positions == "learned" else None
        self.relative = RelativeBias(config, causal) if config.positions == "relative" else None

    def forward(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        """x [tokens, d_model], positions [tokens] -> x with positions added, or with its rotation."""
        if self.relative is not None:  # attention applies it
            return x, None
        if self.table is not None:
            return x + self.table(positions), None
        table = sinusoids(positions, self.width, x.dtype)
        if self.rotary:
            sin, cos = table[:, None].to(compute_dtype(x.device, x.dtype)).chunk(2, -1)  # once, for all layers
            return x, Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), self.runs_triton)
        return x + table, None


def sinusoids(positions: Tensor, width: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """[tokens] -> [tokens, width]. All sines come first, as in Marian and Pegasus."""
    frequencies = 10000.0 ** (torch.arange(0, width, 2, device=positions.device, dtype=dtype) / -width)
    angles = positions[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], -1)
