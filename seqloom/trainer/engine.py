"""Every call to Accelerate and torch.distributed: the ranks of a run, and one update across them."""

import atexit
import os
from collections.abc import Callable, Generator
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from math import isfinite
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedDataParallelKwargs
from accelerate.utils import gather_object

from seqloom.batch import Batch
from seqloom.config import RunConfig
from seqloom.data.loader import Update, load_updates, prefetch
from seqloom.data.store import Store
from seqloom.errors import SeqloomError
from seqloom.model.transformer import Transformer
from seqloom.trainer.hardware import Hardware, set_up_process
from seqloom.trainer.optim import Optimizer
from seqloom.trainer.schedule import learning_rate

T = TypeVar("T")


class Ranks:
    """The processes that a launcher started for this run, or this process alone."""

    def __init__(self) -> None:
        _check_launcher()
        # Precision is left to `Engine`: Accelerate fixes it for the life of the process, and has no fp16
        # on the CPU. Without cpu=True, ranks on a machine with no GPU would each train alone.
        self.accelerator = Accelerator(
            cpu=not torch.cuda.is_available(),
            mixed_precision="no",
            gradient_accumulation_steps=1,
            kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=True)],
        )
        self.rank: int = self.accelerator.process_index
        self.count: int = self.accelerator.num_processes
        self.device: torch.device = self.accelerator.device
        self.is_main = self.rank == 0
        if self.count != (launched := int(os.environ.get("WORLD_SIZE", 1))):
            raise SeqloomError(f"the launcher started {launched} processes, but {self.count} joined")
        if self.count > 1:
            atexit.register(self.accelerator.end_training)
        # Preparing a large corpus outlasts the default time-out.
        self._patient = dist.new_group(backend="gloo", timeout=timedelta(days=30)) if self.count > 1 else None

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on the main rank while the others wait. All get its result, or its refusal."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome = [work()]
            except SeqloomError as refusal:
                outcome = [refusal]
        dist.broadcast_object_list(outcome, group=self._patient)
        if isinstance(outcome[0], SeqloomError):
            raise outcome[0]
        return outcome[0]

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, by rank."""
        return gather_object([value])


@dataclass(frozen=True)
class Outcome:
    loss: float  # per target token, over all ranks
    grad_norm: float  # before clipping
    rate: float
    stop: bool  # some rank asked to stop

    @property
    def skipped(self) -> bool:
        return not isfinite(self.grad_norm)


class Engine:
    """A new model with its optimizer, on this rank's device."""

    def __init__(self, ranks: Ranks, config: RunConfig, hardware: Hardware, vocab_size: int) -> None:
        self.ranks, self.config, self.hardware = ranks, config, hardware
        set_up_process(hardware)
        _seed(config.seed)
        self.model = model = Transformer(config.model, vocab_size, config.data.max_length)
        if self.hardware.compile:
            model.compile_layers()
        self._parallel = ranks.accelerator.prepare_model(model)
        # fp16 lacks the range for Muon's iteration.
        muon_dtype = torch.bfloat16 if self.hardware.precision == "bf16" else torch.float32
        self.optimizer = Optimizer(model, config.train, muon_dtype)
        self.scaler = torch.amp.GradScaler(ranks.device.type, enabled=self.hardware.precision == "fp16")
        if ranks.count > 1:
            # DDP regroups its buckets after the first pass, which changes the order of summation. With that
            # pass spent on filler, a resumed run adds exactly as an unbroken one does.
            self._accumulate(
                0, Update({0: Batch.from_lists([], [], 64)}, tokens=1, source_tokens=0, cursor=0)
            )
            self.optimizer.zero_grad()

    def describe(self) -> str:
        ranks, hardware = self.ranks, self.hardware
        parameters = sum(parameter.numel() for parameter in self.model.parameters())
        threads = f"CPU, threads per rank: {torch.get_num_threads()}"
        device = torch.cuda.get_device_name(ranks.device) if ranks.device.type == "cuda" else threads
        layout = f"{ranks.count} ranks under DDP" if ranks.count > 1 else "1 rank"
        compiled = ", compiled" * hardware.compile
        return f"Model: {parameters:,} parameters. {layout} ({device}), {hardware.precision}{compiled}"

    def updates(self, store: Store, cursor: int = 0) -> Generator[Update, None, None]:
        """This rank's share of each update from `cursor` on."""
        return prefetch(
            load_updates(
                store,
                batch_tokens=self.config.train.batch_tokens,
                micro_tokens=self.hardware.micro_tokens,
                seed=self.config.seed,
                cursor=cursor,
                share=self.ranks.rank,
                shares=self.ranks.count,
            )
        )

    def step(self, step: int, update: Update, stop: bool = False) -> Outcome:
        """Learn from one update. If its gradient is not finite, every rank skips it."""
        loss = self._accumulate(step, update)
        self.scaler.unscale_(self.optimizer)
        parameters = list(self.optimizer.names)
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        shared = torch.stack([loss, loss.new_full((), stop)])
        # The update's one wait for the device.
        total, stops, grad_norm = torch.cat(
            [self.ranks.accelerator.reduce(shared, "sum"), norm[None]]
        ).tolist()
        outcome = Outcome(total / update.tokens, grad_norm, learning_rate(self.config, step), stops > 0)
        if not outcome.skipped:
            if 0 < self.config.train.clip < grad_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, self.config.train.clip, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = outcome.rate
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        return outcome

    def _accumulate(self, step: int, update: Update) -> torch.Tensor:
        ranks, dtype = self.ranks, self.hardware.dtype
        total = torch.zeros((), device=ranks.device)
        for index, batch in update.batches.items():
            # Dropout depends on the place in the run alone, so it has no state to save.
            _seed(self.config.seed, step, index)
            last = index == max(update.batches)
            with nullcontext() if last else ranks.accelerator.no_sync(self._parallel):
                with torch.autocast(ranks.device.type, dtype, enabled=dtype != torch.float32):
                    loss = self._parallel(batch.to(ranks.device), self.config.train.label_smoothing)
                # DDP averages over ranks; the update's mean needs their sum.
                ranks.accelerator.backward(self.scaler.scale(loss * (ranks.count / update.tokens)))
            total += loss.detach()
        return total


def _seed(*place: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(place).generate_state(1, np.uint64)[0]))


def _check_launcher() -> None:
    environment = os.environ
    for backend in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
        if environment.get(f"ACCELERATE_USE_{backend}", "").lower() == "true":
            raise SeqloomError(
                f"the launcher asks for {backend.lower()}, but this release trains with DDP only"
            )
    # Asked for several processes without --multi_gpu, Accelerate sets their address but starts only one.
    if {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= environment.keys() and "WORLD_SIZE" not in environment:
        raise SeqloomError(
            "accelerate launch started one process where several were asked for: "
            "add --multi_gpu, which works without GPUs too"
        )
