"""Everything that depends on the kind of device. Other modules ask `backend_of(device)`, and a test holds that."""

import os
import platform
import re
import resource
import sys
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from time import perf_counter

import psutil
import torch
from torch import Tensor

from seqloom.utils.errors import SeqloomError

TRITON_NEEDS = "Triton, and a GPU of compute capability 8.0 or more"

_BF16_GAIN = 1.2  # on a matmul. The casts around each take as much
# Dense 16-bit TFLOPs per second, from the makers' data sheets. The first that matches a card's name holds.
_RATED_TFLOPS = {
    "B200": 2250,
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00": 989,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "V100-SXM2": 125,
    "T4": 65,
    "MI300X": 1307,
}


class Cpu:
    """The CPU, and the defaults for other kinds of device."""

    is_accelerator = False  # the CPU has hand-written dropout, RMSNorm and attention, and tighter attention bins
    has_cuda_graphs = False
    has_nccl = False
    has_flex_attention = False  # torch has its backward pass for CUDA only
    fused_adam_unscales = True  # the kernel obeys `grad_scale` and `found_inf`
    logits_per_chunk = 2**23  # of the loss, to stay in the cache
    matmul_size = 1024  # at which the peak is measured

    def name(self, device: torch.device) -> str:
        threads = torch.get_num_threads()
        return "CPU, 1 thread" if threads == 1 else f"CPU, {threads} threads"

    def identity(self, device: torch.device) -> str:
        """Tells kinds of processor apart, so that a timing is reused only on the same kind."""
        features = sorted(name for name, has in torch.cpu.get_capabilities().items() if has is True)
        return " ".join([platform.machine(), *features])

    def reference_device(self, device: torch.device) -> torch.device:
        """Where the start-up trial runs plain fp32."""
        return device

    def is_nvidia_ampere_or_newer(self, device: torch.device) -> bool:
        """Such a card is sure to have flash attention, and 16-bit matmuls with an fp32 result."""
        return False

    def may_have_flash_attention(self, device: torch.device) -> bool:
        return False

    def may_have_triton(self, device: torch.device) -> bool:
        return False

    def seed(self, device: torch.device, seed: int) -> None:
        torch.manual_seed(seed)

    def half_precisions(self, device: torch.device, d_model: int, d_ff: int) -> list[str]:
        """The 16-bit precisions that may be faster than fp32, the safest first.

        A CPU is timed, as the instructions that it lists tell little of what its libraries make of them.
        """
        fp32, bf16 = (_matmul_seconds(d_model, d_ff, dtype) for dtype in (torch.float32, torch.bfloat16))
        return ["bf16"] if fp32 > _BF16_GAIN * bf16 else []

    def rated_flops(self, device: torch.device, dtype: torch.dtype) -> float | None:
        """The peak FLOPs per second that its maker states, if known."""
        return None

    def total_memory(self, device: torch.device, ranks_on_machine: int) -> float:
        return psutil.virtual_memory().total / ranks_on_machine

    def spare_memory(self, device: torch.device) -> int:
        """What decoding may fill with larger batches. Only a CUDA GPU is known to be faster for them."""
        return 0

    def peak_memory(self, device: torch.device) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def limit_memory(self, device: torch.device, most_bytes: float, share: float) -> None:
        """Make allocations fail beyond `share` of the free memory, or of `most_bytes`. The CPU has no such limit."""

    def empty_cache(self) -> None:
        """Hand freed memory back to the driver."""

    def synchronize(self, device: torch.device) -> None:
        """Wait for the work that is queued."""

    def pin(self, tensor: Tensor) -> Tensor:
        """A host tensor that can be copied to the device while the host goes on."""
        return tensor

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def start_reading(self, tensor: Tensor) -> Callable[[], list[float]]:
        """Returns a function that gives the tensor's values. It need not wait for work that is queued after this."""
        return tensor.tolist

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        """Returns the function that stops it. That returns one that reads it, once the device has finished."""
        began = perf_counter()

        def stop() -> Callable[[], float]:
            seconds = perf_counter() - began
            return lambda: seconds

        return stop


