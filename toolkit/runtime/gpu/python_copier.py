"""Stands in for copier.py where wtk was installed without a C compiler. Its threads queue for the GIL."""

import math
import queue
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.copier import THREAD_NAME, Piece
from toolkit.system.threads import daemons, join_briefly

WAKE_BYTES = 350_000  # what a core copies in the time that one more thread costs


@dataclass(frozen=True)
class _Job:
    pieces: deque[Piece]
    address: int
    handle: int
    done: queue.SimpleQueue[Exception | None]  # an entry for each piece


class PythonCopier:
    least_bytes = 4 << 20

    def __init__(self, stream: cuda.Stream, staged: np.ndarray, helpers: int) -> None:
        self._stream, self._staged, self._pinned = stream, staged, staged.ctypes.data
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._helpers = daemons(helpers, THREAD_NAME, self._help)

    def copy(self, parts: Sequence[Piece], address: int, handle: int) -> None:
        total, everyone = parts[-1][0] + parts[-1][1].nbytes, len(self._helpers)
        helpers = min(everyone, max(2, round(math.sqrt(total / WAKE_BYTES))) - 1)
        step = -(-total // (helpers + 1))
        pieces = deque(
            (offset + start, flat[start : start + step])
            for offset, part in parts
            for flat in [part.reshape(-1).view(np.uint8)]
            for start in range(0, part.nbytes, step)
        )
        job, count = _Job(pieces, address, handle, queue.SimpleQueue()), len(pieces)
        try:
            for _ in range(helpers):
                self._jobs.put(job)
            # This thread works too, so a helper that is slow to wake costs nothing.
            self._work(job)
            errors = [error for _ in range(count) if (error := job.done.get())]
        except BaseException:
            self.close()  # after Ctrl-C, a straggler must not write into the next batch
            self._helpers = daemons(everyone, THREAD_NAME, self._help)
            raise
        if errors:
            raise errors[0]

    def _work(self, job: _Job) -> None:
        with suppress(IndexError):
            while True:
                offset, piece = job.pieces.popleft()
                try:
                    self._staged[offset : offset + len(piece)] = piece
                    target, source = job.address + offset, self._pinned + offset
                    cuda.call("cuMemcpyHtoDAsync", target, source, len(piece), job.handle)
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
        join_briefly(self._helpers)
        self._helpers = []
