"""One update: accumulate, unscale, clip, step. It is the same under every strategy."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.allocator import keep_freed_memory, keeping_freed_memory
from seqloom.batch import fix_shape, round_tokens
from seqloom.config import ModelConfig, RunConfig
from seqloom.data.loader import Update, load_updates, prefetch
from seqloom.data.plan import Position, TrainingData, Window
from seqloom.errors import SeqloomError
from seqloom.inference.folder import with_weights
from seqloom.model.attention import has_flash_kernels
from seqloom.model.network import Network
from seqloom.trainer.engine.graphs import Replayed
from seqloom.trainer.engine.hardware import Hardware, use_repeatable_kernels
from seqloom.trainer.engine.memory import parameter_count
from seqloom.trainer.engine.optim import Optimizer, Shard
from seqloom.trainer.engine.ranks import Ranks
from seqloom.trainer.engine.stopwatch import Stopwatch
from seqloom.trainer.engine.strategy import Objective, Replicated, Strategy, Weights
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
            graphs = hardware.settings.cuda_graphs
            self.strategy = Replayed(objective, ranks) if graphs else Replicated(objective, ranks, until_done)
        if hardware.settings.compile:
            self.model.compile_layers()
        hidden = [f"{name}.weight" for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        self.optimizer = Optimizer(self.strategy.shards, hidden, config.train, ranks, hardware.dtype)
        self.loss_scale = LossScale() if hardware.dtype == torch.float16 else None
        keep_freed_memory(not hardware.zero_stage)

    def step(self, step: int, update: Update, stop: bool = False) -> Outcome:
        """Learn from one update. If its gradient is not finite, every rank skips it."""
        rate = 0.0 if self._rehearsing else learning_rate(self.config, step)
        scale = self.loss_scale.scale if self.loss_scale else 1.0
        *totals, stops, norm = self.queue(step, update, rate, scale, stop).tolist()  # the one wait for the device
        loss, nll, accuracy = (total / update.tokens for total in totals)
        outcome = Outcome(loss, nll, accuracy, norm, rate, scale, stops > 0)
        if not outcome.skipped:
            self.optimizer.follow(step)
        if self.loss_scale:
            self.loss_scale.update(outcome.skipped)
        return outcome

    def queue(self, step: int, update: Update, rate: float, scale: float, stop: bool) -> Tensor:
        """Hand the device an update's work. [5]: the objective's sums, the ranks that ask to stop, and the norm."""
        ranks, clip = self.ranks, self.config.train.clip
        sums = torch.zeros(3, device=ranks.device)
        for index, batch in update.batches.items():
            # Dropout depends on the place in the run alone, so it has no state to save.
            torch.manual_seed(_seed(self.config.seed, step, index))
            sums += self.strategy.accumulate(batch, scale / update.tokens, last=index == max(update.batches))

        excess = scale / ranks.count  # the strategies average over ranks, where the update's mean needs their sum

        def apply(shards: Sequence[Shard], norm: Tensor) -> None:
            # Without clipping it is still divided, so that a norm that is not finite gives such a divisor.
            self.optimizer.step(shards, rate, (norm / (clip or inf)).clamp(min=excess))

        norm = self.strategy.step(apply) / excess
        return torch.cat([ranks.add_up(torch.cat([sums, sums.new_full((1,), stop)])), norm.view(1)])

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
            fill=fix_shape if has_flash_kernels(self.ranks.device) else round_tokens,
        )

    def whole_model(self) -> Network:
        """A model that this rank can run at its own pace. Under ZeRO-3 it is a copy, which all ranks make."""
        return self.model if self.strategy.zero_stage < 3 else self.model_with(self.copy_weights())

    def copy_weights(self) -> dict[str, Tensor]:
        """All ranks call this."""
        return {name: value.to(self.ranks.device, copy=True) for name, value in self.strategy.weights()}

    def model_with(self, weights: dict[str, Tensor]) -> Network:
        return with_weights(self._new_model, weights)

    def moving_average(self) -> dict[str, Tensor]:
        """All ranks call this."""
        return (self.copy_weights() if self.config.train.freeze else {}) | self.optimizer.moving_average()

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
