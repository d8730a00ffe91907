"""Data parallelism in which each micro-batch, and the optimizer's step, is replayed as a CUDA graph."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from seqloom.batch import Batch, as_buffer, in_buffer, tensors_of
from seqloom.config import HardwareConfig
from seqloom.device import backend_of
from seqloom.private import add_each
from seqloom.trainer.engine.ranks import Ranks
from seqloom.trainer.engine.strategy import Apply, Objective, whole_shards

Work = Callable[[], object]

_MOST_GRAPHS = 256  # further shapes run without one, to the same result
_ALIGNMENT = 64  # values. The fused optimizer is slower on others


class Recorder:
    """Records graphs that share their memory, so each must leave its results in tensors from outside."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._stream = torch.cuda.Stream()
        self.start_new_pool()

    def start_new_pool(self) -> None:
        """The old pool's memory is freed with the last of its graphs."""
        self._pool = torch.cuda.graph_pool_handle()
        self._parts: list[Work] = []

    def run_and_record(self, work: Work, warm_up: bool) -> list[Work]:
        """Does `work` once, and returns the calls that repeat it.

        Compiling and tuning cannot be recorded, so `warm_up` runs it outside a graph. That takes twice the time and,
        if other graphs exist, twice the memory. A collective ends one graph and begins the next, so NCCL is never
        captured.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if warm_up:
                work()
            self._record(work)
        torch.cuda.current_stream().wait_stream(self._stream)
        if not warm_up:
            _replay(self._parts)
        return self._parts

    def _record(self, work: Work) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # nothing can be freed during a capture
        self._parts = []
        self._begin()
        try:
            with self._ranks.deferring_collectives(self._between_graphs):
                work()
        except BaseException:
            with suppress(RuntimeError):  # a broken capture fails again, which would hide the cause
                self._end()
            raise
        self._end()

    def _between_graphs(self, collective: Work) -> None:
        self._end()
        self._parts.append(collective)
        self._begin()

    def _begin(self) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's, may call CUDA meanwhile.
        self._graph.capture_begin(self._pool, capture_error_mode="thread_local")

    def _end(self) -> None:
        self._graph.capture_end()
        self._parts.append(self._graph.replay)
        del self._graph


class CudaGraphStrategy:
    """A graph runs no hooks, so in place of DDP the gradients lie in one tensor, with one all-reduce to an update."""

    zero_stage = 0
    gradient_divisor = 1

    def __init__(self, objective: Objective, ranks: Ranks, settings: HardwareConfig) -> None:
        device = ranks.device
        self._objective, self._ranks = objective.to(device), ranks
        self.shards = whole_shards(objective.model)
        sizes = [shard.size + -shard.size % _ALIGNMENT for shard in self.shards]
        self._gradient = torch.zeros(sum(sizes), device=device)
        for shard, part in zip(self.shards, self._gradient.split(sizes), strict=True):
            shard.holder.grad = part[: shard.size].view(shard.shape)
        # What the graphs read and write.
        self._loss_weight = torch.zeros((), device=device)
        self._sums = torch.zeros(3, device=device)
        self._norm = torch.zeros((), device=device)
        self._buffers: dict[Hashable, Tensor] = {}  # of a batch, by its shape

        self._recorder = Recorder(ranks)
        self._graphs: dict[Hashable, list[Work]] = {}
        self._warmed_up: set[str] = set()  # the kinds of work that have run outside a graph
        self._tunes_each_shape = settings.compile is True or settings.attention not in ("flash", "triton")
        self._dropout_share, self._most_tokens = -1.0, 0  # that the graphs were recorded for
        self.recordings = 0

    def accumulate(self, batch: Batch, weight: float, last: bool) -> Tensor:
        self._loss_weight.fill_(weight)
        with self._objective.clock.running():
            self._run_micro_batch(batch)
        if last:
            self._ranks.all_reduce_sum(self._gradient)
        return self._sums

    def step(self, apply: Apply) -> Tensor:
        """`apply` is recorded once, so whatever changes between updates must reach it in a tensor."""

        def work() -> None:
            self._norm.copy_(torch.nn.utils.get_total_norm([shard.grad for shard in self.shards]))
            apply(self.shards, self._norm)
            self._gradient.zero_()

        self._replay_or_record("optimizer", None, lambda: work)
        return self._norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._objective.model.state_dict().items())

    def _run_micro_batch(self, batch: Batch) -> None:
        self._drop_outdated_graphs(batch)
        device = self._ranks.device
        shape = (*(each.shape for each in tensors_of(batch)), batch.source.bound, batch.target.bound, _widths(batch))
        if shape not in self._buffers and len(self._buffers) >= _MOST_GRAPHS:
            self._forward_backward(batch.to(device))
            return
        host = backend_of(device).pin(as_buffer(batch))
        if shape not in self._buffers:
            self._buffers[shape] = torch.empty(len(host), dtype=host.dtype, device=device)
        buffer = self._buffers[shape].copy_(host, non_blocking=True)
        self._replay_or_record(
            "micro-batch", shape, lambda: partial(self._forward_backward, _without_lengths(in_buffer(batch, buffer)))
        )

    def _drop_outdated_graphs(self, batch: Batch) -> None:
        """torch's dropout keeps its rate in a graph. A larger micro-batch would not fit earlier graphs' memory."""
        model = self._objective.model
        share = 1.0 if model.has_live_dropout else model.dropout_share
        tokens = len(batch.source.ids) + len(batch.labels)
        if share != self._dropout_share or tokens > self._most_tokens:
            self._graphs.clear()
            self._buffers.clear()
            self._recorder.start_new_pool()
            self._dropout_share, self._most_tokens = share, tokens

    def _replay_or_record(self, kind: str, shape: Hashable, make_work: Callable[[], Work]) -> None:
        if (kind, shape) in self._graphs:
            _replay(self._graphs[kind, shape])
            return
        warm_up = self._tunes_each_shape or kind not in self._warmed_up
        self._graphs[kind, shape] = self._recorder.run_and_record(make_work(), warm_up)
        self._warmed_up.add(kind)
        self.recordings += 1

    def _forward_backward(self, batch: Batch) -> None:
        loss, sums = self._objective.loss_and_sums(batch)
        grads = torch.autograd.grad(loss * self._loss_weight, [shard.holder for shard in self.shards])
        add_each([shard.grad for shard in self.shards], list(grads))
        self._sums.copy_(sums)


def _replay(parts: list[Work]) -> None:
    for part in parts:
        part()


def _widths(batch: Batch) -> Hashable:
    bins = batch.source.joint_bins
    return bins.shapes if bins else None


def _without_lengths(batch: Batch) -> Batch:
    """A copy in which a network that reads them fails. Its graph would silently use this batch's for every other."""
    source, target = (replace(side, lengths=None) for side in (batch.source, batch.target))  # type: ignore[arg-type]
    return replace(batch, source=source, target=target)
