"""One update: accumulate, unscale, clip, step. It is the same under every strategy."""

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.allocator import keep_freed_memory, keeping_freed_memory
from seqloom.batch import Batch, Fill, fix_shape, round_tokens
from seqloom.config import ModelConfig, RunConfig
from seqloom.data.loader import Update, load_updates, prefetch
from seqloom.data.plan import Position, TrainingData, Window
from seqloom.device import backend_of
from seqloom.errors import SeqloomError
from seqloom.inference.folder import with_weights
from seqloom.model.attention import prepare_attention
from seqloom.model.network import Network
from seqloom.trainer.engine.cuda_graphs import CudaGraphStrategy
from seqloom.trainer.engine.hardware import Hardware, use_repeatable_kernels
from seqloom.trainer.engine.memory import parameter_count
from seqloom.trainer.engine.optim import Optimizer, Shard
from seqloom.trainer.engine.ranks import Ranks
from seqloom.trainer.engine.stopwatch import Stopwatch
from seqloom.trainer.engine.strategy import DDPStrategy, Objective, Strategy, Weights
from seqloom.trainer.engine.zero import Zero
from seqloom.trainer.schedule import learning_rate

Build = Callable[[ModelConfig, int], Network]  # with a seed

_SCALE_GROWTH_UPDATES = 2000


@dataclass(frozen=True)
class Outcome:
    loss: float  # per target token, over all ranks
    nll: float  # the same without smoothing
    accuracy: float
    grad_norm: float  # before clipping
    rate: float
    loss_scale: float
    stop: bool  # some rank asked to stop

    @property
    def skipped(self) -> bool:
        return not isfinite(self.grad_norm)


@dataclass
class LossScale:
    """Keeps fp16 gradients in range. torch's GradScaler cannot see those that ZeRO holds."""

    scale: float = 2.0**16
    good_updates: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_updates += 1
        if overflowed or self.good_updates == _SCALE_GROWTH_UPDATES:
            self.scale, self.good_updates = self.scale * (0.5 if overflowed else 2), 0


