"""Whether glibc keeps large blocks for the next pass, or hands them back to be faulted in again."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from its malloc.h
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1}
_RETURNING = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**20, _M_TRIM_THRESHOLD: 2**25}
_USUAL = {_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**25, _M_TRIM_THRESHOLD: 2**26}  # where it settles by itself


def keep_freed_memory(keep: bool) -> None:
    """Keeping is faster, but ZeRO's passing buffers then fragment the heap by as much as ZeRO saves."""
    _set(_KEEPING if keep else _RETURNING)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """For work within a program that is not ours, and may have tuned the allocator itself."""
    untouched = not any(name.startswith("MALLOC_") for name in os.environ)
    _set(_KEEPING if untouched else {})
    try:
        yield
    finally:
        _set(_USUAL if untouched else {})


def restart_without_small_caches() -> None:
    """Start this command again, in the same process, since glibc reads these settings only at its start.

    Before 2.38 it caches the scraps beside each aligned block, so the holes that freed tensors leave are too small
    to use again, and the heap grows by a sixth.
    """
    name, version = platform.libc_ver()
    if name == "glibc" and tuple(map(int, version.split(".")[:2])) < (2, 38) and "GLIBC_TUNABLES" not in os.environ:
        tunables = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | tunables)


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
