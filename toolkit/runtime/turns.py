"""Taking turns at a backend: between threads, under signal handlers, and across a fork."""

import ctypes
import os
import threading
from collections.abc import Callable

from toolkit.errors import BadInput, Unavailable
from toolkit.runtime.backends.variants import Backends

CLOSED = "This detector is closed. Call toolkit.load again."
FORKED = (
    "in another process, and CUDA and the libraries' threads do not survive a fork. Call toolkit.load only "
    "after the fork, or start processes with multiprocessing's spawn method."
)


class Turns:
    """`with turns as backend` holds the backend against other threads."""

    def __init__(self, backend: Backends, also_close: Callable[[], object] = tuple) -> None:
        self._backend: Backends | None = backend
        self._pid, self._also_close = os.getpid(), also_close
        # Re-entrant, since a signal handler runs on a thread that may hold it.
        self._lock = threading.RLock()
        self.is_busy = self._is_closed = False

    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def is_mine(self) -> bool:
        return self._lock._is_owned()  # type: ignore[attr-defined]

    def refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise Unavailable(f"This detector was loaded {FORKED}")

    def __enter__(self) -> Backends:
        self.refuse_fork()
        self._lock.acquire()
        if self.is_busy:
            self._lock.release()
            raise BadInput("This detector was called from inside its own call, as by a signal handler.")
        self.is_busy = True
        if self._is_closed or self._backend is None:
            self.__exit__()
            raise BadInput(CLOSED)
        return self._backend

    def __exit__(self, *exception: object) -> None:
        try:
            self._leave()
        finally:
            self._lock.release()

    def _leave(self) -> None:
        self.is_busy = False
        if self._is_closed:
            backend, self._backend = self._backend, None
            if backend:
                backend.close()
                self._also_close()

    def close(self) -> None:
        """From inside a turn, as in a signal handler, this takes effect when the turn ends."""
        if self.is_forked():
            # Its destructors would wait for threads that only the parent has.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        with self._lock:
            self._is_closed = True
            if not self.is_busy:
                self._leave()
