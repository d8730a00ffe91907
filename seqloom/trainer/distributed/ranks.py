"""The processes of a run, and how they talk to each other outside an update."""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from math import ceil
from typing import Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import check_cuda_p2p_ib_support, patch_environment
from torch import Tensor

from seqloom.config import HardwareConfig
from seqloom.device import backend_of, is_out_of_memory, training_device
from seqloom.trainer.distributed.launcher import adopt_launcher, launcher_uses_deepspeed
from seqloom.trainer.distributed.rendezvous import join_process_group, new_gloo_group
from seqloom.utils.errors import LostContact, SeqloomError

Collective = Callable[[], object]


class Channel:
    """Sends Python objects among all ranks, over gloo. Each thread needs a channel of its own."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank = rank
        self.count = count
        self.is_main = rank == 0
        self._group = new_gloo_group() if count > 1 else None

    def new_channel(self) -> "Channel":
        self.barrier()  # connecting has a short time-out, so wait for the slowest rank first
        return Channel(self.rank, self.count)

    def close(self) -> None:
        """Ends gloo's threads. One that was still freeing a tensor when Python exits would abort the process."""
        if self._group is not None:
            dist.destroy_process_group(self._group)
            self._group = None

    def barrier(self) -> None:
        self.gather(None)

    def gather[T](self, value: T) -> list[T]:
        """Every rank's `value`, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def on_each[T](self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If a rank is refused or its disk fails it, all raise that error."""
        outcomes = self.gather(_attempt(work))
        return [_result(outcome) for outcome in outcomes]

    def on_main[T](self, work: Callable[[], T]) -> T:
        """As `on_each`, but the main rank works alone while the others wait."""
        outcome = [_attempt(work) if self.is_main else None]
        if self.count > 1:
            dist.broadcast_object_list(outcome, src=0, group=self._group)
        return _result(outcome[0])


class Ranks(Channel):
    """The processes that a launcher started for this run, or this process alone."""

    def __init__(self, hardware: HardwareConfig, group_name: str = "run") -> None:
        adopt_launcher()
        launched = int(os.environ.get("WORLD_SIZE", 1))
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        distributed = launched > 1 or hardware.asks_for_zero or launcher_uses_deepspeed()
        self.device = training_device(hardware.device, distributed)
        self._timeout = timedelta(minutes=max(30, 2 * hardware.hang_minutes))
        self._defer: Callable[[Collective], None] | None = None
        if {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() and not dist.is_initialized():
            join_process_group(dist.get_default_backend_for_device(self.device), self._timeout, group_name)
        if not backend_of(self.device).is_accelerator:
            self.use_device()
        rank = dist.get_rank() if dist.is_initialized() else 0
        count = dist.get_world_size() if dist.is_initialized() else 1
        if count != launched:
            raise SeqloomError(f"the launcher started {launched} processes, but {count} joined")
        super().__init__(rank, count)

    def use_device(self, kind: str = "auto") -> None:
        """Starts using the device. Call it before any tensor goes there. `kind` may choose the CPU over Apple's.

        It is left until then because a GPU in exclusive mode serves one process, and the trial's child needs it first.
        """
        if kind not in ("auto", self.device.type):
            self.device = torch.device(kind)
        is_cuda = backend_of(self.device).has_nccl
        if is_cuda and not check_cuda_p2p_ib_support():  # as `accelerate launch` does. Accelerate would refuse to start
            os.environ.setdefault("NCCL_P2P_DISABLE", "1")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")
        # Without cpu=True, ranks on a machine with no GPU would each train alone.
        with patch_environment(ACCELERATE_USE_DEEPSPEED="false"):  # the strategy is chosen later
            PartialState(cpu=not is_cuda, timeout=self._timeout)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor on `device` over the ranks, in place."""
        if self.count > 1:
            self._communicate(partial(dist.all_reduce, tensor))
        return tensor

    def map_and_all_gather(self, work: Callable[[Tensor], Tensor], items: Tensor) -> Tensor:
        """`work(items)`, for `items` that all ranks have, with each rank doing a part. It keeps the shape."""
        if self.count == 1:
            return work(items)
        each = ceil(len(items) / self.count)
        own = items[self.rank * each : (self.rank + 1) * each]
        if 2 * len(items) <= self.count * each:
            # Most of an all-gather would be padding. Each part is zero on all ranks but one, so a sum does the same.
            found = torch.zeros_like(items)
            found[self.rank * each : (self.rank + 1) * each] = work(own)
            return self.all_reduce_sum(found)
        padded = items.new_zeros(each, *items.shape[1:])
        padded[: len(own)] = work(own)
        found = items.new_empty(self.count * each, *items.shape[1:])
        self._communicate(partial(dist.all_gather, list(found.split(each)), padded))
        return found[: len(items)]

    @contextmanager
    def deferring_collectives(self, defer: Callable[[Collective], None]) -> Iterator[None]:
        """In here, each collective on the device is handed to `defer` instead of being run."""
        self._defer = defer
        try:
            yield
        finally:
            self._defer = None

    def _communicate(self, collective: Collective) -> None:
        if self._defer:
            self._defer(collective)
        else:
            collective()

    @contextmanager
    def together(self) -> Iterator[None]:
        """Spans the ranks' joint work. It tells this rank's own failure from another's, which is the one to read."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            cause = str(error).partition("\n")[0]
            if is_out_of_memory(error):
                raise SeqloomError(
                    f"rank {self.rank} ran out of memory: lower hardware.micro_tokens, or raise "
                    f"hardware.strategy. The run resumes with either. ({cause})"
                ) from error
            if is_lost_contact(error):
                raise LostContact(f"rank {self.rank} lost contact with another rank ({cause})") from error
            raise
        finally:
            self.close()
        if dist.is_initialized():  # only after a success: with a dead peer it could wait for ever
            atexit.unregister(dist.destroy_process_group)
            atexit.register(dist.destroy_process_group)


def is_lost_contact(error: BaseException) -> bool:
    return isinstance(error, dist.DistError) or "gloo" in str(error).partition("\n")[0]


def _attempt[T](work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except (SeqloomError, OSError) as error:
        return error


def _result(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
