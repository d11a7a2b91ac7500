"""Work that goes on side by side, each on a thread that follows worker processes."""

import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Self, TypeVar

from toolkit.system.progress import Progress
from toolkit.system.subprocesses import STOPS
from toolkit.system.threads import join_briefly

T = TypeVar("T")


class WorkerGroup:
    """Leaving the `with` block ends their workers. Only the oldest running task's progress is shown."""

    def __init__(self, progress: Progress) -> None:
        self._progress, self._stop = progress, threading.Event()
        self._running: list[threading.Thread] = []

    def start(self, work: Callable[[Progress], T]) -> Future[T]:
        future: Future[T] = Future()

        def report(label: str, fraction: float | None = None) -> None:
            if self._running[:1] == [thread]:
                self._progress(label, fraction)

        def run() -> None:
            STOPS.set((*STOPS.get(), self._stop))
            try:
                future.set_result(work(report))
            except BaseException as error:
                future.set_exception(error)
            finally:
                self._running.remove(thread)

        thread = threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True)
        self._running.append(thread)
        thread.start()
        return future

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        join_briefly(self._running.copy())
