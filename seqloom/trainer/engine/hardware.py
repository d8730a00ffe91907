"""Resolves the `auto` hardware settings by calculation. The start-up trial then improves on all but the strategy."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, Self

import torch

from seqloom.config import HardwareConfig, ModelConfig, RunConfig
from seqloom.device import TRITON_NEEDS, backend_of
from seqloom.model.kernels.attention import attention_unsupported_reason
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.distributed.launcher import reconcile
from seqloom.trainer.engine.memory import parameter_count, state_bytes, token_bytes, validates_a_copy
from seqloom.utils.errors import SeqloomError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_STAGES = {"ddp": 0, "zero1": 1, "zero2": 2, "zero3": 3}  # cheapest first
# The strategies that each setting works with.
_SUITABLE_STRATEGIES = {
    "offload_optimizer": ["zero1", "zero2", "zero3"],
    "offload_parameters": ["zero3"],
    "cuda_graphs": ["ddp"],
    "compile": ["ddp", "zero1", "zero2"],  # ZeRO-3 swaps the weights under a compiled layer
}
_USABLE_SHARE = 0.8  # the rest is for the loss's chunks, communication buffers and fragmentation
# On a CPU, a micro-batch is large enough once the work on the weights, which each one repeats, is small beside it.
_CPU_ACTIVATION_BYTES = 768 * 2**20
_CPU_MICRO_TOKENS = 5120
_MIN_MICRO_TOKENS = 1024


@dataclass(frozen=True)
class Hardware:
    """The `hardware` settings, resolved for these ranks."""

    settings: HardwareConfig  # with no `auto` left
    asked: HardwareConfig  # by the config and the launcher
    memory: float = 0  # bytes, on the smallest device
    tuning: dict[str, Any] = field(default_factory=dict)  # for DeepSpeed
    bf16: dict[str, bool] = field(default_factory=dict)  # what `precision: auto` found, by processor

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.settings.precision]

    @property
    def zero_stage(self) -> int:
        return _STAGES[self.settings.strategy]

    @property
    def portable_settings(self) -> HardwareConfig:
        """The settings for a run's config.yaml. Those that suit only this card stay `auto`, so it works on any."""
        keys = "device", "trial", "attention", "triton", "compile", "cuda_graphs"
        return self.settings.model_copy(update={key: getattr(self.asked, key) for key in keys})

    def with_settings(self, **values: Any) -> Self:
        return replace(self, settings=self.settings.model_copy(update=values))


def resolve_hardware(config: RunConfig, ranks: Ranks, earlier: Mapping[str, bool] | None = None) -> Hardware:
    """Resolves the `auto` hardware settings: precision, strategy, attention kernel and micro-batch size.

    All ranks must plan alike, so the weakest device decides. `earlier` is the `bf16` of the run's last start.
    """
    request = ranks.on_each(lambda: reconcile(config))[0]
    asked = request.hardware
    device = ranks.device
    backend = backend_of(device)
    own_memory = asked.memory_gb * 2**30 if asked.memory_gb else backend.total_memory(device, ranks.on_this_machine)
    memory = min(ranks.gather(own_memory))
    bf16: dict[str, bool] = {}
    if asked.precision == "auto":
        name = backend.identity(device)
        faster = earlier[name] if earlier and name in earlier else bf16_is_faster(device, config.model)
        bf16 = dict(ranks.gather((name, all(ranks.gather(faster)))))
    settings = choose(config, asked, ranks.count, memory, device, all(bf16.values()))
    if settings.attention == "auto":
        has_flash = all(ranks.gather(backend.is_nvidia_ampere_or_newer(device)))
        suits_flash = not attention_unsupported_reason("flash", config.model, settings.precision, device)
        settings = settings.model_copy(update={"attention": "flash" if has_flash and suits_flash else "sdpa"})
    _refuse_unsupported(config.model, asked, settings)
    if settings.strategy != "ddp" and not find_spec("deepspeed"):
        raise SeqloomError(f"{settings.strategy} needs DeepSpeed: install seqloom's `deepspeed` extra")
    return Hardware(settings=settings, asked=asked, memory=memory, tuning=request.tuning, bf16=bf16)


