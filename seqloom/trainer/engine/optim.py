"""Adam, and Muon for the hidden matrices, on whatever share of each parameter a rank holds.

One optimizer thus serves every strategy. torch's and DeepSpeed's Muon are both wrong or fail under ZeRO.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from seqloom.config import TrainConfig
from seqloom.device import backend_of
from seqloom.private import add_each, copy_each, divide_each, lerp_each, multiply_each, zero_each
from seqloom.trainer.engine.ranks import Ranks

_MUON_MOMENTUM = 0.95
_MUON_BATCH_VALUES = 2**26
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024
_NEWTON_SCHULZ_STEPS = 5
_ADAM_RMS = 0.2  # Muon's update is scaled to Adam's, so that one rate suits both (Liu et al. 2025)


@dataclass(frozen=True, eq=False)
class Shard:
    """The values `start` to `start + size` of a flattened parameter: all of it, a part, or none."""

    name: str
    shape: torch.Size  # of the whole parameter
    start: int
    size: int
    holder: Tensor  # the fp32 tensor that they lie in: the parameter, or a partition of DeepSpeed's
    offset: int = 0  # in the holder

    @property
    def is_whole(self) -> bool:
        return self.size == self.shape.numel()

    def of(self, whole: Tensor) -> Tensor:
        """These values' place in a tensor of the whole parameter's shape."""
        return whole if self.is_whole else whole.view(-1).narrow(0, self.start, self.size)

    @property
    def weight(self) -> Tensor:
        """In the parameter's shape if the shard is whole, and otherwise flat."""
        return self._within(self.holder.data)

    @property
    def grad(self) -> Tensor:
        assert self.holder.grad is not None
        return self._within(self.holder.grad)

    def _within(self, held: Tensor) -> Tensor:
        if self.is_whole and held.shape == self.shape:  # views of every parameter would cost the host a millisecond
            return held
        flat = held.view(-1).narrow(0, self.offset, self.size)
        return flat.view(self.shape) if self.is_whole else flat


