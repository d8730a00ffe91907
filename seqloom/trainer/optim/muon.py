"""Muon (Jordan et al. 2024): Nesterov momentum, orthogonalised. torch's and DeepSpeed's fail under ZeRO."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from seqloom.trainer.optim.base import Shard, UpdateRule
from seqloom.utils.iteration import chunked
from seqloom.utils.private import foreach_add, foreach_copy, foreach_lerp, foreach_mul

_MOMENTUM = 0.95
_VALUES_AT_ONCE = 2**26
_NEWTON_SCHULZ_COEFFICIENTS = 3.4445, -4.7750, 2.0315
_NEWTON_SCHULZ_STEPS = 5
_ADAM_RMS = 0.2  # the update is scaled to Adam's, so that one learning rate suits both (Liu et al. 2025)


class Muon(UpdateRule):
    state_names = ("momentum",)

    def step(self, shards: Sequence[Shard], lr: Tensor, divisor: Tensor, is_finite: Tensor) -> None:
        lr = lr * self.setup.config.muon_scale
        by_shape = defaultdict(list)
        for shard in shards:
            by_shape[shard.shape].append(shard)
        for shape, group in by_shape.items():
            for some in chunked(group, max(1, _VALUES_AT_ONCE // shape.numel())):
                self._step_matrices(some, lr, divisor, is_finite)

    def _step_matrices(self, shards: list[Shard], lr: Tensor, divisor: Tensor, is_finite: Tensor) -> None:
        """Steps matrices of one shape. Momentum needs only a rank's own shard, but orthogonalising the whole matrix."""
        ranks = self.setup.ranks
        shape = shards[0].shape
        weights = [shard.weight for shard in shards]
        momenta = [self.state[shard]["momentum"] for shard in shards]

        # One buffer holds the gradients, then the Nesterov directions, and last the changes of the weights.
        buffer = torch.cat([shard.grad.view(-1) for shard in shards])
        buffer.div_(divisor).nan_to_num_(0, 0, 0)  # all zero, if the divisor is not finite
        sizes = [shard.size for shard in shards]
        parts = [part.view_as(weight) for part, weight in zip(buffer.split(sizes), weights, strict=True)]
        foreach_mul(momenta, torch.where(is_finite, _MOMENTUM, 1.0))
        foreach_add(momenta, parts, alpha=1 - _MOMENTUM)
        foreach_lerp(parts, momenta, _MOMENTUM)

        dtype = torch.float32 if self.setup.dtype == torch.float16 else self.setup.dtype  # fp16 lacks the range
        directions = torch.zeros(len(shards), *shape, dtype=dtype, device=ranks.device)
        foreach_copy([shard.slice_of(matrix) for shard, matrix in zip(shards, directions, strict=True)], parts)
        if self.setup.is_sharded:
            ranks.all_reduce_sum(directions)
        orthogonal = ranks.map_and_all_gather(orthogonalise, directions)
        foreach_copy(parts, [shard.slice_of(matrix) for shard, matrix in zip(shards, orthogonal, strict=True)])

        lr = lr * is_finite
        buffer.mul_(lr * (-_ADAM_RMS * max(shape) ** 0.5))
        foreach_mul(weights, 1 - lr * self.setup.config.weight_decay)
        foreach_add(weights, parts)


def orthogonalise(x: Tensor) -> Tensor:
    """Newton-Schulz iteration: [matrices, rows, columns] -> the same, with singular values near 1."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    is_tall = x.shape[1] > x.shape[2]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if is_tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x
