"""What `accelerate launch`, `srun` and a user's DeepSpeed JSON ask for, reconciled with the config."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from seqloom.config import HardwareConfig, RunConfig, check
from seqloom.config.schema import flatten
from seqloom.utils.console import say
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import reading
from seqloom.utils.slurm import slurm_with_retries

# The launcher's variables, by the DeepSpeed keys that they stand for.
_VARIABLES = {
    "zero_optimization.stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
    "zero_optimization.offload_optimizer.device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "zero_optimization.offload_param.device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
}
_OFFLOADS = {
    "zero_optimization.offload_optimizer.device": "offload_optimizer",
    "zero_optimization.offload_param.device": "offload_parameters",
}
_BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# Keys that change speed and memory, but not the experiment, go to DeepSpeed as they are.
_TUNING = {
    f"zero_optimization.{key}"
    for key in (
        "allgather_bucket_size", "allgather_partitions", "contiguous_gradients", "offload_optimizer.pin_memory",
        "offload_param.pin_memory", "overlap_comm", "reduce_bucket_size", "reduce_scatter",
        "round_robin_gradients", "stage3_max_live_parameters", "stage3_max_reuse_distance",
        "stage3_param_persistence_threshold", "stage3_prefetch_bucket_size", "sub_group_size",
    )
}  # fmt: skip
# Keys about DeepSpeed's own logs and files, neither of which a run has.
_UNUSED = (
    "steps_per_print", "wall_clock_breakdown", "zero_allow_untested_optimizer",
    "zero_optimization.stage3_gather_16bit_weights_on_model_save",
)  # fmt: skip


@dataclass(frozen=True)
class Request:
    """The hardware settings that the config and the launcher ask for together."""

    hardware: HardwareConfig
    tuning: dict[str, Any]  # DeepSpeed's dotted keys


def reconcile(config: RunConfig) -> Request:
    """Fill in the `hardware` keys left at their defaults from the launcher. Any disagreement is refused."""
    values = config.hardware.model_dump()
    tuning = {}
    origins = {key: "the config" for key, value in values.items() if value != getattr(HardwareConfig(), key)}

    def ask(origin: str, key: str, value: object) -> None:
        if origins.setdefault(key, origin) != origin and values[key] != value:
            raise SeqloomError(f"hardware.{key}: {origin} asks for {value}, but {origins[key]} for {values[key]}")
        values[key] = value

    if (precision := os.environ.get("ACCELERATE_MIXED_PRECISION", "no")) != "no":  # "no" is its default too
        ask("the launcher", "precision", precision)
    if (path := os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")) != "none":
        ask("the launcher", "deepspeed_config", Path(path).absolute())
    for origin, settings in _deepspeed_settings(values["deepspeed_config"]).items():
        for key, value in settings.items():
            if key.endswith("allgather_bucket_size") and isinstance(value, int | float) and value % 2:
                raise SeqloomError(f"{origin} sets {key} to {value}, but DeepSpeed needs an even number")
            if key in _TUNING:
                tuning[key] = value
            elif wish := _meaning(origin, key, value, config):
                ask(origin, *wish)
    if launcher_uses_deepspeed() and values["strategy"] == "auto":
        values["strategy"] = "zero2"  # Accelerate's default
    return Request(check(HardwareConfig, values), tuning)


def _deepspeed_settings(path: Path | None) -> dict[str, dict[str, Any]]:
    found = {"the launcher": {key: os.environ.get(name) for key, name in _VARIABLES.items()}}
    if path:
        with reading(path, ValueError, AttributeError):
            found[str(path)] = flatten(json.loads(path.read_bytes()))
    unset = (None, "auto", "none", "None")
    return {
        origin: {key: value for key, value in settings.items() if value not in unset and key not in _UNUSED}
        for origin, settings in found.items()
    }


def _meaning(origin: str, key: str, value: Any, config: RunConfig) -> tuple[str, object] | None:
    """The `hardware` setting that a DeepSpeed key stands for, or None if the config covers it already."""
    section = key.partition(".")[0]
    if key == "zero_optimization.stage":
        return "strategy", f"zero{value}" if str(value) != "0" else "ddp"
    if key in _OFFLOADS and value == "cpu":
        return _OFFLOADS[key], True
    if key == f"{section}.enabled" and section in ("bf16", "fp16"):
        return ("precision", section) if value else None
    if section == "fp16":  # the rest of it tunes DeepSpeed's loss scale, where a run has its own
        return None
    if key == "gradient_clipping":
        if float(value) == config.train.clip:
            return None
        reason = f"train.clip is {config.train.clip}"
    elif key in _BATCH_KEYS:
        if str(value) == "1":  # the usual placeholder
            return None
        reason = "train.batch_tokens and hardware.micro_tokens decide that"
    elif section in ("optimizer", "scheduler"):
        reason = "the `train` settings decide that"
    else:
        reason = "seqloom does not support that"
    raise SeqloomError(f"{origin} sets {key} to {value}, but {reason}: remove it")


def adopt_launcher() -> None:
    """Refuse a launch that would silently train otherwise, and give srun's tasks torch's variables."""
    environment = os.environ
    for backend in ("FSDP", "MEGATRON_LM"):
        if _launched_with(backend):
            raise SeqloomError(f"the launcher asks for {backend}, but seqloom shards with DeepSpeed only")
    if "WORLD_SIZE" in environment:
        return
    # Asked for several processes without --multi_gpu, Accelerate sets their address but starts only one.
    if {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= environment.keys():
        raise SeqloomError(
            "accelerate launch started one process where several were asked for: "
            "add --multi_gpu, which works without GPUs too"
        )
    tasks = int(environment.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and _is_typed_in_srun_shell():
        say(f"This shell is one of srun's {tasks} tasks, so one rank runs. `srun --overlap seqloom ...` starts all")
    elif tasks > 1:
        tasks_here = len(environment["SLURM_GTIDS"].split(","))
        port = 20000 + (int(environment["SLURM_JOB_ID"]) * 7 + int(environment["SLURM_STEP_ID"])) % 10000
        if "MASTER_ADDR" not in environment:
            environment["MASTER_ADDR"] = _first_address(environment["SLURM_STEP_NODELIST"])
        environment.setdefault("MASTER_PORT", str(port))
        environment.update(
            RANK=environment["SLURM_PROCID"],
            WORLD_SIZE=environment["SLURM_STEP_NUM_TASKS"],
            LOCAL_RANK=environment["SLURM_LOCALID"],
            LOCAL_WORLD_SIZE=str(tasks_here),
        )
        if "OMP_NUM_THREADS" not in environment:  # Accelerate would share out the whole node's cores
            threads = max(1, int(environment["SLURM_CPUS_ON_NODE"]) // tasks_here)
            environment["OMP_NUM_THREADS"] = str(threads)
            torch.set_num_threads(threads)


def _is_typed_in_srun_shell() -> bool:
    """Under `srun --pty bash` the other tasks have ended. A shell gives each command a process group of its own."""
    if "SLURM_PTY_PORT" not in os.environ or os.getpgrp() == int(os.environ["SLURM_TASK_PID"]):
        return False
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY))
    except OSError:  # the tasks of an srun inside that shell inherit its variables, but no terminal
        return False
    return True


def _first_address(nodes: str) -> str:
    if not shutil.which("scontrol"):
        raise SeqloomError(f"there is no scontrol here to find the first of {nodes}: set MASTER_ADDR to its address")
    first = slurm_with_retries("scontrol", "show", "hostnames", nodes).split()[0]
    return slurm_with_retries("sinfo", "--all", "-hN", "-n", first, "-o", "%o").split()[0]


def launcher_uses_deepspeed() -> bool:
    return _launched_with("DEEPSPEED")


def _launched_with(backend: str) -> bool:
    return os.environ.get(f"ACCELERATE_USE_{backend}", "").lower() == "true"
