"""What `auto` means on this machine. The same machine and model always get the same answer."""

import ctypes
import os
import platform
from dataclasses import dataclass

import torch

from seqloom.config import RunConfig
from seqloom.errors import SeqloomError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_CPU_ACTIVATION_BYTES = 2**29
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


@dataclass(frozen=True)
class Hardware:
    strategy: str
    precision: str
    micro_tokens: int
    compile: bool
    deterministic: bool

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]


def resolve_hardware(config: RunConfig, device: torch.device) -> Hardware:
    asked = config.hardware
    precision = _precision(asked.precision, device)
    micro_tokens = (
        _micro_tokens(config, device, precision) if asked.micro_tokens == "auto" else asked.micro_tokens
    )
    return Hardware("ddp", precision, micro_tokens, asked.compile is True, asked.deterministic)


def set_up_process(hardware: Hardware) -> None:
    if hardware.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if platform.libc_ver()[0] == "glibc":
        # It would hand large blocks back after each pass, only to fault them in again in the next.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _precision(asked: str, device: torch.device) -> str:
    launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")  # "no" is also the launcher's default
    if launched != "no":
        if asked not in ("auto", launched) or launched not in _DTYPES:
            raise SeqloomError(f"the launcher asks for {launched}, but hardware.precision is {asked}")
        return launched
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    capabilities = torch.cpu.get_capabilities()
    return "bf16" if capabilities.get("avx512_bf16") or capabilities.get("amx_bf16") else "fp32"


def _micro_tokens(config: RunConfig, device: torch.device, precision: str) -> int:
    """From a cautious estimate of the activations. They get a third of a GPU."""
    model = config.model
    values = (model.encoder_layers + model.decoder_layers) / 2 * (24 * model.d_model + 4 * model.d_ff)
    room = (
        torch.cuda.get_device_properties(device).total_memory / 3
        if device.type == "cuda"
        else _CPU_ACTIVATION_BYTES
    )
    return max(1, int(room / (values * _DTYPES[precision].itemsize)) // 1024) * 1024
