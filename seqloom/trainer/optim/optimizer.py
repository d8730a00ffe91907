"""A run's optimizer: an update rule for each parameter, the moving average of the weights, and their state."""

from collections.abc import Collection, Iterable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from seqloom.config import TrainConfig
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.optim.adam import Adam
from seqloom.trainer.optim.base import OptimizerSetup, Shard, UpdateRule
from seqloom.trainer.optim.muon import Muon
from seqloom.utils.private import foreach_lerp, foreach_zero

# For each `train.optimizer`: the rule for the hidden matrices, and the rule for the other parameters.
OPTIMIZERS: dict[str, tuple[type[UpdateRule], type[UpdateRule]]] = {"adam": (Adam, Adam), "muon": (Muon, Adam)}


class FlatTensor(Protocol):
    """A one-dimensional tensor, which may be read from disk a slice at a time."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Tensor: ...


class Optimizer:
    def __init__(
        self, shards: Sequence[Shard], matrices: Collection[str], config: TrainConfig, ranks: Ranks, dtype: torch.dtype
    ) -> None:
        """`matrices` names the weights of the linear layers. All ranks make this together."""
        is_sharded = any(ranks.gather(any(not shard.is_whole for shard in shards)))
        self._setup = OptimizerSetup(config=config, ranks=ranks, dtype=dtype, is_sharded=is_sharded)
        for_matrices, for_others = OPTIMIZERS[config.optimizer]
        kinds = {shard: for_matrices if shard.name in matrices else for_others for shard in shards}
        self._rules = [
            kind([shard for shard in shards if kinds[shard] is kind], self._setup)
            for kind in dict.fromkeys([for_others, for_matrices])
        ]
        self.state = {shard: state for rule in self._rules for shard, state in rule.state.items()}
        self.step_counts = {name: count for rule in self._rules for name, count in rule.step_counts.items()}
        self._ema = {shard: shard.weight.clone() for shard in shards} if config.ema else {}

    @torch.no_grad()
    def step(self, shards: Sequence[Shard], lr: Tensor, divisor: Tensor) -> None:
        """Learns from the gradients over `divisor`. If that is not finite, nothing changes, and the host need not know.

        Every rank must pass shards of the same parameters, in the same order.
        """
        lr = lr.to(divisor.device)  # the host, for an offloaded optimizer
        is_finite = divisor < torch.inf
        for rule in self._rules:
            own = [shard for shard in shards if shard in rule.state]
            if own:
                rule.step(own, lr, divisor, is_finite)

    def reset(self) -> None:
        moments = [tensor for state in self.state.values() for tensor in state.values()]
        foreach_zero([*moments, *self.step_counts.values()])

    def update_ema(self, step: int) -> None:
        """Moves the moving average towards the weights. Early on it forgets faster, so the random start fades."""
        if self._ema:
            decay = min(self._setup.config.ema, (1 + step) / (10 + step))
            foreach_lerp(list(self._ema.values()), [shard.weight for shard in self._ema], 1 - decay)

    def ema_weights(self) -> dict[str, Tensor]:
        """The whole moving average, by parameter name. All ranks call this."""
        ranks = self._setup.ranks
        weights = {}
        for shard, average in self._ema.items():
            whole = weights[shard.name] = torch.zeros(shard.shape, device=ranks.device)
            shard.slice_of(whole).copy_(average)
            if self._setup.is_sharded:
                ranks.all_reduce_sum(whole)
        return weights

    def state_dict(self) -> dict[str, Tensor]:
        """The flat tensors that this rank must save, each named PARAMETER/STATE/START."""
        if not (self._setup.is_sharded or self._setup.ranks.is_main):
            return {}
        return {f"{name}/{shard.start}": flat for name, (shard, flat) in self._flat_state().items() if shard.size}

    def load_state_dict(self, saved: Iterable[tuple[str, FlatTensor]]) -> None:
        """Reads just the slices that overlap this rank's shards, however the saving ranks divided the parameters."""
        own = self._flat_state()
        for key, values in saved:
            name, _, start = key.rpartition("/")
            if name in own:
                shard, flat = own[name]
                saved_start = int(start)
                first = max(saved_start, shard.start)
                last = min(saved_start + len(values), shard.start + shard.size)
                if first < last:
                    flat[first - shard.start : last - shard.start] = values[first - saved_start : last - saved_start]

    def _flat_state(self) -> dict[str, tuple[Shard, Tensor]]:
        found = {f"{shard.name}/ema": (shard, average.view(-1)) for shard, average in self._ema.items()}
        for shard, state in self.state.items():
            found |= {f"{shard.name}/{name}": (shard, tensor.view(-1)) for name, tensor in state.items()}
        return found