class Engine:
    """A model with its optimizer, spread over the ranks. It starts from `weights`, or else from the seed."""

    def __init__(
        self,
        ranks: Ranks,
        config: RunConfig,
        hardware: Hardware,
        build: Build,
        until_done: ExitStack,
        weights: Weights | None = None,
    ) -> None:
        self.ranks, self.config, self.hardware = ranks, config, hardware
        ranks.use_device(hardware.settings.device)
        self._new_model = partial(build, config.model, _seed(config.seed))
        if hardware.settings.deterministic:
            use_repeatable_kernels(until_done)
        until_done.enter_context(keeping_freed_memory())  # which ends with glibc's usual settings
        keep_freed_memory(False)  # what building needs is not needed again
        self.forward_clock, self._rehearsing = Stopwatch(ranks.device), False
        self.strategy: Strategy
        if hardware.zero_stage:
            self.strategy = Zero(self._build, weights, hardware, parameter_count(config), ranks, until_done)
        else:
            objective = self._build()
            if weights:
                for name, parameter in self.model.named_parameters():
                    parameter.data.copy_(weights(name))
            if hardware.settings.cuda_graphs:
                self.strategy = CudaGraphStrategy(objective, ranks, hardware.settings)
            else:
                self.strategy = DDPStrategy(objective, ranks, until_done)
        # ZeRO-3 gathers a weight only within its own layer's forward pass, and keeps no whole copy.
        fuses = hardware.dtype != torch.float32 and hardware.zero_stage < 3
        self._casts = self.model.fuse_layers(hardware.dtype) if fuses else None
        self._refresh_casts()
        if hardware.settings.triton:
            self.model.use_triton(ranks.device)
        if hardware.settings.compile:
            self.model.compile_layers()
        hidden = [f"{name}.weight" for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        self.optimizer = Optimizer(self.strategy.shards, hidden, config.train, ranks, hardware.dtype)
        self.loss_scale = LossScale() if hardware.dtype == torch.float16 else None
        # In tensors, since a CUDA graph would keep a number.
        self._lr = torch.zeros((), device=ranks.device)
        self._gradient_scale = torch.ones((), device=ranks.device)  # the gradient, over that of the mean loss
        if isinstance(self.strategy, DDPStrategy) and ranks.count > 1:
            self._settle_ddp_buckets()
        keep_freed_memory(not hardware.zero_stage)

    def step(self, step: int, update: Update, stop: bool = False) -> Outcome:
        """Learn from one update. If its gradient is not finite, every rank skips it."""
        rate = 0.0 if self._rehearsing else learning_rate(self.config, step)
        scale = self.loss_scale.scale if self.loss_scale else 1.0
        # The one wait for the device.
        loss, log_prob, hits, stops, norm = self.queue(step, update, rate, scale, stop).tolist()
        outcome = Outcome(
            loss=loss / update.tokens,
            nll=-log_prob / update.tokens,
            accuracy=hits / update.tokens,
            grad_norm=norm,
            rate=rate,
            loss_scale=scale,
            stop=stops > 0,
        )
        if not outcome.skipped:
            self.optimizer.update_ema(step)
        if self.loss_scale and isfinite(loss):  # no scale mends an overflow in the forward pass
            self.loss_scale.update(outcome.skipped)
        return outcome

    def queue(self, step: int, update: Update, lr: float, scale: float, stop: bool) -> Tensor:
        """Hand the device an update's work. [5]: the objective's sums, the ranks that ask to stop, and the norm."""
        ranks = self.ranks
        self._lr.fill_(lr)
        # DDP and ZeRO average over ranks, where the update's mean needs their sum.
        self._gradient_scale.fill_(scale / self.strategy.gradient_divisor)
        figures = torch.zeros(5, device=ranks.device)
        sums = figures[:3]
        for index, batch in update.batches.items():
            # Dropout depends on the place in the run alone, so it has no state to save.
            backend_of(ranks.device).seed(ranks.device, _seed(self.config.seed, step, index))
            sums += self.strategy.accumulate(batch, scale / update.tokens, last=index == max(update.batches))
        norm = self.strategy.step(self._apply)
        self._refresh_casts()  # now, while the device has work, and not while it waits for the next update
        if stop:
            figures[3].fill_(1)
        ranks.all_reduce_sum(figures)
        torch.div(norm, self._gradient_scale, out=figures[4])
        return figures

    def _refresh_casts(self) -> None:
        if self._casts:
            self._casts.refresh()

    def _apply(self, shards: Sequence[Shard], norm: Tensor) -> None:
        """Unscale, clip and step. Without clipping the norm is still divided, so that it passes on a NaN."""
        divisor = torch.maximum(norm / (self.config.train.clip or inf), self._gradient_scale.to(norm.device))
        self.optimizer.step(shards, self._lr, divisor)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Updates in here leave the weights as they are, and the optimizer as new."""
        self._rehearsing = True
        yield
        self._rehearsing, self.loss_scale = False, self.loss_scale and LossScale()
        self.optimizer.reset()

    @property
    def parameters(self) -> int:
        """Those that learn."""
        return sum(shard.shape.numel() for shard in self.strategy.shards)

    def updates(self, data: TrainingData, position: Position) -> Generator[Update, None, None]:
        """This rank's share of each update from `position` on."""
        return prefetch(self.load(data.windows(self.config.seed, position), self.config.train.batch_tokens))

    def load(self, windows: Iterable[Window], batch_tokens: int) -> Iterator[Update]:
        return load_updates(
            windows,
            batch_tokens=batch_tokens,
            micro_tokens=int(self.hardware.settings.micro_tokens),
            share=self.ranks.rank,
            shares=self.ranks.count,
            fill=self.fill,
            finish=self.prepare,
        )

    @property
    def fill(self) -> Fill:
        return fix_shape if backend_of(self.ranks.device).is_accelerator else round_tokens

    def prepare(self, batch: Batch) -> Batch:
        """A host batch with what this run's attention kernel needs."""
        return prepare_attention(batch, self.hardware.settings.attention, self.config.model, self.ranks.device)

    def whole_model(self) -> Network:
        """A model that this rank can run at its own pace. Under ZeRO-3 it is a copy, which all ranks make."""
        return self.model if self.strategy.zero_stage < 3 else self.model_with(self.copy_weights())

    def copy_weights(self, without: Collection[str] = ()) -> dict[str, Tensor]:
        """All ranks call this."""
        weights = self.strategy.weights()
        return {name: value.to(self.ranks.device, copy=True) for name, value in weights if name not in without}

    def model_with(self, weights: dict[str, Tensor]) -> Network:
        return with_weights(self._new_model, weights)

    def moving_average(self) -> dict[str, Tensor]:
        """All ranks call this."""
        averages = self.optimizer.moving_average()
        frozen = self.copy_weights(without=averages) if self.config.train.freeze else {}
        return frozen | averages

    def _settle_ddp_buckets(self) -> None:
        """DDP regroups its buckets after the first backward pass, which changes the order of summation.

        With that one spent on filler, a resumed run adds exactly as an unbroken one does.
        """
        self.strategy.accumulate(self.prepare(self.model.filler(self.fill)), 0, last=True)

    def _build(self) -> Objective:
        config, settings = self.config, self.hardware.settings
        self.model = self._new_model()
        for name in frozen_names(self.model, config.train.freeze):
            self.model.get_parameter(name).requires_grad_(False)
        for stack in self.model.stacks:
            stack.checkpoint_activations = settings.checkpoint_activations
        return Objective(self.model, self.hardware.dtype, config.train.label_smoothing, self.forward_clock)


def frozen_names(model: Network, parts: Sequence[str]) -> set[str]:
    """A part is a parameter's name or its start, and * stands for anything."""
    names, frozen = [name for name, _ in model.named_parameters()], set()
    for part in parts:
        if not (found := [name for name in names if fnmatchcase(f"{name}.", f"{part}.*")]):
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise SeqloomError(f"train.freeze: the model has no {part}. It has {known}, and names like {names[-2]}")
        frozen.update(found)
    if len(frozen) == len(names):
        raise SeqloomError("train.freeze leaves nothing to train")
    return frozen


def _seed(*place: int) -> int:
    return int(np.random.SeedSequence(place).generate_state(1, np.uint64)[0])
