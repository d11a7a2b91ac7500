"""Getting a batch from the caller's memory to the GPU: most of what a call adds to the GPU's own work."""

import math
import queue
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from toolkit.runtime.backend import Batch
from toolkit.runtime.cuda import CudaError, Stream, call
from toolkit.threads import cores

# One core copies 4 to 8 GB/s and the bus carries ten times that, but waking a thread takes 0.1 ms or more.
SHARED_BYTES = 4 << 20
THREADS = 8
# What a core copies in the time that one more thread costs, as they queue for the GIL.
WAKE_BYTES = 350_000

Piece = tuple[int, np.ndarray]  # bytes, and their offset in the batch


@dataclass(frozen=True)
class _Job:
    pieces: deque[Piece]
    address: int
    handle: int
    done: queue.SimpleQueue[Exception | None]  # an entry for each piece


def _is_pinned(array: np.ndarray) -> bool:
    try:
        call("cuMemHostGetFlags", array.ctypes.data)
    except CudaError:
        return False
    return True


class Uploader:
    """A small or pinned batch goes straight to the driver. Threads copy any other to pinned memory."""

    def __init__(self, stream: Stream, staged: np.ndarray, room: int = 0) -> None:
        """`staged` is pinned, and has the shape and the type of the largest batch.

        `room` is the most bytes that one `copy` spans, where that is more.
        """
        self._stream, self._like = stream, staged
        self._staged = (
            stream.pinned_memory(room) if room > staged.nbytes else staged.reshape(-1).view(np.uint8)
        )
        self._stride, self._pinned = staged[0].nbytes, self._staged.ctypes.data
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []
        self._start()

    def _start(self) -> None:
        for _ in range(min(THREADS, cores()) - 1 if self._staged.nbytes >= SHARED_BYTES else 0):
            self._helpers.append(threading.Thread(target=self._help, name="wtk-copy", daemon=True))
            self._helpers[-1].start()

    def send(self, batch: Batch, address: int, handle: int) -> None:
        """Enqueue the copy on the stream `handle`, which must be waited for before the next `send`."""
        self.copy(list(self._parts(batch)), address, handle)

    def copy(self, parts: Sequence[Piece], address: int, handle: int) -> None:
        """As `send`, for contiguous arrays in order of their offsets from `address`."""
        total = parts[-1][0] + parts[-1][1].nbytes
        if total < SHARED_BYTES or not self._helpers or _is_pinned(parts[0][1]):
            # The driver's own staging beats a copy to pinned memory followed by an upload.
            for offset, part in parts:
                call("cuMemcpyHtoDAsync", address + offset, part.ctypes.data, part.nbytes, handle)
            return
        helpers = self._helpers[: max(2, round(math.sqrt(total / WAKE_BYTES))) - 1]
        step = -(-total // (len(helpers) + 1))
        pieces = deque(
            (offset + start, flat[start : start + step])
            for offset, part in parts
            for flat in [part.reshape(-1).view(np.uint8)]
            for start in range(0, part.nbytes, step)
        )
        job, count = _Job(pieces, address, handle, queue.SimpleQueue()), len(pieces)
        for _ in helpers:
            self._jobs.put(job)
        try:
            # This thread works too, so a helper that is slow to wake costs nothing.
            self._work(job)
            errors = [error for _ in range(count) if (error := job.done.get())]
        except BaseException:
            self.close()  # after Ctrl-C, a straggler must not write into the next batch
            self._start()
            raise
        if errors:
            raise errors[0]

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

    def _work(self, job: _Job) -> None:
        with suppress(IndexError):
            while True:
                offset, piece = job.pieces.popleft()
                try:
                    self._staged[offset : offset + len(piece)] = piece
                    call(
                        "cuMemcpyHtoDAsync",
                        job.address + offset,
                        self._pinned + offset,
                        len(piece),
                        job.handle,
                    )
                    job.done.put(None)
                except Exception as error:
                    job.done.put(error)

    def _help(self) -> None:
        with self._stream:
            while job := self._jobs.get():
                self._work(job)

    def close(self) -> None:
        for _ in self._helpers:
            self._jobs.put(None)
        for helper in self._helpers:
            if helper is not threading.current_thread() and not sys.is_finalizing():
                helper.join(5)
        self._helpers = []
