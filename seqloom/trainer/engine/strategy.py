"""What every parallel strategy has in common."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn

from seqloom.batch import Batch
from seqloom.model.network import Network
from seqloom.trainer.engine.stopwatch import Stopwatch
from seqloom.trainer.optim import Shard

# Steps the optimizer on some shards, given the norm of the whole gradient.
StepShards = Callable[[Sequence[Shard], Tensor], None]
# Returns a parameter's values, by its name.
Weights = Callable[[str], Tensor]


class Objective(nn.Module):
    """The model's loss in the run's precision. Weights stay in fp32 under every strategy."""

    def __init__(self, model: Network, dtype: torch.dtype, label_smoothing: float, clock: Stopwatch) -> None:
        super().__init__()
        self.model = model
        self.dtype = dtype
        self.label_smoothing = label_smoothing
        self.clock = clock

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        with self.clock.running():
            return self.loss_and_sums(batch)

    def loss_and_sums(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The summed loss, and for the metrics [3]: the sums of the loss, the log-probability and correct tokens."""
        with mixed_precision(batch.labels.device, self.dtype):
            loss = self.model(batch, self.label_smoothing)
        return loss.total, torch.stack([loss.total.detach(), loss.log_probs.sum(), loss.correct.sum()])


class Strategy(Protocol):
    """How the weights, gradients and optimizer state are spread over the ranks."""

    shards: list[Shard]  # this rank's part of each trainable parameter
    zero_stage: int
    gradient_divisor: int  # by which it divides the sum of the ranks' gradients
    graph_captures: int  # so far. An update that captures a CUDA graph is much slower than the rest

    def accumulate(self, batch: Batch, loss_weight: float, is_last: bool) -> Tensor:
        """Adds the gradient of a micro-batch on the host. The last of an update also reduces it over the ranks.

        Returns the objective's sums, which are valid until the next call.
        """

    def step(self, step_shards: StepShards) -> Tensor:
        """Has each shard stepped, clears the gradient, and returns its norm."""

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Each whole parameter in turn, valid until the next. All ranks must take them all."""


def mixed_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    # A micro-batch uses each weight once, so autocast's cache would only hold memory.
    return torch.autocast(device.type, dtype, cache_enabled=False)


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def whole_shards(model: nn.Module) -> list[Shard]:
    """The shards of a rank that holds every parameter whole."""
    parameters = trainable_parameters(model).items()
    return [Shard(name=name, shape=each.shape, start=0, size=each.numel(), holder=each) for name, each in parameters]
