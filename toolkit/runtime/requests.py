"""The queue of single images that wait for a batch, and the rule that forms one."""

import logging
import threading
from bisect import insort
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from itertools import chain, count
from operator import attrgetter

from toolkit.errors import BadInput, Overloaded
from toolkit.runtime.detections import Detections, Selection
from toolkit.runtime.frame import Frame
from toolkit.runtime.preparing import Prepared
from toolkit.runtime.stats import Counts
from toolkit.runtime.turns import CLOSED

log = logging.getLogger(__name__)

MAX_QUEUE = 1024
MAX_QUEUE_BYTES = 512 << 20  # of the files that are not small
_SMALL_BYTES = 512 << 10  # max_queue bounds these, so large files never crowd them out
_DECODED_BATCHES = 4  # beyond these, files wait as they are, which takes far less memory

_arrival = attrgetter("number")


class _Condition(threading.Condition):
    """Entered and left in C. Ctrl-C inside the usual one's Python can leave it locked for good."""

    __enter__ = property(attrgetter("_lock.__enter__"))
    __exit__ = property(attrgetter("_lock.__exit__"))


class Request(Future[Detections]):
    """It holds its image only until its batch is taken."""

    number = 0  # in order of arrival
    bytes = 0  # that it keeps in memory while it waits

    def __init__(self, queue: "RequestQueue", selection: Selection, image: Frame | Prepared) -> None:
        super().__init__()
        self._condition, self._queue, self.selection = _Condition(), queue, selection
        self.frame: Frame | None = image if isinstance(image, Frame) else None
        self.prepared: Prepared | None = None if isinstance(image, Frame) else image

    def cancel(self) -> bool:
        if (is_cancelled := super().cancel()) and self._queue.remove(self):
            self.begin()
        return is_cancelled

    def is_locked_here(self) -> bool:
        return self._condition._is_owned()  # type: ignore[attr-defined]

    def begin(self) -> bool:
        """False if it was cancelled, which is the end of it."""
        if not (is_wanted := self.set_running_or_notify_cancel()):
            self._forget()
        return is_wanted

    def settle(self, outcome: Detections | Exception) -> None:
        self.frame = self.prepared = None  # before its caller wakes, and takes the image to be free
        if isinstance(outcome, Exception):
            self._queue.counts.add_failed(1)
        try:
            self.set_exception(outcome) if isinstance(outcome, Exception) else self.set_result(outcome)
        except BaseException:  # such as a callback's sys.exit, which would end the thread and its batch
            log.exception("A future's callback failed.")
        self._forget()

    def _forget(self) -> None:
        self.frame = self.prepared = None
        self._queue.unsettled.discard(self)
        self._queue.bulky.discard(self)

    def fail(self, error: Exception) -> None:
        """For one that has not begun."""
        if self.begin():
            self.settle(error)


def next_batch(waiting: Sequence[list[Request]], running: int, most: int) -> list[Request]:
    """What to start now, given each input size's requests, oldest first, and how many images are running.

    An idle GPU takes whatever has the oldest request's size. Behind a running batch, the next one is
    uploaded once it is as large. At a steady rate that is just as the first ends, so nothing needs a timer.
    """
    oldest = min(filter(None, waiting), key=lambda each: each[0].number, default=[])
    return oldest[:most] if len(oldest) >= min(running, most) else []


