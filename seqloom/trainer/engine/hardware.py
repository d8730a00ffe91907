"""What `auto` means for these ranks. On the same hardware, a run always gets the same answer."""

import os
import platform
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from itertools import pairwise
from time import perf_counter
from typing import Any

import psutil
import torch

from seqloom.config import HardwareConfig, ModelConfig, RunConfig
from seqloom.errors import SeqloomError
from seqloom.model.attention import flash_obstacle
from seqloom.trainer.engine.launcher import reconcile
from seqloom.trainer.engine.memory import parameter_count, state_bytes, token_bytes
from seqloom.trainer.engine.ranks import Ranks

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_STAGES = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3}  # cheapest first
_USABLE_SHARE = 0.8  # the rest is for the loss's chunks, communication buffers and fragmentation
# On a CPU, a pass is large enough once the work on the weights, which each pass repeats, is small beside it.
_CPU_ACTIVATION_BYTES, _CPU_PASS_TOKENS = 768 * 2**20, 5120
_LEAST_MICRO_TOKENS = 1024
_BF16_GAIN = 1.2  # on a product. The casts around each take as much


@dataclass(frozen=True)
class Hardware:
    settings: HardwareConfig  # with no `auto` left
    tuning: dict[str, Any]  # for DeepSpeed
    bf16: dict[str, bool] = field(default_factory=dict)  # what `precision: auto` found, by processor

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.settings.precision]

    @property
    def zero_stage(self) -> int:
        return _STAGES[self.settings.strategy]


def resolve_hardware(config: RunConfig, ranks: Ranks, earlier: Mapping[str, bool] | None = None) -> Hardware:
    """All ranks must plan alike, so the weakest device decides. `earlier` is the `bf16` of the run's last start."""
    request = ranks.on_each(lambda: reconcile(config))[0]
    asked, device = request.hardware, ranks.device
    memory = min(ranks.gather(asked.memory_gb * 2**30 if asked.memory_gb else _memory(ranks)))
    bf16: dict[str, bool] = {}
    if asked.precision == "auto":
        name = _processor(device)
        faster = earlier[name] if earlier and name in earlier else bf16_is_faster(device, config.model)
        bf16 = dict(ranks.gather((name, all(ranks.gather(faster)))))
    settings = choose(config, asked, ranks.count, memory, device.type, all(bf16.values()))
    if settings.cuda_graphs:
        ranks.on_each(lambda: _check_graphs(config.model, settings, device))
    if settings.strategy != "ddp" and not find_spec("deepspeed"):
        raise SeqloomError(f"{settings.strategy} needs DeepSpeed: install seqloom's `deepspeed` extra")
    return Hardware(settings, request.tuning, bf16)


def choose(
    config: RunConfig, asked: HardwareConfig, ranks: int, memory: float, device: str, bf16: bool
) -> HardwareConfig:
    precision = "bf16" if bf16 else "fp16" if device == "cuda" else "fp32"
    asked = asked.model_copy(
        update={
            "precision": precision if asked.precision == "auto" else asked.precision,
            "compile": asked.compile is True,
        }
    )
    parameters, token = parameter_count(config), token_bytes(config, asked)
    candidates = [asked.model_copy(update={"strategy": name}) for name in _strategies(asked)]
    rooms = [
        _USABLE_SHARE * memory - state_bytes(parameters, each, ranks, bool(config.train.ema)) for each in candidates
    ]
    least = _LEAST_MICRO_TOKENS if asked.micro_tokens == "auto" else asked.micro_tokens
    for settings, room in zip(candidates, rooms, strict=True):
        # Validation under ZeRO-3 gathers the weights, in the room that activations have otherwise.
        needed = max(min(least, 3 * config.train.batch_tokens) * token, 4 * parameters * (settings.strategy == "zero3"))
        if room >= needed or asked.strategy != "auto":
            break
    else:
        raise SeqloomError(
            f"{parameters / 1e6:,.0f}M parameters and {least:,} tokens to a pass do not fit {ranks} x "
            f"{memory / 2**30:.1f} GB under any strategy: add devices, set hardware.offload_optimizer or "
            "hardware.checkpoint_activations, or name a hardware.strategy to try it anyway"
        )
    if asked.micro_tokens != "auto":
        return settings
    room = min(room, max(_CPU_ACTIVATION_BYTES, _CPU_PASS_TOKENS * token)) if device == "cpu" else room
    return settings.model_copy(update={"micro_tokens": max(1, int(room / token) // least) * least})


def use_repeatable_kernels(until_done: ExitStack) -> None:
    until_done.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def _check_graphs(model: ModelConfig, settings: HardwareConfig, device: torch.device) -> None:
    """Other attention lays each batch out on the host, which a graph would not repeat."""
    narrow, relative = settings.precision != "fp32", model.positions == "relative"
    if need := flash_obstacle(device, narrow, model.head_dim, model.attention_dropout, relative):
        raise SeqloomError(f"hardware.cuda_graphs needs {need}")
    if settings.checkpoint_activations:  # it reads the generator's state, which cannot be captured
        raise SeqloomError("hardware.cuda_graphs does not work with hardware.checkpoint_activations")


def _strategies(asked: HardwareConfig) -> list[str]:
    """Those that suit the other settings, cheapest first."""
    names: list[str] = list(_STAGES) if asked.strategy == "auto" else [asked.strategy]
    for key, suits in (
        ("offload_optimizer", ["zero1", "zero2", "zero3"]),
        ("offload_parameters", ["zero3"]),
        ("cuda_graphs", ["ddp"]),
        ("compile", ["ddp", "zero1", "zero2"]),  # ZeRO-3 swaps the weights under a compiled layer
    ):
        if getattr(asked, key):
            if not set(names) & set(suits):
                raise SeqloomError(f"hardware.{key} works with {', '.join(suits)}, not with {', '.join(names)}")
            names = [name for name in names if name in suits]
    return names


def _memory(ranks: Ranks) -> float:
    if ranks.device.type == "cuda":
        return torch.cuda.get_device_properties(ranks.device).total_memory
    return psutil.virtual_memory().total / ranks.on_this_machine


def bf16_is_faster(device: torch.device, model: ModelConfig) -> bool:
    """On a CPU it is timed, as the instructions that it lists tell little of what its libraries make of them."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)

    def seconds(dtype: torch.dtype) -> float:
        x, weight = (torch.ones(rows, min(model.d_model, 512), dtype=dtype) for rows in (512, min(model.d_ff, 1024)))
        marks = [perf_counter()]
        while len(marks) < 4 or marks[-1] - marks[1] < 0.02:
            torch.mm(x, weight.T)
            marks.append(perf_counter())
        return min(later - mark for mark, later in pairwise(marks))

    return seconds(torch.float32) > _BF16_GAIN * seconds(torch.bfloat16)


def _processor(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return " ".join(
        [platform.machine(), *sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)]
    )


def describe(hardware: Hardware, ranks: Ranks) -> str:
    settings, device = hardware.settings, ranks.device
    threads = torch.get_num_threads()
    name = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {threads} thread{'s' * (threads > 1)}"
    )
    options = "".join(f", {key.replace('_', ' ')}" for key, value in settings if value is True)
    return (
        f"Ranks: {ranks.count} ({name}). Strategy: {settings.strategy}{options}. "
        f"Precision: {settings.precision}. Micro-batch: up to {settings.micro_tokens:,} tokens"
    )
