"""Settings of Python's cycle collector and of the allocator."""

import contextlib
import ctypes
import functools
import gc
import platform
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # These are from glibc's malloc.h.


@contextlib.contextmanager
def without_gc() -> Iterator[None]:
    """Where millions of objects are made, it would scan them again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse large blocks. Otherwise each large tensor is new pages from the system."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
