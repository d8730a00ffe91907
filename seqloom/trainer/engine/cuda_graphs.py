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
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine.strategy import Objective, StepShards, whole_shards
from seqloom.utils.private import foreach_add

Work = Callable[[], object]

_MAX_GRAPHS = 256  # further shapes run without one, to the same result
_ALIGNMENT = 64  # values. The fused optimizer is slower on others


class GraphCapturer:
    """Captures graphs that share their memory, so each must leave its results in tensors from outside."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._stream = torch.cuda.Stream()
        self.start_new_pool()

    def start_new_pool(self) -> None:
        """The old pool's memory is freed with the last of its graphs."""
        self._pool = torch.cuda.graph_pool_handle()
        self._parts: list[Work] = []

    def run_and_capture(self, work: Work, warm_up: bool) -> list[Work]:
        """Does `work` once, and returns the calls that repeat it.

        Compiling and tuning cannot be captured, so `warm_up` runs it outside a graph. That takes twice the time and,
        if other graphs exist, twice the memory. A collective ends one graph and begins the next, so NCCL is never
        captured.
        """
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            if warm_up:
                work()
            self._capture(work)
        torch.cuda.current_stream().wait_stream(self._stream)
        if not warm_up:
            _replay(self._parts)
        return self._parts

    def _capture(self, work: Work) -> None:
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
    """Data parallelism without DDP, whose hooks a graph would not run. One all-reduce an update sums the gradient."""

    zero_stage = 0
    gradient_divisor = 1

    def __init__(self, objective: Objective, ranks: Ranks, settings: HardwareConfig) -> None:
        device = ranks.device
        self._objective = objective.to(device)
        self._ranks = ranks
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

        self._capturer = GraphCapturer(ranks)
        self._graphs: dict[Hashable, list[Work]] = {}
        self._warmed_up: set[str] = set()  # the kinds of work that have run outside a graph
        self._tunes_each_shape = settings.compile is True or settings.attention not in ("flash", "triton")
        # torch's dropout keeps its rate in a graph, where the Triton kernels read it on the device.
        self._captures_dropout_rate = not settings.triton or bool(objective.model.config.attention_dropout)
        # What the graphs were captured for.
        self._dropout_scale = -1.0
        self._max_tokens = 0
        self.graph_captures = 0

    def accumulate(self, batch: Batch, loss_weight: float, is_last: bool) -> Tensor:
        self._loss_weight.fill_(loss_weight)
        with self._objective.clock.running():
            self._run_micro_batch(batch)
        if is_last:
            self._ranks.all_reduce_sum(self._gradient)
        return self._sums

    def step(self, step_shards: StepShards) -> Tensor:
        """`step_shards` is captured once, so whatever changes between updates must reach it in a tensor."""

        def work() -> None:
            self._norm.copy_(torch.nn.utils.get_total_norm([shard.grad for shard in self.shards]))
            step_shards(self.shards, self._norm)
            self._gradient.zero_()

        self._replay_or_capture("optimizer", None, lambda: work)
        return self._norm

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return iter(self._objective.model.state_dict().items())

    def _run_micro_batch(self, batch: Batch) -> None:
        self._drop_outdated_graphs(batch)
        device = self._ranks.device
        shape = (
            *(each.shape for each in tensors_of(batch)),
            batch.source.length_bound,
            batch.target.length_bound,
            _widths(batch),
        )
        if shape not in self._buffers and len(self._buffers) >= _MAX_GRAPHS:
            self._forward_backward(batch.to(device))
            return
        host = backend_of(device).pin(as_buffer(batch))
        if shape not in self._buffers:
            self._buffers[shape] = torch.empty(len(host), dtype=host.dtype, device=device)
        buffer = self._buffers[shape].copy_(host, non_blocking=True)
        self._replay_or_capture(
            "micro-batch", shape, lambda: partial(self._forward_backward, _without_lengths(in_buffer(batch, buffer)))
        )

    def _drop_outdated_graphs(self, batch: Batch) -> None:
        """Drops graphs of another dropout rate, and those whose memory a larger micro-batch would not fit."""
        scale = self._objective.model.dropout_scale if self._captures_dropout_rate else 1.0
        tokens = len(batch.source.ids) + len(batch.labels)
        if scale != self._dropout_scale or tokens > self._max_tokens:
            self._graphs.clear()
            self._buffers.clear()
            self._capturer.start_new_pool()
            self._dropout_scale = scale
            self._max_tokens = tokens

    def _replay_or_capture(self, kind: str, shape: Hashable, make_work: Callable[[], Work]) -> None:
        if (kind, shape) in self._graphs:
            _replay(self._graphs[kind, shape])
            return
        warm_up = self._tunes_each_shape or kind not in self._warmed_up
        self._graphs[kind, shape] = self._capturer.run_and_capture(make_work(), warm_up)
        self._warmed_up.add(kind)
        self.graph_captures += 1

    def _forward_backward(self, batch: Batch) -> None:
        loss, sums = self._objective.loss_and_sums(batch)
        grads = torch.autograd.grad(loss * self._loss_weight, [shard.holder for shard in self.shards])
        foreach_add([shard.grad for shard in self.shards], list(grads))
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
