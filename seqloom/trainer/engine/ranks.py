"""The processes of a run, and how they talk to each other outside an update."""

import atexit
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import patch_environment
from torch import Tensor

from seqloom.errors import LostContact, SeqloomError
from seqloom.trainer.engine.launcher import adopt_launcher, choose_card

T = TypeVar("T")

# Preparing a large corpus outlasts torch's time-outs.
_FOREVER = timedelta(days=30)


class Channel:
    """Python objects among all ranks. Each thread needs a channel of its own."""

    def __init__(self, rank: int, count: int) -> None:
        self.rank, self.count, self.is_main = rank, count, rank == 0
        self._group = dist.new_group(backend="gloo", timeout=_FOREVER) if count > 1 else None

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, by rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self._group)
        return values

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If a rank is refused or its disk fails it, all raise that error."""
        outcomes = self.gather(_attempt(work))
        return [_result(outcome) for outcome in outcomes]

    def on_main(self, work: Callable[[], T]) -> T:
        """As `on_each`, but the main rank works alone while the others wait."""
        outcome = [_attempt(work) if self.is_main else None]
        if self.count > 1:
            dist.broadcast_object_list(outcome, src=0, group=self._group)
        return _result(outcome[0])


class Ranks(Channel):
    """The processes that a launcher started for this run, or this process alone."""

    def __init__(self, hang_minutes: float) -> None:
        adopt_launcher()
        cpu = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
        self.on_this_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        if not cpu:
            choose_card(torch.cuda.device_count(), self.on_this_machine)
        # Without cpu=True, ranks on a machine with no GPU would each train alone.
        with patch_environment(ACCELERATE_USE_DEEPSPEED="false"):  # the strategy is chosen later
            state = PartialState(cpu, timeout=timedelta(minutes=max(30, 2 * hang_minutes)))
        self.device: torch.device = state.device
        if state.num_processes != (launched := int(os.environ.get("WORLD_SIZE", 1))):
            raise SeqloomError(f"the launcher started {launched} processes, but {state.num_processes} joined")
        super().__init__(state.process_index, state.num_processes)
        if self.count > 1:
            # gloo's threads need the GIL to free their last tensors, and abort if Python has begun to shut down.
            atexit.unregister(time.sleep)
            atexit.register(time.sleep, 0.5)

    def add_up(self, tensor: Tensor) -> Tensor:
        """Sum a tensor on `device` over the ranks, in place."""
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor

    def divide(self, work: Callable[[Tensor], Tensor], items: Tensor) -> Tensor:
        """`work(items)`, for `items` that all ranks have, with each rank doing a part. It keeps the shape."""
        if self.count == 1:
            return work(items)
        parts = items.tensor_split(self.count)
        parts[self.rank].copy_(work(parts[self.rank]))
        for sending in [dist.broadcast(part, rank, async_op=True) for rank, part in enumerate(parts) if len(part)]:
            sending.wait()
        return items

    @contextmanager
    def together(self) -> Iterator[None]:
        """Tell this rank's own failure from another's, whose error is the one worth reading."""
        try:
            yield
        except (RuntimeError, MemoryError) as error:
            cause = str(error).partition("\n")[0]
            if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in cause:
                raise SeqloomError(
                    f"rank {self.rank} ran out of memory: lower hardware.micro_tokens, or raise "
                    f"hardware.strategy. The run resumes with either. ({cause})"
                ) from error
            if isinstance(error, dist.DistError) or "gloo" in cause:
                raise LostContact(f"rank {self.rank} lost contact with another rank ({cause})") from error
            raise
        if dist.is_initialized():  # only after a success: with a dead peer it could wait for ever
            atexit.unregister(dist.destroy_process_group)
            atexit.register(dist.destroy_process_group)


def _attempt(work: Callable[[], T]) -> T | Exception:
    try:
        return work()
    except (SeqloomError, OSError) as error:
        return error


def _result(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome
