"""Whether this machine can train."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from seqloom.config import HardwareConfig, RunConfig
from seqloom.diagnostics.findings import Finding
from seqloom.tracking.wandb import session
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine.hardware import bf16_is_faster
from seqloom.trainer.engine.memory import parameter_count

_TRIAL_SECONDS = 120
_MIN_FREE_BYTES = 2**30


def check_machine(config: RunConfig | None, ranks: Ranks) -> Iterator[Finding]:
    yield from _devices()
    if bf16_is_faster(ranks.device, (config or RunConfig()).model):
        yield Finding("ok", "bf16", "faster than fp32 here")
    elif config and config.hardware.precision == "bf16":
        yield Finding("problem", "bf16", "it is asked for, and is slow here", "set hardware.precision=auto")
    else:
        yield Finding("note", "bf16", "slow here, so `auto` does not take it")
    yield check_all_reduce(ranks) if ranks.count > 1 else _trial_of_ranks()
    yield from ranks.on_main(lambda: [_deepspeed(config), _wandb(config), _disk(config)])


def check_all_reduce(ranks: Ranks) -> Finding:
    ranks.use_device()
    total = float(ranks.all_reduce_sum(torch.full((2**18,), ranks.rank + 1.0, device=ranks.device)).mean())
    if total == ranks.count * (ranks.count + 1) / 2:
        return Finding("ok", "ranks", f"{ranks.count} {ranks.device.type} ranks summed a tensor rightly")
    return Finding("problem", "ranks", f"{ranks.count} ranks came to a wrong sum", "try NCCL_P2P_DISABLE=1")


def _devices() -> Iterator[Finding]:
    build = f"{torch.__version__}, built for {f'CUDA {torch.version.cuda}' if torch.version.cuda else 'no CUDA'}"
    driver = (
        _run("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
        if shutil.which("nvidia-smi")
        else None
    )
    has_card = driver is not None and driver.returncode == 0
    if has_card and not torch.version.cuda:
        yield Finding("problem", "torch", f"{build}, on a machine with a GPU", "install a CUDA build from pytorch.org")
    else:
        yield Finding("ok", "torch", build)

    if driver is None:
        yield Finding("note", "driver", "no nvidia-smi here", "if there is an NVIDIA GPU, install its driver")
    elif has_card:
        yield Finding("ok", "driver", driver.stdout.strip().partition("\n")[0])
    else:
        yield Finding("problem", "driver", _last_line(driver), "reinstall the NVIDIA driver, or reboot after an update")

    if torch.cuda.is_available():
        yield from map(_gpu, range(torch.cuda.device_count()))
    elif has_card and torch.version.cuda:
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        remedy = "unset CUDA_VISIBLE_DEVICES" if hidden else "update the driver, or install a torch for an older CUDA"
        yield Finding("problem", "GPUs", "the driver has some, and torch sees none", remedy)
    elif torch.backends.mps.is_available():
        yield Finding("ok", "GPUs", "Apple's")
    else:
        yield Finding("note", "GPUs", f"none, so training runs on {torch.get_num_threads()} CPU threads")


def _gpu(index: int) -> Finding:
    card = torch.cuda.get_device_properties(index)
    try:
        torch.ones(2, device=index).sum().item()
        free = torch.cuda.mem_get_info(index)[0]
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        return Finding("problem", f"GPU {index}", f"{card.name}: {cause}", _build_for(card.major, card.minor))
    text = f"{card.name}, {free / 2**30:.0f} of {card.total_memory / 2**30:.0f} GB free"
    if free < 0.75 * card.total_memory:
        return Finding("note", f"GPU {index}", text, "end the other jobs on it, or set hardware.memory_gb")
    return Finding("ok", f"GPU {index}", text)


def _build_for(major: int, minor: int) -> str:
    if (major, minor) < (7, 5):  # a V100 or P100, which the builds for CUDA 12.8 and later leave out
        return "install the CUDA 12.6 build of torch, from download.pytorch.org/whl/cu126"
    return "install a torch built for this card"


def _trial_of_ranks() -> Finding:
    """Runs an all-reduce on all GPUs, or on two CPU ranks."""
    cards = torch.cuda.device_count()
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    trial = _run(*launcher, f"--nproc-per-node={max(2, cards)}", "-m", __name__, ACCELERATE_USE_CPU=str(cards < 2))
    if trial.returncode == 0:
        return Finding("ok", "ranks", trial.stdout.strip())
    remedy = "name the network interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME; NCCL_DEBUG=INFO tells more"
    return Finding("problem", "ranks", f"a trial of several failed: {_last_line(trial)}", remedy)


def _deepspeed(config: RunConfig | None) -> Finding:
    trial = _run(sys.executable, "-c", "import deepspeed; print(deepspeed.__version__)")
    if trial.returncode == 0:
        return Finding("ok", "DeepSpeed", trial.stdout.split()[-1])
    needed = config and config.hardware.strategy.startswith("zero")
    remedy = 'for ZeRO, run pip install ".[deepspeed]" in the clone'
    return Finding("problem" if needed else "note", "DeepSpeed", _last_line(trial), remedy)


def _wandb(config: RunConfig | None) -> Finding:
    """Checks the W&B login. The server is asked only by a run that would go online."""
    with TemporaryDirectory() as folder, session.client_files_in(Path(folder)):
        if config and session.asked_mode(config) == "online":
            if reason := session.offline_reason():
                return Finding("note", "W&B", reason, "the run will log offline, and print the command that syncs it")
            return Finding("ok", "W&B", "logged in, and the server answers")
        if session.is_logged_in():
            return Finding("ok", "W&B", "logged in; a run goes online when wandb.project is set")
        return Finding("note", "W&B", "not logged in, so runs log offline", "run `wandb login`")


def _disk(config: RunConfig | None) -> Finding:
    out = config.out if config else Path.cwd()
    folder = next(path for path in (out, *out.parents) if path.exists())
    if not os.access(folder, os.W_OK) or not folder.is_dir():
        return Finding("problem", "disk", f"cannot write under {folder}", "set another `out`")
    free = shutil.disk_usage(folder).free
    needed = _MIN_FREE_BYTES
    purpose = ""
    if config:
        # Beside the newest: the best, two around the cool-down, one being written, and W&B's copy.
        checkpoints = max(config.train.keep_checkpoints, config.train.average) + 5
        needed = parameter_count(config) * (16 if config.train.ema else 12) * checkpoints
        purpose = f", and checkpoints may take {needed / 2**30:,.1f} GB"
    text = f"{free / 2**30:,.1f} GB free under {folder}{purpose}"
    if free < needed:
        return Finding("problem", "disk", text, "set another `out`, or lower train.keep_checkpoints")
    return Finding("ok", "disk", text)


def _run(*command: str, **variables: str) -> subprocess.CompletedProcess[str]:
    """Runs a command. A launcher that hangs is ended gently, so that it takes its workers along."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, errors="replace", env=os.environ | variables, **pipes) as process:  # type: ignore[call-overload]
        try:
            output, errors = process.communicate(timeout=_TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            process.terminate()
            output = ""
            errors = f"no answer within {_TRIAL_SECONDS} s"
    return subprocess.CompletedProcess(command, process.returncode, output, errors)


def _last_line(result: subprocess.CompletedProcess[str]) -> str:
    """The line that names the first error. A launcher adds errors of its own after it."""
    lines = (result.stdout + result.stderr).strip().splitlines() or ["no message"]
    return next((line for line in lines if "Error: " in line), lines[-1]).strip()


if __name__ == "__main__":  # one rank of the trial
    trial_ranks = Ranks(HardwareConfig())
    with trial_ranks.together():
        finding = check_all_reduce(trial_ranks)
    if trial_ranks.is_main:
        print(finding.text)
    sys.exit(finding.level != "ok")
