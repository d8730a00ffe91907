"""Whether glibc keeps large blocks for the next pass, or hands them back to be faulted in again."""

import ctypes
import os
import platform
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


def _set(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)
