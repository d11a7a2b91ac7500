"""The threads that use a detector's backends: its own, and callers'. The last to leave frees them."""

import atexit
import ctypes
import os
import sys
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from toolkit.errors import BadInput, Unavailable
from toolkit.runtime.job import Closed
from toolkit.runtime.scheduling.queue import JobQueue
from toolkit.system.threads import join_briefly

FORKED = (
    "in another process, and CUDA and the libraries' threads do not survive a fork. Call toolkit.load only "
    "after the fork, or start processes with multiprocessing's spawn method."
)

THREAD_NAME = "wtk-scheduler"  # the start of each thread's name
_PATIENCE_S = 5

Done = TypeVar("Done")


class Crew:
    def __init__(self, queue: JobQueue, resources: ExitStack) -> None:
        self._queue, self._resources, self._pid = queue, resources, os.getpid()
        self._lock = threading.RLock()  # for starting threads, and for freeing
        self._threads: list[threading.Thread] = []
        self._started: Counter[str] = Counter()
        self._working: set[threading.Thread] = set()
        self._visitors: set[int] = set()  # callers' threads that are inside the detector
        self.is_closed = False

    def refuse_fork(self) -> None:
        if os.getpid() != self._pid:
            raise Unavailable(f"This detector was loaded {FORKED}")

    def check(self) -> None:
        self.refuse_fork()
        if self.is_closed:
            raise Closed

    def visit(self, work: Callable[..., Done], *arguments: object) -> Done:
        """Do work that needs the backends or the queue on the caller's thread."""
        if (me := threading.get_ident()) in self._visitors:
            raise BadInput("This detector was called from inside its own call, as by a signal handler.")
        try:
            self._visitors.add(me)
            self.check()
            return work(*arguments)
        finally:
            self._visitors.discard(me)
            if self.is_closed:
                self._free_if_last()

    def hire(self, name: str, count: int, step: Callable[[], bool]) -> bool:
        """Have so many threads repeat `step` while it is true. False if the program is ending."""
        with self._lock, suppress(RuntimeError):  # no thread starts once the interpreter is ending
            _CREWS.add(self)
            while self._started[name] < count and not self._queue.is_closed:
                thread = threading.Thread(
                    target=self._work, args=[step], name=f"{THREAD_NAME}-{name}", daemon=True
                )
                thread.start()
                self._threads.append(thread)
                self._started[name] += 1
        return self._started[name] >= count

    def is_own_thread(self) -> bool:
        """As in a future's callback. Such a thread must not wait for the others."""
        return threading.current_thread() in self._working

    def _work(self, step: Callable[[], bool]) -> None:
        self._working.add(me := threading.current_thread())
        try:
            while step():  # a call of its own, so that an idle thread holds no image
                pass
        finally:
            self._working.discard(me)
            self._free_if_last()

    def close(self, finish: bool) -> None:
        """Jobs that are waiting get their results if `finish` and this thread may wait, or else an error."""
        if os.getpid() != self._pid:
            # Its destructors would wait for threads that only the parent has, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
            return
        is_inside = threading.get_ident() in self._visitors or self.is_own_thread() or sys.is_finalizing()
        self.is_closed = True
        self._queue.close(drops=is_inside or not finish)
        try:
            if not is_inside:
                self._wait_for_others()
        except KeyboardInterrupt:
            self._queue.close(drops=True)
            raise
        self._free_if_last()

    def _wait_for_others(self) -> None:
        """Not for ever: a signal may have interrupted this thread while it held a future's lock."""
        last_work = time.monotonic()
        while self._visitors or any(thread.is_alive() for thread in self._threads):
            if self._queue.is_working:
                last_work = time.monotonic()
            elif time.monotonic() - last_work > _PATIENCE_S:
                return
            time.sleep(0.001)

    def dismiss(self) -> None:
        """End the threads. Callers can still work on their own."""
        if os.getpid() == self._pid:
            self._queue.close(drops=True)
            join_briefly(self._threads)

    def _free_if_last(self) -> None:
        if self.is_closed and not (self._visitors or self._working) and os.getpid() == self._pid:
            with self._lock:
                self._resources.pop_all().close()


_CREWS: weakref.WeakSet[Crew] = weakref.WeakSet()


@atexit.register
def _dismiss_all() -> None:
    """The libraries abort if Python ends a thread that is inside them."""
    for crew in list(_CREWS):
        crew.dismiss()
