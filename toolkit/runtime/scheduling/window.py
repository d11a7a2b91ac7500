"""`Detector.stream`: a window of jobs that moves along a source, and their results in its order."""

import contextvars
import logging
import re
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from queue import SimpleQueue
from typing import Literal

from toolkit.errors import BadInput
from toolkit.runtime.detections import Detections, unread
from toolkit.runtime.frame import Frame
from toolkit.runtime.job import Closed, Job, Mailbox, Options
from toolkit.runtime.scheduling.scheduler import Scheduler
from toolkit.system.threads import join_briefly

log = logging.getLogger(__name__)

READER_NAME = "wtk-reader"
_LIVE_S = 0.01  # a source that takes this long for one frame may be a camera
_LAST_READ_S = 1.0
_TILED_ROOM = 4  # pictures, each of which fills batches by itself and may take 300 MB
_WRONG_THREAD = re.compile("in that same thread|re-enter the tee")  # as sqlite3 and itertools say it

# In memory already; a video file; an iterator that any thread may read; one that only the caller's may.
Supply = Literal["held", "file", "free", "bound"]


class _End(Exception):
    """Takes the place after the last image. Its argument is what the source raised, or None."""


class Window:
    """An iterator is read on a thread of its own if it can be, since it may block while results are due."""

    def __init__(
        self, frames: Iterator[Frame | BadInput], scheduler: Scheduler, options: Options, supply: Supply
    ) -> None:
        self._frames, self._scheduler, self._options, self._supply = frames, scheduler, options, supply
        self.mailbox = Mailbox()
        self._reader: threading.Thread | None = None
        self._read = self._given = 0  # images from the source, and results to the caller
        # Batches to keep the lanes busy; and for files, more to keep the decoders busy.
        preparer, ready_room = scheduler.preparer, 3 * options.batch * scheduler.preparer.variants
        self._files_room = ready_room + options.workers * (8 if preparer.decodes_on_gpu else 2)
        self._room = min(self._files_room, ready_room + options.batch * min(2, len(scheduler.lanes)))
        self._batch = options.batch  # images
        if options.tiling:
            self._batch = 1
            self._room = self._files_room = _TILED_ROOM + options.workers * (supply == "held")
        self._step = 1 if supply == "free" else self._batch  # images that are read and put together
        self._has_ended = self._is_slow = self._is_full = False
        self._has_room: SimpleQueue[None] = SimpleQueue()

    def results(self, nothing: Detections | None) -> Generator[Detections, None, None]:
        """`nothing` has the fields of an image that cannot be read. With None, such an image raises."""
        try:
            if self._supply in ("file", "free") and not self._scheduler.crew.is_own_thread():
                self._start_reader()
            while True:
                self._scheduler.crew.refuse_fork()
                if not self._reader:
                    self._read_ahead()
                found = self.mailbox.collect(self._given)
                if isinstance(found, _End):
                    if found.args[0] is None:
                        return
                    raise found.args[0]
                if nothing is not None and isinstance(found, BadInput) and not isinstance(found, Closed):
                    log.warning("%s", found)
                    found = unread(str(found), nothing)
                if isinstance(found, Exception):
                    raise found
                self._given += 1
                if self._is_full and self._has_room_now():
                    self._has_room.put(None)
                yield found
        finally:
            self._close()

    def _read_ahead(self) -> None:
        """Whole batches, so that the same images give the same batches."""
        batch = self._batch
        # What a slow source has given is finished before this thread waits for more of it.
        while not self._has_ended and self._read - self._given <= (
            0 if self._is_slow else self._room - batch
        ):
            self._put_next(batch)

    def _put_next(self, count: int) -> None:
        jobs, scheduler, end = list[Job](), self._scheduler, None
        try:
            for _ in range(count):
                started, frame = time.perf_counter(), next(self._frames)
                self._is_slow = self._supply != "held" and time.perf_counter() - started > _LIVE_S
                if isinstance(frame, BadInput):
                    scheduler.fail(Job(None, self._options, self.mailbox, self._read), frame)
                else:
                    jobs.append(job := Job(frame.content, self._options, self.mailbox, self._read))
                    if not scheduler.preparer.at_once(job):
                        self._room = self._files_room
                self._read += 1
                if self._is_slow:
                    break
        except Exception as error:  # the images before it still get their results
            end = _End(None if isinstance(error, StopIteration) else error)
        try:
            if jobs:
                scheduler.crew.visit(scheduler.put, jobs)
        except Exception as error:
            self._read, end = jobs[0].place, _End(error)
        if end:
            self._end(end)

    def _end(self, end: _End) -> None:
        self._has_ended = True
        self.mailbox.settle(Job(None, self._options, place=self._read), end)

    def _start_reader(self) -> None:
        """It gets this thread's context variables, and its CUDA stream in PyTorch."""
        torch = sys.modules.get("torch")
        current = torch.cuda.current_stream() if torch and torch.cuda.is_initialized() else None

        def read() -> None:
            try:
                if torch and current:
                    torch.cuda.set_stream(current)
                self._frames = _explained(self._frames)
                while not self._has_ended:
                    self._put_next(self._step)
                    self._wait_for_room()
            except BaseException as error:
                self._end(_End(error))

        reader = threading.Thread(
            target=contextvars.copy_context().run, args=[read], name=READER_NAME, daemon=True
        )
        with suppress(RuntimeError):  # no thread starts once the interpreter is ending
            reader.start()
            self._reader = reader

    def _has_room_now(self) -> bool:
        """While the lanes have plenty, as with many videos, more would only take memory."""
        ahead = self._read - self._given
        has_enough = ahead >= self._batch and self._scheduler.queue.has_plenty
        return ahead + self._step <= self._room and not has_enough

    def _wait_for_room(self) -> None:
        self._is_full = True
        while not (self._has_room_now() or self._has_ended):
            self._has_room.get()
        self._is_full = False

    def _close(self) -> None:
        """It takes no lock, since the garbage collector may run it on any thread."""
        self._has_ended = self.mailbox.is_abandoned = True
        self._has_room.put(None)
        # The caller may use or close the source next. A camera that has stopped is not waited for.
        join_briefly([self._reader] if self._reader else [], _LAST_READ_S)


def _explained(frames: Iterator[Frame | BadInput]) -> Iterator[Frame | BadInput]:
    try:
        yield from frames
    except Exception as error:
        if not _WRONG_THREAD.search(str(error)):
            raise
        raise BadInput(
            f"stream reads an iterable on another thread, and this one failed there ({error}). "
            "Pass prefetch=False to keep it on yours."
        ) from error


class Results(Iterator[Detections]):
    """One result for each image, in order."""

    def __init__(self, window: Window, nothing: Detections, detector: object) -> None:
        # The reader holds only the window, so a loop that breaks off drops this and ends that thread.
        self._mailbox, self._results, self._detector = window.mailbox, window.results(nothing), detector

    @property
    def waited_s(self) -> float:
        """How long inference has stood still for want of decoded images."""
        return self._mailbox.waited_s

    def __next__(self) -> Detections:
        return next(self._results)

    def close(self) -> None:
        """Stop reading and decoding. Dropping the last reference does the same."""
        self._results.close()
