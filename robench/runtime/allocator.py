"""Tuning glibc's allocator for a workload that frees and reallocates the same large tensors."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Stops glibc from handing each activation back to the kernel, which can double the time of a pass.

    It cannot be undone, so it is only for processes that robench owns: the command line and the workers.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 1 << 30)


def release_freed_memory() -> None:
    """Hands it back after all, or the holes that each chunk leaves would add up."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
