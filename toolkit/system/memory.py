"""Telling the C library's allocator what is coming."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# glibc's parameters, each with its default.
_TRIM_THRESHOLD, _MMAP_MAX = (-1, 128 << 10), (-4, 65536)


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Keep large blocks once freed. Mapping each tensor afresh is a third of a model's time on the CPU."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD[0], -1)
    libc.mallopt(_MMAP_MAX[0], 0)
    try:
        yield
    finally:
        libc.mallopt(*_TRIM_THRESHOLD)
        libc.mallopt(*_MMAP_MAX)
        libc.malloc_trim(0)