class Optimizer:
    def __init__(
        self, shards: Sequence[Shard], hidden: Collection[str], config: TrainConfig, ranks: Ranks, dtype: torch.dtype
    ) -> None:
        """`hidden` names the matrices that Muon may take, and `dtype` is the run's precision."""
        self.config, self.ranks = config, ranks
        self.muon_dtype = torch.float32 if dtype == torch.float16 else dtype  # fp16 lacks the range
        self.sharded = any(ranks.gather(any(not shard.is_whole for shard in shards)))
        self.muon = set(hidden if config.optimizer == "muon" else ())
        self.state: dict[Shard, dict[str, Tensor]] = {}
        for shard in shards:
            moments = ["momentum"] if shard.name in self.muon else ["exp_avg", "exp_avg_sq"]
            self.state[shard] = {moment: torch.zeros_like(shard.weight) for moment in moments}
            if config.ema:  # kept with the moments, so it is sharded, saved and restored as they are
                self.state[shard]["ema"] = shard.weight.clone()
        # Adam's count of steps, by name. It lags the update number after a skip or a change of optimizer.
        self.steps = {shard.name: shard.weight.new_zeros(()) for shard in shards if shard.name not in self.muon}

    @torch.no_grad()
    def step(self, shards: Sequence[Shard], lr: Tensor, divisor: Tensor) -> None:
        """Learn from the gradients over `divisor`. If that is not finite, nothing changes, and the host need not know.

        The learning rate `lr` is a tensor, so that a CUDA graph does not keep its value. Every rank must pass shards of
        the same parameters, in the same order.
        """
        lr = lr.to(divisor.device)  # the host, for an offloaded optimizer
        finite = divisor < torch.inf
        matrices, others = defaultdict(list), defaultdict(list)
        for shard in shards:
            if shard.name in self.muon:
                matrices[shard.shape].append(shard)
            else:
                others[self.config.weight_decay if len(shard.shape) > 1 else 0.0].append(shard)
        for decay, group in others.items():
            self._adam(group, lr, decay, divisor, finite)
        for shape, group in matrices.items():
            size = max(1, _MUON_BATCH_VALUES // shape.numel())
            for first in range(0, len(group), size):
                self._muon(group[first : first + size], lr * self.config.muon_scale, divisor, finite)

    def update_ema(self, step: int) -> None:
        """Move the moving average towards the weights. Early on it forgets faster, so the random start fades."""
        if self.config.ema:
            share = 1 - min(self.config.ema, (1 + step) / (10 + step))
            lerp_each([each["ema"] for each in self.state.values()], [each.weight for each in self.state], share)

    def moving_average(self) -> dict[str, Tensor]:
        """Whole, by name. All ranks call this."""
        weights = {shard.name: torch.zeros(shard.shape, device=self.ranks.device) for shard in self.state}
        for shard, state in self.state.items():
            shard.of(weights[shard.name]).copy_(state["ema"])
            if self.sharded:
                self.ranks.all_reduce_sum(weights[shard.name])
        return weights

    def reset(self) -> None:
        moments = (values for state in self.state.values() for name, values in state.items() if name != "ema")
        zero_each([*moments, *self.steps.values()])

    def _adam(self, shards: list[Shard], lr: Tensor, decay: float, divisor: Tensor, finite: Tensor) -> None:
        grads = [shard.grad for shard in shards]
        first, second = ([self.state[shard][key] for shard in shards] for key in ("exp_avg", "exp_avg_sq"))
        grad_scale = found_inf = None
        if backend_of(divisor.device).fused_adam_unscales:
            grad_scale, found_inf = divisor, (~finite).float()
        elif finite:
            divide_each(grads, divisor)
        else:
            return
        beta1, beta2 = self.config.betas
        adamw(
            [shard.weight for shard in shards], grads, first, second, [],
            [self.steps[shard.name] for shard in shards], beta1=beta1, beta2=beta2, eps=self.config.eps,
            lr=lr, weight_decay=decay, fused=True, amsgrad=False, maximize=False,
            grad_scale=grad_scale, found_inf=found_inf,
        )  # fmt: skip

    def _muon(self, shards: list[Shard], lr: Tensor, divisor: Tensor, finite: Tensor) -> None:
        """For matrices of one shape. Momentum needs only a rank's own share, but orthogonalising the whole matrix."""
        shape, ranks = shards[0].shape, self.ranks
        weights = [shard.weight for shard in shards]
        momenta = [self.state[shard]["momentum"] for shard in shards]

        # One buffer holds the gradients, then the Nesterov directions, and last the changes of the weights.
        buffer = torch.cat([shard.grad.view(-1) for shard in shards])
        buffer.div_(divisor).nan_to_num_(0, 0, 0)  # all zero, if the divisor is not finite
        sizes = [shard.size for shard in shards]
        parts = [part.view_as(weight) for part, weight in zip(buffer.split(sizes), weights, strict=True)]
        multiply_each(momenta, torch.where(finite, _MUON_MOMENTUM, 1.0))
        add_each(momenta, parts, alpha=1 - _MUON_MOMENTUM)
        lerp_each(parts, momenta, _MUON_MOMENTUM)

        directions = torch.zeros(len(shards), *shape, dtype=self.muon_dtype, device=ranks.device)
        copy_each([shard.of(matrix) for shard, matrix in zip(shards, directions, strict=True)], parts)
        if self.sharded:
            ranks.all_reduce_sum(directions)
        orthogonal = ranks.divide(orthogonalise, directions)
        copy_each(parts, [shard.of(matrix) for shard, matrix in zip(shards, orthogonal, strict=True)])

        lr = lr * finite
        buffer.mul_(lr * (-_ADAM_RMS * max(shape) ** 0.5))
        multiply_each(weights, 1 - lr * self.config.weight_decay)
        add_each(weights, parts)


def orthogonalise(x: Tensor) -> Tensor:
    """[matrices, rows, columns] -> the same, with singular values near 1."""
    a, b, c = _NEWTON_SCHULZ
    tall = x.shape[1] > x.shape[2]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x
