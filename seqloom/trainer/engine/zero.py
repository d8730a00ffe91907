"""ZeRO 1 to 3. DeepSpeed moves the weights and gradients, and our optimizer updates its partitions.

DeepSpeed is told to neither clip nor cast, so the arithmetic is the same as under DDP.
"""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, redirect_stdout
from math import inf
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from accelerate import DeepSpeedPlugin
from accelerate.utils import patch_environment
from torch import Tensor

from seqloom.batch import Batch
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.distributed.accelerator import start_accelerator
from seqloom.trainer.engine.hardware import Hardware
from seqloom.trainer.engine.strategy import Objective, StepShards, Weights, trainable_parameters
from seqloom.trainer.optim import Shard
from seqloom.utils import private

# DeepSpeed's default buffers take 2 GB each, whatever the model's size.
_BUFFERS_PER_MODEL = 32
_MIN_BUFFER_VALUES = 10**6
_MAX_BUFFER_VALUES = 2 * 10**8
_BUFFER_ALIGNMENT = 64  # values. Stages 1 and 2 refuse an odd size


class ZeroStrategy:
    """Shards the optimizer state (stage 1), the gradients too (2), and the weights too (3)."""

    graph_captures = 0

    def __init__(
        self,
        build: Callable[[], Objective],
        weights: Weights | None,
        hardware: Hardware,
        parameters: int,
        ranks: Ranks,
        exit_stack: ExitStack,
    ) -> None:
        self._deepspeed = _start_deepspeed(ranks, exit_stack)
        config = deepspeed_config(hardware, parameters)
        sharded = hardware.zero_stage == 3
        with self._deepspeed.zero.Init(config_dict_or_path=config, dtype=torch.float32) if sharded else nullcontext():
            objective = build()
        self._model = objective.model
        self._device = ranks.device
        self.gradient_divisor = ranks.count
        if weights:
            for name, parameter in self._model.named_parameters():
                with self._gathered(parameter, modifier_rank=0):
                    if ranks.is_main or not sharded:
                        parameter.data.copy_(weights(name))

        groups = _in_groups(trainable_parameters(objective).values(), config["zero_optimization"]["sub_group_size"])
        self._callback = _Callback(groups)
        with patch_environment(ACCELERATE_CONFIG_DS_FIELDS=""):  # they have been read into `hardware`
            plugin = DeepSpeedPlugin(hf_ds_config=config, zero3_init_flag=False)
        accelerator = start_accelerator(exit_stack, deepspeed_plugin=plugin)
        self._engine, _ = accelerator.prepare(objective, self._callback)
        exit_stack.push(self._release)
        self.zero_stage: int = self._engine.zero_optimization_stage()
        zero = self._engine.optimizer
        places = {
            parameter: private.place_in_stage_3(parameter, zero, ranks.rank)
            if sharded
            else private.place_in_stage_1_or_2(parameter, zero, index)
            for index, group in enumerate(groups)
            for parameter in group
        }
        self.shards = [
            Shard(name, private.whole_shape(each), *places[each])
            for name, each in trainable_parameters(self._model).items()
        ]

    def accumulate(self, batch: Batch, loss_weight: float, is_last: bool) -> Tensor:
        self._engine.set_gradient_accumulation_boundary(is_last)
        loss, sums = self._engine(batch.to(self._device))
        self._engine.backward(loss * loss_weight)
        return sums

    def step(self, step_shards: StepShards) -> Tensor:
        norm = torch.tensor(inf)  # if it is not finite, DeepSpeed does not call back

        def update(partition: Tensor) -> None:
            nonlocal norm
            norm = private.gradient_norm(self._engine.optimizer)
            shards = [shard for shard in self.shards if shard.holder is partition]
            step_shards(shards, norm.to(partition.device))

        self._callback.update = update
        self._engine.step()
        return norm.to(self._device)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._model.named_parameters():
            with self._gathered(parameter):
                yield name, parameter.data

    def _release(self, error_type: object, *_: object) -> None:
        """DeepSpeed's hooks keep its memory alive. After an error they stay: removing them waits for the device."""
        if error_type is None:
            self._engine.destroy()

    def _gathered(self, parameter: Tensor, **options: int) -> AbstractContextManager[None]:
        """All-gathers a parameter for the length of the context. Below stage 3 it is whole already."""
        return self._deepspeed.zero.GatheredParameters([parameter], **options)


class _Callback(torch.optim.Optimizer):
    """Calls our optimizer. DeepSpeed swaps its parameters for flat fp32 partitions, and steps one at a time."""

    update: Callable[[Tensor], None]

    def __init__(self, groups: list[list[Tensor]]) -> None:
        super().__init__([{"params": list(group)} for group in groups], {"lr": 0.0})

    def step(self) -> None:  # type: ignore[override]
        [partition] = [partition for group in self.param_groups for partition in group["params"]]
        self.update(partition)


def _in_groups(parameters: Iterable[Tensor], values: int) -> list[list[Tensor]]:
    """DeepSpeed makes temporary copies of a group at a time, so small groups keep its peak memory low."""
    groups: dict[int, list[Tensor]] = {}
    before = 0
    for parameter in parameters:
        groups.setdefault(before // values, []).append(parameter)
        before += private.whole_shape(parameter).numel()
    return list(groups.values())


def deepspeed_config(hardware: Hardware, parameters: int) -> dict[str, Any]:
    values = min(max(parameters // _BUFFERS_PER_MODEL, _MIN_BUFFER_VALUES), _MAX_BUFFER_VALUES)
    values -= values % _BUFFER_ALIGNMENT
    zero: dict[str, Any] = {
        "stage": hardware.zero_stage,
        "overlap_comm": True,
        "reduce_bucket_size": values,
        "allgather_bucket_size": values,
        "stage3_prefetch_bucket_size": values,
        "stage3_max_live_parameters": 4 * values,
        "stage3_max_reuse_distance": 4 * values,
        "stage3_param_persistence_threshold": 10**4,
        "sub_group_size": 4 * values,
        "offload_optimizer": {"device": "cpu" if hardware.settings.offload_optimizer else "none"},
        "offload_param": {"device": "cpu" if hardware.settings.offload_parameters else "none"},
    }
    for key, value in hardware.tuning.items():
        _, *section, name = key.split(".")
        (zero[section[0]] if section else zero)[name] = value
    return {
        "zero_optimization": zero,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 0.0,
        "timers": {"throughput": {"enabled": False}},  # it would synchronise the device at each micro-batch
        "zero_force_ds_cpu_optimizer": False,
    }


def _start_deepspeed(ranks: Ranks, exit_stack: ExitStack) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = ranks.device.type
    if "WORLD_SIZE" not in os.environ:  # a process started without a launcher is a group of one
        exit_stack.enter_context(patch_environment(RANK=0, LOCAL_RANK=0, WORLD_SIZE=1))
    if not dist.is_initialized():
        dist.init_process_group(
            dist.get_default_backend_for_device(ranks.device), store=dist.HashStore(), rank=0, world_size=1
        )
    with redirect_stdout(sys.stderr):  # its log binds to standard output
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.* is deprecated", FutureWarning)  # its calls, at every layer
    private.skip_shared_memory_extension(deepspeed)
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False)
    return deepspeed
