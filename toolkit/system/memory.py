"""Asking PyTorch for huge pages."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_SWITCH = "THP_MEM_ALLOC_ENABLE"


@contextmanager
def huge_pages() -> Iterator[None]:
    """Import PyTorch inside this. Faults on small pages are a third of a model's time on the CPU.

    Workers that start after the block do not inherit it, so what is timed runs as it does for the user.
    """
    if _SWITCH in os.environ or not Path("/sys/kernel/mm/transparent_hugepage").exists():
        yield
        return
    os.environ[_SWITCH] = "1"
    try:
        yield
    finally:
        del os.environ[_SWITCH]
