"""Runs in the trial's child process: real updates of the real engine, with the other ranks' children."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from math import isfinite
from time import perf_counter

import numpy as np
import torch
from torch import Tensor, nn

from seqloom.batch import Batch, Ints
from seqloom.data.loader import Update
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position
from seqloom.device import backend_of
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine.engine import Engine
from seqloom.trainer.engine.hardware import Hardware
from seqloom.trainer.engine.memory import validates_a_copy
from seqloom.trainer.engine.step_queue import StepQueue
from seqloom.trainer.engine.strategy import Weights, trainable_parameters
from seqloom.trainer.loader import Loader
from seqloom.trainer.trial.agreement import SKETCH_SIZE, Fingerprint, sketch
from seqloom.trainer.trial.workload import Workload, rows_within

_CHECK_TOKENS = 1024
_CHECK_LR = 1e-4
_FP16_SCALES = 2.0**10, 2.0**5, 1.0, 2.0**-5  # tried in turn, as training would
_TIMED_UPDATES = 2
_TIMED_MICRO_BATCHES = 2
_TIMED_SECONDS = 1.0
_MEMORY_SHARE = 0.92  # the rest is for fragmentation over a long run, and for batches unlike the probe's


class Measurer:
    """Measures one candidate after another, and keeps the last one's engine."""

    def __init__(self, workload: Workload, ranks: Ranks) -> None:
        self._workload = workload
        self._ranks = ranks
        self._engine: Engine | None = None
        self._graph_outputs: Tensor | None = None  # must not be freed while the engine's graphs can be replayed
        self._exit_stack = ExitStack()

    def fingerprint(self, hardware: Hardware) -> Fingerprint:
        if self._engine and (self._engine.hardware.settings.compile or hardware.settings.compile):
            torch.compiler.reset()  # or each candidate would count towards the limit on recompilations
        found = self._fingerprint(self._new_engine(hardware, None))
        if self._workload.weights:
            return replace(found, trained=self._fingerprint(self._new_engine(hardware, self._workload.weights)))
        return found

    def tokens_per_second(self, hardware: Hardware) -> float:
        """The speed on typical pairs. More gradient accumulation than here is no slower for each token."""
        engine = self._engine_for(hardware)
        workload = self._workload
        max_tokens = _TIMED_MICRO_BATCHES * int(hardware.settings.micro_tokens) * self._ranks.count
        max_target_tokens = max(1, int(max_tokens / workload.tokens_per_target_token))
        batch_tokens = min(workload.config.train.batch_tokens, max_target_tokens)
        updates = list(islice(self._loader(hardware).load(workload.windows(), batch_tokens), _TIMED_UPDATES))
        # Kernels are tuned for each shape. A larger shape also drops the graphs of smaller ones.
        for update in updates * (2 if hardware.settings.cuda_graphs else 1):
            engine.step(1, update, lr=0.0)
        began = perf_counter()
        tokens = 0
        queue = StepQueue(engine)
        for update in cycle(updates):
            tokens += update.tokens
            queue.push(1, update, lr=0.0, stop=perf_counter() - began > _TIMED_SECONDS)
            if queue.is_stopping:
                break
        return tokens / (perf_counter() - began)

    def probe_memory(self, hardware: Hardware) -> None:
        """Runs out of memory if the run would: full micro-batches, of the longest pairs too, and then a validation."""
        engine = self._engine_for(hardware)
        workload = self._workload
        loader = self._loader(hardware)
        tokens = int(hardware.settings.micro_tokens)
        batches = [loader.collate(pairs, rows_within(pairs, tokens)) for pairs in (workload.longest, workload.typical)]
        for _ in range(2):  # the second has the first one's gradients and graphs beside it
            engine.step(1, self._update(batches), lr=0.0)
        if workload.validate:
            copies = validates_a_copy(workload.config, hardware.settings)
            model = engine.model_with(engine.copy_weights()) if copies else engine.model
            workload.validate(model.eval())
            model.train()

    def _fingerprint(self, engine: Engine) -> Fingerprint:
        """Every rank learns from the same micro-batch, so that each can be compared with its own reference."""
        began = perf_counter()
        pairs, rows = self._check_pairs(engine.hardware)
        # With CUDA graphs the first is recorded, so the second shows a replay on sentences that lie elsewhere.
        loader = self._loader(engine.hardware)
        first = self._update([_with_other_labels(loader.collate(pairs, rows[::-1]))])
        second = self._update([_with_other_labels(loader.collate(pairs, rows))])
        engine.model.scale_dropout(0)
        with _watching_gradients(engine) as sketches, _watching_activations(engine) as activations:
            for scale in _FP16_SCALES if engine.loss_scale else [1.0]:
                _step(engine, 1, first, 0.0, scale)
                loss, grad_norm = _step(engine, 1, second, 0.0, scale)
                if isfinite(grad_norm):
                    break
            before = _weight_sketches(engine)
            engine.optimizer.reset()
            loss, grad_norm = _step(engine, 1, second, _CHECK_LR, scale)
            step_norm = float((_weight_sketches(engine) - before).norm())
        gradients = (sketches / scale).cpu().numpy()  # now, since replays of a CUDA graph go on writing to them
        self._graph_outputs = sketches
        engine.model.scale_dropout(1)
        losses = [_step(engine, step, second, 0.0, scale)[0] for step in (1, 2, 3)]
        return Fingerprint(
            loss=loss,
            names=list(trainable_parameters(engine.model)),
            gradients=gradients,
            grad_norm=grad_norm,
            step_norm=step_norm,
            fresh_dropout=bool(engine.model.dropouts()) and losses[1] != losses[2],
            largest_activation=float(torch.stack(activations).max()) if activations else 0.0,
            seconds=perf_counter() - began,
        )

    def _engine_for(self, hardware: Hardware) -> Engine:
        """The last engine, if only the micro-batch size differs, or else a new one."""
        engine = self._engine
        if engine and engine.hardware.with_settings(micro_tokens=hardware.settings.micro_tokens) == hardware:
            return engine
        del engine
        return self._new_engine(hardware, None)

    def _new_engine(self, hardware: Hardware, weights: Weights | None) -> Engine:
        ranks = self._ranks
        workload = self._workload
        self._engine = None
        self._exit_stack.close()
        gc.collect()
        ranks.use_device(hardware.settings.device)
        backend_of(ranks.device).empty_cache()
        backend_of(ranks.device).limit_memory(ranks.device, hardware.memory, _MEMORY_SHARE)
        self._engine = Engine(ranks, workload.config, hardware, workload.build_model, self._exit_stack, weights)
        return self._engine

    def _check_pairs(self, hardware: Hardware) -> tuple[Pairs, Ints]:
        """The longest pair, which takes a kernel's other branches, and typical ones."""
        workload = self._workload
        asked = hardware.asked.micro_tokens
        pairs = Pairs.join([workload.longest.take(np.array([-1])), workload.typical])
        return pairs, rows_within(pairs, _CHECK_TOKENS if asked == "auto" else min(_CHECK_TOKENS, asked))

    def _loader(self, hardware: Hardware) -> Loader:
        return Loader(self._workload.config, hardware, self._ranks, self._workload.start_id)

    def _update(self, batches: list[Batch]) -> Update:
        tokens = self._ranks.count * sum(int(batch.loss_mask.sum()) for batch in batches)
        return Update(batches=dict(enumerate(batches)), tokens=tokens, source_tokens=tokens, position=Position())


