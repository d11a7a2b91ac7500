"""Getting a batch from the caller's memory to the GPU: most of what a call adds to the GPU's own work.

The caller's array is never pinned for a call, since that would change memory that wtk does not own.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from toolkit.runtime.backends.interface import Batch
from toolkit.runtime.gpu import copier, cuda
from toolkit.runtime.gpu.calls import Calls, driver
from toolkit.runtime.gpu.copier import Copier, Piece
from toolkit.system.threads import cores

THREADS = 8  # one core copies 4 to 8 GB/s, and the bus carries several times that


class Uploader:
    """A small or pinned batch goes straight to the driver. Threads in C copy any other to pinned memory."""

    def __init__(self, stream: cuda.Stream, staged: np.ndarray, room: int = 0) -> None:
        """`staged` is pinned, and has the shape and the type of the largest batch.

        `room` is the most bytes that one `copy` spans, where that is more.
        """
        self._like, self._stride = staged, staged[0].nbytes
        self._staged = (
            stream.pinned_memory(room) if room > staged.nbytes else staged.reshape(-1).view(np.uint8)
        )
        helpers, library = min(THREADS, cores()) - 1, copier.library()
        pays = helpers and self._staged.nbytes >= Copier.least_bytes
        self._copier = Copier(library, self._staged, helpers) if library and pays else None

    def send(self, calls: Calls, batch: Batch, address: int, handle: int) -> None:
        """Enqueue the copy on the stream `handle`, which must be waited for before the next `send`."""
        self.copy(calls, list(self._parts(batch)), address, handle)

    def copy(self, calls: Calls, parts: Sequence[Piece], address: int, handle: int) -> None:
        """As `send`, for contiguous arrays in order of their offsets from `address`."""
        total = parts[-1][0] + parts[-1][1].nbytes
        if total > self._staged.nbytes:
            raise ValueError(f"{total} bytes do not fit {self._staged.nbytes}")
        calls.keep(parts)
        if self._copier and total >= self._copier.least_bytes:
            self._copier.copy(calls, parts, address, handle)
            return
        for offset, part in parts:
            calls.add(driver("cuMemcpyHtoDAsync_v2"), address + offset, part.ctypes.data, part.nbytes, handle)

    def _parts(self, batch: Batch) -> Iterator[Piece]:
        """Runs of memory, checked: the driver would read past the end of one that is too short."""
        is_whole = isinstance(batch, np.ndarray) and batch.flags.c_contiguous
        for index, item in enumerate([batch] if is_whole else batch):
            part = np.asarray(item, self._like.dtype, order="C")
            if part.shape[is_whole:] != self._like.shape[1:] or len(batch) > len(self._like):
                raise ValueError(
                    f"{len(batch)} inputs of {part.shape[is_whole:]} do not fit {self._like.shape}"
                )
            yield index * self._stride, part

    def close(self) -> None:
        if self._copier:
            self._copier.close()
