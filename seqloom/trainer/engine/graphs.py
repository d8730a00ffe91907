"""Data parallelism in which each pass is replayed as a CUDA graph. It has never run on a GPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from seqloom.batch import Batch
from seqloom.private import add_each
from seqloom.trainer.engine.ranks import Ranks
from seqloom.trainer.engine.strategy import Apply, Objective, whole_shards

Work = Callable[[], None]

_MOST_GRAPHS = 256  # further shapes run without one, to the same result
_ALIGNMENT = 64  # values. The fused optimizer is slower on others


class Recorder:
    """Graphs that share their memory, so each must leave its results in tensors from outside."""

    def __init__(self) -> None:
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def run_and_record(self, work: Work) -> Work:
        """Running comes first, since compiling and tuning cannot be recorded. Returns what repeats the work."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            work()
        torch.cuda.current_stream().wait_stream(self._stream)
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's, may call CUDA meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


class Replayed:
    """A graph runs no hooks, so in place of DDP the gradients lie in one tensor, which is summed after the passes."""

    zero_stage = 0

    def __init__(self, objective: Objective, ranks: Ranks) -> None:
        self._objective, self._ranks = objective.to(ranks.device), ranks
        self.shards = whole_shards(objective.model)
        sizes = [shard.size + -shard.size % _ALIGNMENT for shard in self.shards]
        self._gradient = torch.zeros(sum(sizes), device=ranks.device)
        for shard, part in zip(self.shards, self._gradient.split(sizes), strict=True):
            shard.holder.grad = part[: shard.size].view(shard.shape)
        self._weight, self._sums = torch.zeros((), device=ranks.device), torch.zeros(3, device=ranks.device)
        self._graphs: dict[tuple[int, ...], tuple[Batch, Work]] = {}
        self._made_for = -1.0, 0  # a share of dropout, and the most tokens

    def accumulate(self, batch: Batch, weight: float, last: bool) -> Tensor:
        self._weight.fill_(weight / self._ranks.count)
        with self._objective.clock.running():
            self._run(batch.to(self._ranks.device))
        if last:
            self._ranks.add_up(self._gradient)
        return self._sums.clone()

    def step(self, apply: Apply) -> Tensor:
        norm = torch.nn.utils.get_total_norm([shard.grad for shard in self.shards])
        apply(self.shards, norm)
        self._gradient.zero_()
        return norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._objective.model.state_dict().items())

    def _run(self, batch: Batch) -> None:
        share, tokens = self._objective.model.dropout_share, len(batch.source.ids) + len(batch.labels)
        # A larger pass would not fit the blocks of the earlier ones, and the graphs' memory would grow by all of it.
        if share != self._made_for[0] or tokens > self._made_for[1]:
            self._graphs, self._recorder, self._made_for = {}, Recorder(), (share, tokens)
        shape = *map(len, batch.tensors), batch.source.bound, batch.target.bound
        if shape in self._graphs:
            inputs, replay = self._graphs[shape]
            for held, new in zip(inputs.tensors, batch.tensors, strict=True):
                held.copy_(new)
            replay()
        elif len(self._graphs) < _MOST_GRAPHS:
            inputs = _without_lengths(batch)
            self._graphs[shape] = inputs, self._recorder.run_and_record(partial(self._pass, inputs))
        else:
            self._pass(batch)

    def _pass(self, batch: Batch) -> None:
        sums = self._objective.sums(batch)
        found = torch.autograd.grad(sums[0] * self._weight, [shard.holder for shard in self.shards])
        add_each([shard.grad for shard in self.shards], [each.reshape(-1) for each in found])
        self._sums.copy_(sums.detach())


def _without_lengths(batch: Batch) -> Batch:
    """A copy in which a network that reads them fails. Its graph would silently use this batch's for every other."""
    source, target = (replace(side, lengths=None) for side in (batch.source, batch.target))  # type: ignore[arg-type]
    return replace(batch, source=source, target=target)