def _with_other_labels(batch: Batch) -> Batch:
    """Each token gets the next one's label. On data that a model has learned, its gradient is mere rounding."""
    labels = batch.labels.clone()
    labels[batch.loss_mask] = labels[batch.loss_mask].roll(-1)
    return replace(batch, labels=labels)


def _step(engine: Engine, step: int, update: Update, lr: float, scale: float) -> tuple[float, float]:
    """The loss, and the gradient's norm."""
    loss, *_, norm = engine.enqueue(step, update, lr, scale, False).tolist()
    return loss / update.tokens, norm


def _weight_sketches(engine: Engine) -> Tensor:
    return torch.stack([sketch(shard.weight) for shard in engine.strategy.shards])


@contextmanager
def _watching_gradients(engine: Engine) -> Iterator[Tensor]:
    """[parameters, SKETCH_SIZE], of this rank's latest micro-batch. A CUDA graph records the hooks' work too."""
    parameters = list(trainable_parameters(engine.model).values())
    sketches = torch.zeros(len(parameters), SKETCH_SIZE, device=engine.ranks.device)

    def note(row: Tensor, grad: Tensor) -> None:
        row.copy_(sketch(grad))

    with ExitStack() as hooks:
        for parameter, row in zip(parameters, sketches, strict=True):
            hooks.enter_context(parameter.register_hook(partial(note, row)))
        yield sketches


@contextmanager
def _watching_activations(engine: Engine) -> Iterator[list[Tensor]]:
    """The largest values that fp16 would have to hold."""
    peaks: list[Tensor] = []

    def note(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        peaks.extend(each.detach().abs().max().float() for each in (inputs[0], output))

    settings = engine.hardware.settings
    with ExitStack() as hooks:
        if settings.precision == "fp32" and not (settings.compile or settings.cuda_graphs or settings.triton):
            for module in engine.model.modules():
                if isinstance(module, nn.Linear):
                    hooks.enter_context(module.register_forward_hook(note))
        yield peaks
