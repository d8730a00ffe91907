"""Data parallelism: every rank holds the whole model, and DDP does the all-reduce of the gradient."""

from collections.abc import Iterator
from contextlib import ExitStack, nullcontext

import torch
from accelerate import DistributedDataParallelKwargs
from torch import Tensor

from seqloom.batch import Batch
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.distributed.accelerator import start_accelerator
from seqloom.trainer.engine.strategy import Objective, StepShards, whole_shards


class DDPStrategy:
    """DDP, or a single process."""

    zero_stage = 0
    graph_captures = 0

    def __init__(self, objective: Objective, ranks: Ranks, exit_stack: ExitStack) -> None:
        self._objective = objective.to(ranks.device)
        self._device = ranks.device
        self.shards = whole_shards(objective.model)
        self.gradient_divisor = ranks.count
        self._ddp = None
        if ranks.count > 1:
            buckets = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
            self._ddp = start_accelerator(exit_stack, kwargs_handlers=[buckets]).prepare_model(objective)

    def accumulate(self, batch: Batch, loss_weight: float, is_last: bool) -> Tensor:
        forward = self._ddp or self._objective
        with self._ddp.no_sync() if self._ddp and not is_last else nullcontext():
            loss, sums = forward(batch.to(self._device))
            (loss * loss_weight).backward()
        return sums

    def step(self, step_shards: StepShards) -> Tensor:
        grad_norm = torch.nn.utils.get_total_norm([shard.grad for shard in self.shards])
        step_shards(self.shards, grad_norm)
        # Under DDP the gradients are views of its buckets, and new ones would double their memory.
        self._objective.zero_grad(set_to_none=self._ddp is None)
        return grad_norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._objective.model.state_dict().items())
