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
from seqloom.private import lerp_each, zero_each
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

    def of(self, whole: Tensor) -> Tensor:
        """These values' place in a tensor of the whole parameter's shape."""
        return whole.view(-1).narrow(0, self.start, self.size)

    @property
    def weight(self) -> Tensor:
        return self.holder.data.view(-1).narrow(0, self.offset, self.size)

    @property
    def grad(self) -> Tensor:
        assert self.holder.grad is not None
        return self.holder.grad.view(-1).narrow(0, self.offset, self.size)


class Optimizer:
    def __init__(
        self, shards: Sequence[Shard], hidden: Collection[str], config: TrainConfig, ranks: Ranks, dtype: torch.dtype
    ) -> None:
        """`hidden` names the matrices that Muon may take, and `dtype` is the run's precision."""
        self.config, self.ranks = config, ranks
        self.muon_dtype = torch.float32 if dtype == torch.float16 else dtype  # fp16 lacks the range
        self.sharded = any(ranks.gather(any(shard.size < shard.shape.numel() for shard in shards)))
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
    def step(self, shards: Sequence[Shard], rate: float, divisor: Tensor) -> None:
        """Learn from the gradients over `divisor`. If that is not finite, nothing changes, and the host need not know.

        Every rank must pass shards of the same parameters, in the same order.
        """
        matrices, others = defaultdict(list), defaultdict(list)
        for shard in shards:
            if shard.name in self.muon:
                matrices[shard.shape].append(shard)
            else:
                others[self.config.weight_decay * (len(shard.shape) > 1)].append(shard)
        for decay, group in others.items():
            self._adam(group, rate, decay, divisor)
        for shape, group in matrices.items():
            size = max(1, _MUON_BATCH_VALUES // shape.numel())
            for first in range(0, len(group), size):
                self._muon(group[first : first + size], rate * self.config.muon_scale, divisor)

    def follow(self, step: int) -> None:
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
                self.ranks.add_up(weights[shard.name])
        return weights

    def reset(self) -> None:
        moments = (values for state in self.state.values() for name, values in state.items() if name != "ema")
        zero_each([*moments, *self.steps.values()])

    def _adam(self, shards: list[Shard], rate: float, decay: float, divisor: Tensor) -> None:
        first, second = ([self.state[shard][key] for shard in shards] for key in ("exp_avg", "exp_avg_sq"))
        beta1, beta2 = self.config.betas
        adamw(
            [shard.weight for shard in shards], [shard.grad for shard in shards], first, second, [],
            [self.steps[shard.name] for shard in shards], beta1=beta1, beta2=beta2, eps=self.config.eps,
            lr=rate, weight_decay=decay, fused=True, amsgrad=False, maximize=False,
            grad_scale=divisor, found_inf=(~divisor.isfinite()).float(),
        )  # fmt: skip

    def _muon(self, shards: list[Shard], rate: float, divisor: Tensor) -> None:
        """Momentum needs only a rank's own share, but orthogonalising needs the whole matrix."""
        shape, ranks, finite = shards[0].shape, self.ranks, divisor.isfinite()
        directions = torch.zeros(len(shards), *shape, dtype=self.muon_dtype, device=ranks.device)
        taken = finite * (1 - _MUON_MOMENTUM)
        for shard, matrix in zip(shards, directions, strict=True):
            momentum, grad = self.state[shard]["momentum"], shard.grad.div_(divisor).nan_to_num_(0, 0, 0)
            shard.of(matrix).copy_(grad.lerp_(momentum.lerp_(grad, taken), _MUON_MOMENTUM))
        if self.sharded:
            ranks.add_up(directions)
        kept, size = 1 - finite * (rate * self.config.weight_decay), finite * (rate * _ADAM_RMS * max(shape) ** 0.5)
        for shard, matrix in zip(shards, ranks.divide(orthogonalise, directions), strict=True):
            change = shard.of(matrix).to(shard.holder.device)
            shard.weight.mul_(kept).addcmul_(change, size, value=-1)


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
