"""Copying a batch to pinned memory on threads that run C. Installing wtk compiles copier.c, if it can."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from toolkit.runtime.gpu import cuda, native
from toolkit.system.threads import daemons, join_briefly

SOURCE = Path(__file__).with_name("copier.c")
THREAD_NAME = "wtk-copy"

Piece = tuple[int, np.ndarray]  # bytes, and their offset in the batch


@functools.cache
def library() -> ctypes.CDLL | None:
    if (loaded := native.installed(SOURCE)) is None:
        return None
    pointer = ctypes.c_void_p
    loaded.pool_bytes.restype = ctypes.c_size_t
    loaded.pool_send.argtypes = pointer, pointer, ctypes.c_size_t, pointer, pointer, ctypes.c_uint64, pointer
    return loaded


class Copier:
    least_bytes = 1 << 20  # under this, the caller has finished before a helper wakes

    def __init__(self, loaded: ctypes.CDLL, staged: np.ndarray, helpers: int) -> None:
        self._library, self._pinned = loaded, staged.ctypes.data
        self._upload = cuda.entry_point("cuMemcpyHtoDAsync_v2")
        # The helpers' arguments keep it alive for as long as they run.
        self._pool = (ctypes.c_uint64 * (loaded.pool_bytes() // 8))()
        self._helpers = daemons(helpers, THREAD_NAME, loaded.pool_help, self._pool)

    def copy(self, parts: Sequence[Piece], address: int, handle: int) -> None:
        table = b"".join(
            [struct.pack("qPq", offset, part.ctypes.data, part.nbytes) for offset, part in parts]
        )
        send = self._library.pool_send
        status = send(self._pool, table, len(parts), self._pinned, self._upload, address, handle)
        cuda.check("cuMemcpyHtoDAsync", status)

    def close(self) -> None:
        self._library.pool_stop(self._pool)
        join_briefly(self._helpers)
