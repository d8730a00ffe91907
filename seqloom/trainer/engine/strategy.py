"""What DDP and ZeRO have in common, and DDP itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from typing import Protocol

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import patch_environment
from torch import Tensor, nn

from seqloom.batch import Batch
from seqloom.model.network import Network
from seqloom.private import forget_accelerator
from seqloom.trainer.engine.optim import Shard
from seqloom.trainer.engine.ranks import Ranks
from seqloom.trainer.engine.stopwatch import Stopwatch

# Updates some shards, given the norm of the whole gradient.
Apply = Callable[[Sequence[Shard], Tensor], None]
# A parameter's values, by its name.
Weights = Callable[[str], Tensor]


class Objective(nn.Module):
    """The loss in the run's precision. Weights stay in fp32 under every strategy."""

    def __init__(self, model: Network, dtype: torch.dtype, label_smoothing: float, clock: Stopwatch) -> None:
        super().__init__()
        self.model, self.dtype, self.label_smoothing, self.clock = model, dtype, label_smoothing, clock

    def forward(self, batch: Batch) -> Tensor:
        with self.clock.running():
            return self.sums(batch)

    def sums(self, batch: Batch) -> Tensor:
        """[3]: the loss, the loss without smoothing, and the tokens predicted rightly, each summed."""
        # A pass uses each weight once, so caching its cast would only hold memory.
        device, narrow = batch.labels.device.type, self.dtype != torch.float32
        with torch.autocast(device, self.dtype, enabled=narrow, cache_enabled=False):
            loss = self.model(batch, self.label_smoothing)
        return torch.stack([loss.total, -loss.log_probs.sum(), loss.hits.sum()])


class Strategy(Protocol):
    shards: list[Shard]
    zero_stage: int

    def accumulate(self, batch: Batch, weight: float, last: bool) -> Tensor:
        """Add `weight` times a host batch's gradient, and return its sums. `last` averages over the ranks."""

    def step(self, apply: Apply) -> Tensor:
        """Have `apply` update each shard, clear the gradient, and return its norm."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole parameter in turn, valid until the next. All ranks must take them all."""


class Replicated:
    """Every rank holds everything: DDP, or one process."""

    zero_stage = 0

    def __init__(self, objective: Objective, ranks: Ranks, until_done: ExitStack) -> None:
        self._parallel = self._objective = objective.to(ranks.device)
        self._model, self._device, self.shards = objective.model, ranks.device, whole_shards(objective.model)
        if ranks.count > 1:
            buckets = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
            self._parallel = start_accelerator(until_done, kwargs_handlers=[buckets]).prepare_model(objective)
            # DDP regroups its buckets after the first pass, which changes the order of summation. With that
            # pass spent on filler, a resumed run adds exactly as an unbroken one does.
            self.accumulate(objective.model.filler(), 0, last=True)

    def accumulate(self, batch: Batch, weight: float, last: bool) -> Tensor:
        with nullcontext() if last else getattr(self._parallel, "no_sync", nullcontext)():
            sums = self._parallel(batch.to(self._device))
            (sums[0] * weight).backward()
        return sums.detach()

    def step(self, apply: Apply) -> Tensor:
        norm = torch.nn.utils.get_total_norm([shard.grad for shard in self.shards])
        apply(self.shards, norm)
        # Under DDP the gradients are views of its buckets, and new ones would double their memory.
        self._model.zero_grad(set_to_none=self._parallel is self._objective)
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._model.state_dict().items())


def learning(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def whole_shards(model: nn.Module) -> list[Shard]:
    return [Shard(name, each.shape, 0, each.numel(), each) for name, each in learning(model).items()]


def start_accelerator(until_done: ExitStack, **options: object) -> Accelerator:
    """An Accelerator that follows our settings, which already take in the launcher's, for this run alone."""
    state = PartialState()
    until_done.callback(setattr, state, "distributed_type", state.distributed_type)
    until_done.callback(forget_accelerator, AcceleratorState)
    deepspeed = str("deepspeed_plugin" in options)
    with patch_environment(ACCELERATE_USE_DEEPSPEED=deepspeed, ACCELERATE_USE_CPU="false"):
        return Accelerator(mixed_precision="no", dynamo_backend="no", **options)
