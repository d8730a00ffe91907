"""One update: forward and backward with gradient accumulation, then unscale, clip and step."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from fnmatch import fnmatchcase
from functools import partial
from math import inf, isfinite
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.config import RunConfig
from seqloom.data.loader import Update
from seqloom.device import backend_of
from seqloom.inference.model_folder import with_weights
from seqloom.model.kernels import setup
from seqloom.model.network import Network
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine.batch_layout import BatchLayout
from seqloom.trainer.engine.cuda_graphs import CudaGraphStrategy
from seqloom.trainer.engine.ddp import DDPStrategy
from seqloom.trainer.engine.hardware import Hardware, use_deterministic_kernels
from seqloom.trainer.engine.memory import parameter_count
from seqloom.trainer.engine.stopwatch import Stopwatch
from seqloom.trainer.engine.strategy import Objective, Strategy, Weights
from seqloom.trainer.engine.zero import ZeroStrategy
from seqloom.trainer.optim import FlatTensor, Optimizer, Shard
from seqloom.utils.allocator import keep_freed_memory
from seqloom.utils.errors import SeqloomError

BuildModel = Callable[[int], Network]  # from a seed

_SCALE_GROWTH_UPDATES = 2000


@dataclass(frozen=True)
class StepResult:
    """What an update measured, over all ranks."""

    loss: float  # per target token
    nll: float  # the loss without label smoothing
    accuracy: float
    grad_norm: float  # before clipping
    loss_scale: float
    stop: bool  # some rank asked to stop

    @property
    def skipped(self) -> bool:
        return not isfinite(self.grad_norm)


@dataclass(frozen=True)
class EngineState:
    """One rank's part of all that is needed to resume, copied to the host. The parts fit any other layout too."""

    weights: dict[str, Tensor]  # whole, by parameter name. Only the main rank has them
    optimizer: dict[str, Tensor]  # no two ranks have the same key
    scalars: dict[str, Any]  # for JSON, and the same on every rank


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16. torch's GradScaler cannot see the gradients that ZeRO holds."""

    scale: float = 2.0**16
    good_updates: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_updates += 1
        if overflowed or self.good_updates == _SCALE_GROWTH_UPDATES:
            self.scale *= 0.5 if overflowed else 2
            self.good_updates = 0


