"""Tunes glibc's allocator, so that large tensors reuse freed memory instead of faulting in new pages.

The settings hold for the whole process. So nothing here acts until the process's owner calls `enable_tuning`.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

# Option numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

_KEEP_FREED = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
_RETURN_FREED = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20, _M_TRIM_THRESHOLD: 2**25}
_GPU_DRIVERS = Path("/dev/nvidiactl"), Path("/dev/kfd")

_is_enabled = False


def enable_tuning() -> None:
    global _is_enabled
    _is_enabled = platform.libc_ver()[0] == "glibc"
    keep_freed_memory(True)


def keep_freed_memory(keep: bool) -> None:
    """Keeping is faster. Under ZeRO, temporary buffers would then fragment the heap by as much as ZeRO saves."""
    if _is_enabled:
        for option, value in (_KEEP_FREED if keep else _RETURN_FREED).items():
            ctypes.CDLL(None).mallopt(option, value)


def restart_without_thread_caches() -> None:
    """Replaces this process by the same command with glibc's small caches off. It reads that setting only at start.

    Before 2.38, glibc caches the scraps beside each aligned block. The holes that freed tensors leave are then too
    small to reuse, and the heap grows by a sixth. That matters only where tensors live on the CPU.
    """
    name, version = platform.libc_ver()
    is_affected = name == "glibc" and tuple(map(int, version.split(".")[:2])) < (2, 38)
    has_gpu = any(path.exists() for path in _GPU_DRIVERS)
    if is_affected and not has_gpu and "GLIBC_TUNABLES" not in os.environ:
        tunables = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | tunables)