class RequestQueue:
    """Thread-safe. The blocking methods return nothing once it is closed and empty."""

    def __init__(self, variants: int, max_batch: int, max_queue: int, counts: Counts) -> None:
        self._max_batch, self._max_queue, self.counts = max_batch, max_queue, counts
        self.lock = threading.RLock()  # the garbage collector may close this on a thread that holds it
        self._has_files, self._has_large, self._has_batch = (threading.Condition(self.lock) for _ in range(3))
        self._files: deque[Request] = deque()
        self._large: deque[Request] = deque()  # files of many pixels, which have decoders of their own
        self._ready: list[list[Request]] = [[] for _ in range(variants)]
        self._numbers, self.is_closed = count(), False
        self._decoding = self.running = 0  # images
        self.unsettled: set[Request] = set()
        self.bulky: set[Request] = set()  # those of them that are not small in bytes

    @property
    def waiting(self) -> int:
        """Counted afresh, since Ctrl-C in `put` would leave a running count wrong."""
        return len(self._files) + len(self._large) + self._decoding + sum(map(len, self._ready))

    def put(self, requests: Sequence[Request], is_bounded: bool) -> None:
        with self.lock:
            if self.is_closed:
                raise BadInput(CLOSED)
            if is_bounded and self.waiting >= self._max_queue:
                raise Overloaded(
                    f"{self.waiting:,} requests are waiting, and max_queue is {self._max_queue:,}. "
                    "Try again later, or raise it in toolkit.load."
                )
            for request in requests:
                if request.bytes > _SMALL_BYTES:
                    self._make_room(request)
                request.number = next(self._numbers)
                self.unsettled.add(request)
                if request.prepared:
                    self._ready[request.prepared[2]].append(request)
                else:
                    self._files.append(request)
            if self.is_closed:  # by a signal handler, just now
                for request in self.close(drop_waiting=True):
                    request.fail(BadInput(CLOSED))
            self._wake()

    def _make_room(self, request: Request) -> None:
        kept = sum(each.bytes for each in self.bulky.copy())
        if kept and kept + request.bytes > MAX_QUEUE_BYTES:
            raise Overloaded(
                f"{kept >> 20:,} MB of large files are waiting, and the queue takes "
                f"{MAX_QUEUE_BYTES >> 20} MB. Try again later, or submit paths."
            )
        self.bulky.add(request)

    def remove(self, request: Request) -> bool:
        """Whether it was still here. If not, the thread that has it will drop it."""
        with self.lock, suppress(ValueError):
            files = self._large if request in self._large else self._files
            (self._ready[request.prepared[2]] if request.prepared else files).remove(request)
            self._wake()
            return True
        return False

    def take_files(self, most: int, decoders: int) -> list[Request]:
        """One decoder's share. Files that are decoded together all wait for the last of them."""
        with self.lock:
            self._has_files.wait_for(lambda: self._can_decode(self._files) or self._is_over())
            share = min(most, len(self._files), max(2, len(self._files) // decoders))
            taken = [self._files.popleft() for _ in range(share)]
            self._decoding += len(taken)
            if self._can_decode(self._files):
                self._has_files.notify()
            return taken

    def take_large(self) -> list[Request]:
        with self.lock:
            self._has_large.wait_for(lambda: self._can_decode(self._large) or self._is_over())
            taken = [self._large.popleft()] if self._large else []
            self._decoding += len(taken)
            self._wake()
            return taken

    def decoded(
        self, ready: Sequence[tuple[Request, Prepared]], large: Sequence[Request], failed: int
    ) -> None:
        with self.lock:
            self._large += large
            for request, prepared in ready:
                request.frame, request.prepared = None, prepared
                insort(self._ready[prepared[2]], request, key=_arrival)
            self._decoding -= len(ready) + len(large) + failed
            self._wake()

    def wait_for_batch(self) -> bool:
        with self.lock:
            self._has_batch.wait_for(lambda: self._next() or self._is_over())
            return not self._is_over()

    def take_batch(self) -> list[Request]:
        """Call `ran` with their number. It is empty if another thread was quicker."""
        with self.lock:
            if batch := self._next():
                assert batch[0].prepared
                del self._ready[batch[0].prepared[2]][: len(batch)]
                self.running += len(batch)
                self._wake()
            return batch

    def ran(self, images: int) -> None:
        with self.lock:
            self.running -= images
            self._wake()

    def close(self, drop_waiting: bool) -> list[Request]:
        """Returns those that it dropped."""
        with self.lock:
            self.is_closed, dropped = True, list[Request]()
            if drop_waiting:
                # New lists, since a signal handler may have interrupted a look at the old ones.
                dropped = [*self._files, *self._large, *chain(*self._ready)]
                self._files, self._large, self._ready = deque(), deque(), [[] for _ in self._ready]
            self._wake()
            return dropped

    def _next(self) -> list[Request]:
        return next_batch(self._ready, self.running, self._max_batch)

    def _can_decode(self, files: deque[Request]) -> bool:
        return bool(files) and sum(map(len, self._ready)) < _DECODED_BATCHES * self._max_batch

    def _is_over(self) -> bool:
        return self.is_closed and not self.waiting

    def _wake(self) -> None:
        """Only a thread that has work, since each costs the others a turn at the GIL."""
        if self._is_over():
            self._has_files.notify_all()
            self._has_large.notify_all()
            self._has_batch.notify_all()
        if self._can_decode(self._large):
            self._has_large.notify()
        if self._can_decode(self._files):
            self._has_files.notify()
        if self._next():
            self._has_batch.notify()
