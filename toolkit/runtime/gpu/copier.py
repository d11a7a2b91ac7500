"""Copying a batch to pinned memory on threads that run C. Installing wtk compiles copier.c, if it can."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.runtime.gpu import native
from toolkit.runtime.gpu.calls import Calls, address_of, driver
from toolkit.system.threads import daemons, join_briefly

SOURCE = Path(__file__).with_name("copier.c")
THREAD_NAME = "wtk-copy"

Piece = tuple[int, np.ndarray]  # bytes, and their offset in the batch


@functools.cache
def library() -> ctypes.CDLL | None:
    if (loaded := native.installed(SOURCE)) is None:
        return None
    loaded.pool_bytes.restype = ctypes.c_size_t
    return loaded


class Copier:
    least_bytes = 1 << 20  # under this, the caller has finished before a helper wakes

    def __init__(self, loaded: ctypes.CDLL, staged: np.ndarray, helpers: int) -> None:
        self._library, self._pinned = loaded, staged.ctypes.data
        self._send = address_of(loaded.pool_send)
        self._of_driver = driver("cuMemcpyHtoDAsync_v2"), driver("cuMemHostGetFlags")
        # The helpers' arguments keep it alive for as long as they run.
        self._pool = (ctypes.c_uint64 * (loaded.pool_bytes() // 8))()
        self._helpers = daemons(helpers, THREAD_NAME, loaded.pool_help, self._pool)

    def copy(self, calls: Calls, parts: Sequence[Piece], address: int, handle: int) -> None:
        table = calls.table(
            [word for offset, part in parts for word in (offset, part.ctypes.data, part.nbytes)]
        )
        pool = ctypes.addressof(self._pool)
        calls.add(self._send, pool, table, len(parts), self._pinned, *self._of_driver, address, handle)

    def close(self) -> None:
        self._library.pool_stop(self._pool)
        join_briefly(self._helpers)