class Engine:
    """A model with its optimizer, spread over the ranks. It is handed micro-batches and a learning rate."""

    def __init__(
        self,
        ranks: Ranks,
        config: RunConfig,
        hardware: Hardware,
        build_model: BuildModel,
        exit_stack: ExitStack,
        weights: Weights | None = None,
    ) -> None:
        """The model starts from `weights`, or else from the seed."""
        self.ranks = ranks
        self.hardware = hardware
        self._config = config
        self._build_model = partial(build_model, _derived_seed(config.seed))
        settings = hardware.settings
        ranks.use_device(settings.device)
        if settings.deterministic:
            use_deterministic_kernels(exit_stack)

        keep_freed_memory(False)  # what building needs is not needed again
        self.forward_clock = Stopwatch(ranks.device)
        self.strategy = self._make_strategy(weights, exit_stack)
        # ZeRO-3 gathers a weight only within its own layer's forward pass, and keeps no whole copy to cast.
        fuses_linears = hardware.dtype != torch.float32 and hardware.zero_stage < 3
        self._casts = setup.fuse_linears(self.model, hardware.dtype) if fuses_linears else None
        self._refresh_casts()
        if settings.triton:
            setup.use_triton(self.model, ranks.device, hardware.dtype)
        if settings.compile:
            setup.compile_layers(self.model)

        matrices = [f"{name}.weight" for name, module in self.model.named_modules() if isinstance(module, nn.Linear)]
        self.optimizer = Optimizer(self.strategy.shards, matrices, config.train, ranks, hardware.dtype)
        self.loss_scale = LossScale() if hardware.dtype == torch.float16 else None
        # These are tensors, since a CUDA graph would keep a number.
        self._lr = torch.zeros((), device=ranks.device)
        self._gradient_scale = torch.ones((), device=ranks.device)  # the gradient, over that of the mean loss
        if isinstance(self.strategy, DDPStrategy) and ranks.count > 1:
            self._settle_ddp_buckets()
        keep_freed_memory(not hardware.zero_stage)

    def step(self, step: int, update: Update, lr: float, stop: bool = False) -> StepResult:
        """Learns from one update. If its gradient is not finite, every rank skips it."""
        return self.start_step(step, update, lr, stop)()

    def start_step(self, step: int, update: Update, lr: float, stop: bool = False) -> Callable[[], StepResult]:
        """Queues `step`'s work, and returns the function that waits for its result."""
        scale = self.loss_scale.scale if self.loss_scale else 1.0
        read = backend_of(self.ranks.device).start_reading(self.enqueue(step, update, lr, scale, stop))

        def finish() -> StepResult:
            loss, log_prob, correct, stop_requests, grad_norm = read()
            result = StepResult(
                loss=loss / update.tokens,
                nll=-log_prob / update.tokens,
                accuracy=correct / update.tokens,
                grad_norm=grad_norm,
                loss_scale=scale,
                stop=stop_requests > 0,
            )
            if not result.skipped:
                self.optimizer.update_ema(step)
            if self.loss_scale and isfinite(loss):  # no scale mends an overflow in the forward pass
                self.loss_scale.update(result.skipped)
            return result

        return finish

    @property
    def can_run_ahead(self) -> bool:
        """Whether an update may be queued before the last one's result is in. The loss scale and the EMA need it."""
        return backend_of(self.ranks.device).is_accelerator and not (self.loss_scale or self._config.train.ema)

    def enqueue(self, step: int, update: Update, lr: float, loss_scale: float, stop: bool) -> Tensor:
        """Hands the device an update's work without waiting for it.

        Returns [5]: the objective's three sums, the number of ranks that ask to stop, and the gradient norm.
        """
        ranks = self.ranks
        self._lr.fill_(lr)
        # DDP and ZeRO average the gradient over the ranks, where the update's mean loss needs their sum.
        self._gradient_scale.fill_(loss_scale / self.strategy.gradient_divisor)
        results = torch.zeros(5, device=ranks.device)
        sums = results[:3]
        for index, batch in update.batches.items():
            # Dropout depends only on the micro-batch's place in the run, so it has no state to save.
            backend_of(ranks.device).seed(ranks.device, _derived_seed(self._config.seed, step, index))
            is_last = index == max(update.batches)
            sums += self.strategy.accumulate(batch, loss_scale / update.tokens, is_last)
        grad_norm = self.strategy.step(self._clip_and_step)
        self._refresh_casts()  # now, while the device has work, and not while it waits for the next update
        if stop:
            results[3].fill_(1)
        ranks.all_reduce_sum(results)
        torch.div(grad_norm, self._gradient_scale, out=results[4])
        return results

    def _clip_and_step(self, shards: Sequence[Shard], grad_norm: Tensor) -> None:
        """One divisor both unscales and clips. Without clipping the norm is still divided, to pass on a NaN."""
        clip = self._config.train.clip or inf
        divisor = torch.maximum(grad_norm / clip, self._gradient_scale.to(grad_norm.device))
        self.optimizer.step(shards, self._lr, divisor)

    # State

    def state_dict(self) -> EngineState:
        """All ranks call this."""
        is_main = self.ranks.is_main
        return EngineState(
            weights={name: value.to("cpu", copy=True) for name, value in self.strategy.weights() if is_main},
            optimizer={key: value.to("cpu", copy=True) for key, value in self.optimizer.state_dict().items()},
            scalars={
                "adam_steps": {name: int(count) for name, count in self.optimizer.step_counts.items()},
                "loss_scale": asdict(self.loss_scale) if self.loss_scale else None,
            },
        )

    def load_state_dict(self, optimizer: Iterable[tuple[str, FlatTensor]], scalars: Mapping[str, Any]) -> None:
        """Takes the `optimizer` tensors of all the ranks that saved, however many. Weights go to the constructor."""
        self.optimizer.load_state_dict(optimizer)
        for name, count in self.optimizer.step_counts.items():
            count.fill_(scalars["adam_steps"].get(name, 0))
        if self.loss_scale and scalars["loss_scale"]:
            self.loss_scale = LossScale(**scalars["loss_scale"])

    def reset_optimizer(self) -> None:
        """Forgets the steps so far. After steps with a learning rate of 0, the engine is then as new."""
        self.optimizer.reset()
        if self.loss_scale:
            self.loss_scale = LossScale()

    @property
    def parameters(self) -> int:
        """The number of trainable parameters."""
        return sum(shard.shape.numel() for shard in self.strategy.shards)

    def whole_model(self) -> Network:
        """A model that this rank can run at its own pace. Under ZeRO-3 it is a copy, which all ranks make together."""
        return self.model if self.strategy.zero_stage < 3 else self.model_with(self.copy_weights())

    def copy_weights(self, without: Collection[str] = ()) -> dict[str, Tensor]:
        """The whole weights, on the device. All ranks call this."""
        weights = self.strategy.weights()
        return {name: value.to(self.ranks.device, copy=True) for name, value in weights if name not in without}

    def ema_weights(self) -> dict[str, Tensor]:
        """The moving average of the weights, with the frozen ones as they are. All ranks call this."""
        averages = self.optimizer.ema_weights()
        frozen = self.copy_weights(without=averages) if self._config.train.freeze else {}
        return frozen | averages

    def model_with(self, weights: dict[str, Tensor]) -> Network:
        return with_weights(self._build_model, weights)

    # Setting up

    def _make_strategy(self, weights: Weights | None, exit_stack: ExitStack) -> Strategy:
        if self.hardware.zero_stage:
            parameters = parameter_count(self._config)
            return ZeroStrategy(self._build_objective, weights, self.hardware, parameters, self.ranks, exit_stack)
        objective = self._build_objective()
        if weights:
            for name, parameter in self.model.named_parameters():
                parameter.data.copy_(weights(name))
        if self.hardware.settings.cuda_graphs:
            return CudaGraphStrategy(objective, self.ranks, self.hardware.settings)
        return DDPStrategy(objective, self.ranks, exit_stack)

    def _build_objective(self) -> Objective:
        train = self._config.train
        self.model = self._build_model()
        for name in frozen_names(self.model, train.freeze):
            self.model.get_parameter(name).requires_grad_(False)
        for stack in self.model.stacks:
            stack.checkpoint_activations = self.hardware.settings.checkpoint_activations
        return Objective(self.model, self.hardware.dtype, train.label_smoothing, self.forward_clock)

    def _settle_ddp_buckets(self) -> None:
        """DDP regroups its buckets after the first backward pass, which changes the order of summation.

        With that backward pass spent on filler, a resumed run adds exactly as an unbroken one does.
        """
        layout = BatchLayout(self._config.model, self.hardware.settings)
        self.strategy.accumulate(layout.prepare(self.model.filler_batch(layout.fill)), 0, is_last=True)

    def _refresh_casts(self) -> None:
        if self._casts:
            self._casts.refresh()


def frozen_names(model: Network, parts: Sequence[str]) -> set[str]:
    """The parameters that `train.freeze` names. A part is a name or its start, and * stands for anything."""
    names = [name for name, _ in model.named_parameters()]
    frozen = set()
    for part in parts:
        found = [name for name in names if fnmatchcase(f"{name}.", f"{part}.*")]
        if not found:
            known = ", ".join(dict.fromkeys(name.partition(".")[0] for name in names))
            raise SeqloomError(f"train.freeze: the model has no {part}. It has {known}, and names like {names[-2]}")
        frozen.update(found)
    if len(frozen) == len(names):
        raise SeqloomError("train.freeze leaves nothing to train")
    return frozen


def _derived_seed(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])
