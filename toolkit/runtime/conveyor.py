"""Frames on their way from a source, through decoding threads, to batches in the source's order."""

import contextvars
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal

from toolkit.errors import BadInput
from toolkit.runtime.frame import Frame
from toolkit.runtime.preparing import Prepared, Preparer
from toolkit.system.threads import THREAD_NAME

READER_NAME = "wtk-reader"
_LIVE_S = 0.01  # a source that takes this long for one frame may be a camera
_LAST_READ_S = 1.0

# In memory already; an iterator that any thread may read; one that only the caller's thread may.
Source = Literal["held", "free", "bound"]


@dataclass(slots=True)
class _Slot:
    frame: Frame | None
    outcome: Prepared | BaseException | None


class Conveyor:
    """An iterator is read on a thread of its own if it can be, since it may block while results are due."""

    def __init__(
        self, frames: Iterator[Frame | BadInput], preparer: Preparer, workers: int, batch: int, source: Source
    ) -> None:
        self._frames, self._preparer, self._batch = frames, preparer, batch
        # Enough ahead that every worker stays busy while one batch runs and the next one waits.
        self._window = batch * preparer.variants + workers * max(2, preparer.chunk)
        lock = threading.RLock()  # the garbage collector may close this on a thread that holds it
        self._has_room, self._has_jobs, self._has_news = (threading.Condition(lock) for _ in range(3))
        self._slots: deque[_Slot] = deque()
        self._jobs: deque[_Slot] = deque()
        self._most_workers, self._workers, self._idle = workers, 0, 0
        self._source, self._is_slow, self._is_closed = source, False, False
        self._reader: threading.Thread | None = None
        self._end: BaseException | None = None
        self.waited_s = 0.0

    def take(self, may_wait: bool) -> list[Prepared | BaseException]:
        """The next batch: whatever a live source has given, up to a full one. Raises what ended the source.

        With several input sizes, it is a batch of one size and the smaller ones that came in between.
        It is empty only if a live source has nothing yet, and this may not wait for it.
        """
        if self._source == "free" and not self._reader:
            self._reader = _start(READER_NAME, self._read_all)
            self._source = "free" if self._reader else "bound"
        # What a slow source has given is finished before this thread waits for more of it.
        if not (self._reader or (self._is_slow and (self._slots or not may_wait))):
            self._read(self._window - len(self._slots))
        while self._jobs and not self._workers:
            self._work_once()
        with self._has_news:
            if not self._is_due(may_wait):
                started = time.perf_counter()
                self._has_news.wait_for(lambda: self._is_due(may_wait))
                self.waited_s += time.perf_counter() - started
            if self._end and not self._slots:
                raise self._end
            taken: list[Prepared | BaseException] = []
            counts = [0] * self._preparer.variants
            while self._slots and (outcome := self._slots[0].outcome):
                variant = outcome[2] if isinstance(outcome, tuple) else 0
                if counts[variant] == self._batch:
                    break
                counts[variant] += 1
                taken.append(outcome)
                self._slots.popleft()
            self._has_room.notify()
        return taken

    def _is_due(self, may_wait: bool) -> bool:
        if not self._slots:
            return bool(self._end) or not may_wait
        return all(slot.outcome for slot in islice(self._slots, self._batch))

    def close(self) -> None:
        with self._has_news:
            self._is_closed, self._end = True, StopIteration()  # a traceback would hold this object
            self._slots.clear()
            self._jobs.clear()
            self._has_room.notify_all()
            self._has_jobs.notify_all()
        # The caller may use or close the source next. A camera that has stopped is not waited for.
        if self._reader and self._reader is not threading.current_thread() and not sys.is_finalizing():
            self._reader.join(_LAST_READ_S)

    def _read_all(self) -> None:
        while not self._end:
            self._read(1)
            with self._has_room:
                self._has_room.wait_for(lambda: len(self._slots) < self._window)

    def _read(self, count: int) -> None:
        slots, end = [], self._end
        try:
            for _ in range(0 if end else count):
                started, frame = time.perf_counter(), next(self._frames)
                if isinstance(frame, BadInput):
                    slots.append(_Slot(None, frame))
                else:
                    ready = self._preparer.at_once(frame)
                    slots.append(_Slot(None if ready else frame, ready))
                self._is_slow = self._source == "bound" and time.perf_counter() - started > _LIVE_S
                if self._is_slow:
                    break
        except BaseException as error:
            if not (self._source == "free" or isinstance(error, Exception)):
                raise  # Ctrl-C waits for nothing
            end = error  # the images before it still get their results
        with self._has_news:
            if self._is_closed:
                return
            self._end = end
            self._slots += slots
            jobs = [slot for slot in slots if slot.frame]
            self._jobs += jobs
            self._has_jobs.notify(wanted := -(-len(jobs) // self._preparer.chunk))
            for _ in range(min(wanted - self._idle, self._most_workers - self._workers)):
                self._workers += bool(_start(THREAD_NAME, self._work))
            self._idle = max(0, self._idle - wanted)
            self._has_news.notify()

    def _work(self) -> None:
        while not self._is_closed:
            self._work_once()
            with self._has_jobs:
                if not (self._jobs or self._is_closed):
                    self._idle += 1
                    self._has_jobs.wait()

    def _work_once(self) -> None:
        with self._has_jobs:
            slots = [self._jobs.popleft() for _ in range(min(len(self._jobs), self._preparer.chunk))]
        outcomes: list[Prepared | BaseException]
        try:
            outcomes = [*self._preparer([slot.frame for slot in slots if slot.frame])]
        except Exception as error:
            outcomes = [error] * len(slots)
        with self._has_news:
            for slot, outcome in zip(slots, outcomes, strict=True):
                slot.frame, slot.outcome = None, outcome
            if self._is_due(True):
                self._has_news.notify()


def _start(name: str, target: Callable[[], None]) -> threading.Thread | None:
    thread = threading.Thread(target=contextvars.copy_context().run, args=(target,), name=name, daemon=True)
    with suppress(RuntimeError):  # no thread starts once the interpreter is ending
        thread.start()
        return thread
    return None