class Cuda(Cpu):
    """NVIDIA's GPUs, and AMD's under ROCm."""

    is_accelerator = True
    has_cuda_graphs = True
    has_nccl = True
    has_flex_attention = True
    logits_per_chunk = 2**27  # to keep the card busy
    matmul_size = 4096

    def name(self, device: torch.device) -> str:
        return torch.cuda.get_device_properties(device).name

    def identity(self, device: torch.device) -> str:
        return self.name(device)

    def is_nvidia_ampere_or_newer(self, device: torch.device) -> bool:
        # ROCm reports a compute capability too, made from the architecture's name.
        return not torch.version.hip and torch.cuda.get_device_properties(device).major >= 8

    def may_have_flash_attention(self, device: torch.device) -> bool:
        """Which of AMD's cards have it depends on torch's build, so only the start-up trial can tell."""
        return bool(torch.version.hip) or self.is_nvidia_ampere_or_newer(device)

    def may_have_triton(self, device: torch.device) -> bool:
        """It also needs a C compiler, which the start-up trial finds out."""
        return self.may_have_flash_attention(device) and find_spec("triton") is not None

    def seed(self, device: torch.device, seed: int) -> None:
        """`torch.manual_seed` also visits every other kind of device, while the GPU waits."""
        torch.default_generator.manual_seed(seed)
        torch.cuda.manual_seed(seed)

    def half_precisions(self, device: torch.device, d_model: int, d_ff: int) -> list[str]:
        has_bf16 = torch.version.hip or self.is_nvidia_ampere_or_newer(device)
        return ["bf16", "fp16"] if has_bf16 else ["fp16"]

    def rated_flops(self, device: torch.device, dtype: torch.dtype) -> float | None:
        name = self.name(device)
        found = [1e12 * rated for pattern, rated in _RATED_TFLOPS.items() if re.search(rf"\b{pattern}\b", name)]
        return found[0] if found and dtype != torch.float32 else None

    def total_memory(self, device: torch.device, ranks_on_machine: int) -> float:
        return torch.cuda.get_device_properties(device).total_memory

    def spare_memory(self, device: torch.device) -> int:
        free, total = torch.cuda.mem_get_info(device)
        return min(2 * free // 3, total // 2)  # the second is the same each time, and leaves room for other jobs

    def peak_memory(self, device: torch.device) -> int:
        return torch.cuda.max_memory_allocated(device)

    def limit_memory(self, device: torch.device, most_bytes: float, share: float) -> None:
        free, total = torch.cuda.mem_get_info(device)
        usable = min(free + torch.cuda.memory_reserved(device), most_bytes)
        torch.cuda.set_per_process_memory_fraction(share * usable / total, device.index)

    def empty_cache(self) -> None:
        torch.cuda.empty_cache()

    def synchronize(self, device: torch.device) -> None:
        torch.cuda.synchronize(device)

    def pin(self, tensor: Tensor) -> Tensor:
        return tensor.pin_memory()

    def send(self, tensor: Tensor, device: torch.device) -> Tensor:
        return self.pin(tensor).to(device, non_blocking=True)

    def start_reading(self, tensor: Tensor) -> Callable[[], list[float]]:
        on_host = tensor.to("cpu", non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()

        def read() -> list[float]:
            copied.synchronize()
            return on_host.tolist()

        return read

    def start_timer(self) -> Callable[[], Callable[[], float]]:
        start = torch.cuda.Event(enable_timing=True)
        end = torch.cuda.Event(enable_timing=True)
        start.record()

        def stop() -> Callable[[], float]:
            end.record()
            return lambda: start.elapsed_time(end) / 1000

        return stop


class Mps(Cpu):
    """Apple's GPUs."""

    is_accelerator = True
    fused_adam_unscales = False  # some releases of torch silently ignore both
    logits_per_chunk = 2**25
    matmul_size = 2048

    def name(self, device: torch.device) -> str:
        return "Apple GPU"

    def identity(self, device: torch.device) -> str:
        return f"Apple GPU, macOS {platform.mac_ver()[0]}"  # its kernels come with the system

    def reference_device(self, device: torch.device) -> torch.device:
        return torch.device("cpu")  # which has the same memory, and is faster for a small model

    def half_precisions(self, device: torch.device, d_model: int, d_ff: int) -> list[str]:
        return ["bf16", "fp16"]

    def total_memory(self, device: torch.device, ranks_on_machine: int) -> float:
        return torch.mps.recommended_max_memory()

    def peak_memory(self, device: torch.device) -> int:
        return torch.mps.driver_allocated_memory()

    def limit_memory(self, device: torch.device, most_bytes: float, share: float) -> None:
        torch.mps.set_per_process_memory_fraction(share * min(1.0, most_bytes / torch.mps.recommended_max_memory()))

    def empty_cache(self) -> None:
        torch.mps.empty_cache()

    def synchronize(self, device: torch.device) -> None:
        torch.mps.synchronize()


BACKENDS = {"cpu": Cpu(), "cuda": Cuda(), "mps": Mps()}


def backend_of(device: torch.device) -> Cpu:
    """A model that is loaded onto any other kind of device is treated as Apple's is: torch's plain kernels only."""
    return BACKENDS.get(device.type, BACKENDS["mps"])


def inference_device() -> torch.device:
    """A CUDA GPU, if there is one. Apple's must be named, since no trial checks it outside training."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def training_device(asked: str, distributed: bool) -> torch.device:
    """This process's device, for `hardware.device`. `distributed` is for several ranks, or for ZeRO."""
    found = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    if os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true"):
        found = "cpu"
        reason = "the launcher asks for the CPU"
    elif found == "mps" and distributed:
        found = "cpu"
        reason = "Apple's GPU serves one process, without ZeRO"
    else:
        reason = "torch finds no such GPU here; `seqloom doctor` says why"
    if asked not in ("auto", "cpu", found):
        raise SeqloomError(f"hardware.device={asked}: {reason}")
    kind = found if asked == "auto" else asked
    return torch.device("cuda", _card_index()) if kind == "cuda" else torch.device(kind)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU, Apple's GPU, cuBLAS and NCCL each report it in words of their own."""
    words = "out of memory", "can't allocate memory", "ALLOC_FAILED"
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(each in str(error) for each in words)


@cache
def scalar_zero(device: torch.device) -> Tensor:
    return torch.zeros((), device=device)


def _card_index() -> int:
    """Accelerate's DDP and DeepSpeed both take LOCAL_RANK for the index of this process's GPU."""
    cards = torch.cuda.device_count()
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if cards == 1 and "SLURM_PROCID" in os.environ:  # SLURM has bound each task to a card, which it sees as the first
        if "LOCAL_RANK" in os.environ:
            os.environ["LOCAL_RANK"] = "0"
    elif processes > cards:
        raise SeqloomError(f"the launcher started {processes} processes here, for {cards} GPUs")
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    return torch.cuda.current_device()


def _matmul_seconds(d_model: int, d_ff: int, dtype: torch.dtype) -> float:
    x, weight = (torch.ones(rows, min(d_model, 512), dtype=dtype) for rows in (512, min(d_ff, 1024)))
    marks = [perf_counter()]
    while len(marks) < 4 or marks[-1] - marks[1] < 0.02:
        torch.mm(x, weight.T)
        marks.append(perf_counter())
    return min(later - mark for mark, later in pairwise(marks))