def choose(
    config: RunConfig, asked: HardwareConfig, ranks: int, memory: float, device: torch.device, bf16: bool
) -> HardwareConfig:
    """Resolves all but the attention kernel. Only the trial chooses fp16, since a model may overflow in it."""
    cautious = {
        "device": device.type,
        "trial": backend_of(device).is_accelerator,
        "precision": "bf16" if bf16 else "fp32",
        "triton": False,
        "compile": False,
        "cuda_graphs": False,
    }
    asked = asked.model_copy(update={key: value for key, value in cautious.items() if getattr(asked, key) == "auto"})
    parameters = parameter_count(config)
    least = _MIN_MICRO_TOKENS if asked.micro_tokens == "auto" else asked.micro_tokens
    for strategy in _strategies(asked):
        settings = asked.model_copy(update={"strategy": strategy})
        activations = min(least, 3 * config.train.batch_tokens) * token_bytes(config, settings)
        validation = 4 * parameters if validates_a_copy(config, settings) else 0
        if _room(config, settings, ranks, memory) >= max(activations, validation) or asked.strategy != "auto":
            break
    else:
        raise SeqloomError(
            f"{parameters / 1e6:,.0f}M parameters and {least:,} tokens to a micro-batch do not fit {ranks} x "
            f"{memory / 2**30:.1f} GB under any strategy: add devices, set hardware.offload_optimizer or "
            "hardware.checkpoint_activations, or name a hardware.strategy to try it anyway"
        )
    if asked.micro_tokens != "auto":
        return settings
    return settings.model_copy(update={"micro_tokens": calculated_micro_tokens(config, settings, ranks, memory)})


def calculated_micro_tokens(config: RunConfig, settings: HardwareConfig, ranks: int, memory: float) -> int:
    """The largest micro-batch that should fit beside the weights and the optimizer state."""
    room = _room(config, settings, ranks, memory)
    token = token_bytes(config, settings)
    if not backend_of(torch.device(settings.device)).is_accelerator:
        room = min(room, max(_CPU_ACTIVATION_BYTES, _CPU_MICRO_TOKENS * token))
    return max(1, int(room / token) // _MIN_MICRO_TOKENS) * _MIN_MICRO_TOKENS


def unsupported_reason(key: str, model: ModelConfig, settings: HardwareConfig) -> str | None:
    """Why the value that `settings` has for `key` cannot work with the rest, as far as that is known without trying."""
    device = torch.device(settings.device)
    if key == "attention":
        if settings.attention == "flex" and settings.deterministic and model.positions == "relative":
            return "does not work with hardware.deterministic: it sums the relative bias's gradient in any order"
        if settings.attention == "triton" and settings.compile:
            return "does not work with hardware.compile"
        return attention_unsupported_reason(settings.attention, model, settings.precision, device)
    if key == "triton" and settings.triton and not backend_of(device).may_have_triton(device):
        return f"needs {TRITON_NEEDS}"
    if key not in ("compile", "cuda_graphs") or not getattr(settings, key):
        return None
    if settings.strategy not in _SUITABLE_STRATEGIES[key]:
        return f"does not work with {settings.strategy}"
    if key == "cuda_graphs" and not backend_of(device).has_cuda_graphs:
        return "needs a GPU with CUDA"
    if key == "cuda_graphs" and settings.checkpoint_activations:  # it reads the generator's state on the host
        return "does not work with hardware.checkpoint_activations"
    return None


def _refuse_unsupported(model: ModelConfig, asked: HardwareConfig, settings: HardwareConfig) -> None:
    if settings.trial and asked.precision == "auto":  # it may yet find a 16-bit precision
        settings = settings.model_copy(update={"precision": "fp16"})
    for key in ("attention", "triton", "cuda_graphs"):
        if reason := unsupported_reason(key, model, settings):
            name = f"attention={settings.attention}" if key == "attention" else key
            raise SeqloomError(f"hardware.{name} {reason}")


def _room(config: RunConfig, settings: HardwareConfig, ranks: int, memory: float) -> float:
    """The bytes that are left for activations."""
    return _USABLE_SHARE * memory - state_bytes(parameter_count(config), settings, ranks, bool(config.train.ema))


def use_deterministic_kernels(exit_stack: ExitStack) -> None:
    exit_stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)


def _strategies(asked: HardwareConfig) -> list[str]:
    """The strategies that suit the other settings, cheapest first."""
    names: list[str] = list(_STAGES) if asked.strategy == "auto" else [asked.strategy]
    for key, suits in _SUITABLE_STRATEGIES.items():
        if getattr(asked, key):
            if not set(names) & set(suits):
                raise SeqloomError(f"hardware.{key} works with {', '.join(suits)}, not with {', '.join(names)}")
            names = [name for name in names if name in suits]
    return names


def bf16_is_faster(device: torch.device, model: ModelConfig) -> bool:
    return "bf16" in backend_of(device).half_precisions(device, model.d_model, model.d_ff)


def describe(hardware: Hardware, ranks: Ranks) -> str:
    settings = hardware.settings
    device = ranks.device if settings.device == ranks.device.type else torch.device(settings.device)
    names = {key: key.replace("_", " ") for key, _ in settings} | {"triton": "triton kernels"}
    options = [names[key] for key, value in settings if value is True and key != "trial"]
    if backend_of(device).is_accelerator:
        options.insert(0, f"{settings.attention} attention")
    strategy = ", ".join([settings.strategy, *options])
    return (
        f"Ranks: {ranks.count} ({backend_of(device).name(device)}). Strategy: {strategy}. "
        f"Precision: {settings.precision}. Micro-batch: up to {settings.micro_tokens:,} tokens"
    )
