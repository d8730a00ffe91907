"""What DDP and ZeRO have in common, and DDP itself."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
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

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self.clock.running():
            return self.loss_and_sums(batch)

    def loss_and_sums(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss. And for the metrics, [3]: the sums of the loss, the log-probability and the hits."""
        with mixed_precision(batch.labels.device, self.dtype):
            loss = self.model(batch, self.label_smoothing)
        return loss.total, torch.stack([loss.total.detach(), loss.log_probs.sum(), loss.hits.sum()])


class Strategy(Protocol):
    shards: list[Shard]
    zero_stage: int
    gradient_divisor: int  # by which it divides the sum of the ranks' gradients
    recordings: int  # of CUDA graphs so far. An update that makes one is much slower than the rest

    def accumulate(self, batch: Batch, weight: float, last: bool) -> Tensor:
        """Add `weight` times a host batch's gradient. `last` reduces it over the ranks.

        Returns the objective's sums, which are valid until the next call.
        """

    def step(self, apply: Apply) -> Tensor:
        """Have `apply` update each shard, clear the gradient, and return its norm."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole parameter in turn, valid until the next. All ranks must take them all."""


class DDPStrategy:
    """Every rank holds everything: DDP, or one process."""

    zero_stage = recordings = 0

    def __init__(self, objective: Objective, ranks: Ranks, until_done: ExitStack) -> None:
        self._parallel = self._objective = objective.to(ranks.device)
        self._model, self._device, self.shards = objective.model, ranks.device, whole_shards(objective.model)
        self.gradient_divisor = ranks.count
        if ranks.count > 1:
            buckets = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
            self._parallel = start_accelerator(until_done, kwargs_handlers=[buckets]).prepare_model(objective)

    def accumulate(self, batch: Batch, weight: float, last: bool) -> Tensor:
        with nullcontext() if last else getattr(self._parallel, "no_sync", nullcontext)():
            loss, sums = self._parallel(batch.to(self._device))
            (loss * weight).backward()
        return sums

    def step(self, apply: Apply) -> Tensor:
        norm = torch.nn.utils.get_total_norm([shard.grad for shard in self.shards])
        apply(self.shards, norm)
        # Under DDP the gradients are views of its buckets, and new ones would double their memory.
        self._model.zero_grad(set_to_none=self._parallel is self._objective)
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._model.state_dict().items())


def mixed_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    # A micro-batch uses each weight once, so autocast's cache would only hold memory.
    return torch.autocast(device.type, dtype, cache_enabled=False)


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
