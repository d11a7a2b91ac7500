"""The threads that decode waiting requests, and run them in batches."""

import atexit
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from toolkit.errors import BadInput
from toolkit.images.admission import Postponed
from toolkit.runtime.backends.interface import IN_FLIGHT, Pending
from toolkit.runtime.detections import Detections, Selection
from toolkit.runtime.preparing import Prepared, Preparer
from toolkit.runtime.requests import Request, RequestQueue
from toolkit.runtime.turns import Turns

THREAD_NAME = "wtk-batcher"

Unpack = Callable[[Any, Sequence[Any], Sequence[Selection]], list[Detections]]


class Batcher:
    """Its threads start with the first request, so a detector with one caller never has them."""

    def __init__(
        self, turns: Turns, preparer: Preparer, unpack: Unpack, queue: RequestQueue, decoders: int
    ) -> None:
        self._turns, self._preparer, self._unpack, self.queue = turns, preparer, unpack, queue
        self._decoders = decoders
        self._jobs = [self._serve_next] * IN_FLIGHT
        self._jobs += [self._decode_next] * decoders
        self._jobs += [self._decode_large] * max(1, decoders // 2)
        self._threads: list[threading.Thread] = []
        self._ended, self.is_closed = 0, False

    def start(self) -> bool:
        """False once it has been stopped, or the interpreter is ending and starts no thread."""
        if self._jobs:
            with self.queue.lock, suppress(RuntimeError):
                _RUNNING.add(self)
                while self._jobs:
                    thread = threading.Thread(
                        target=self._work, args=self._jobs[:1], name=THREAD_NAME, daemon=True
                    )
                    thread.start()
                    self._threads.append(thread)
                    del self._jobs[0]
        return not (self._jobs or self.queue.is_closed)

    def can_be_awaited(self) -> bool:
        """Not from a future's callback, nor from a signal handler that has interrupted the detector."""
        holds_lock = self._turns.is_mine() or self.queue.lock._is_owned()  # type: ignore[attr-defined]
        return not (holds_lock or threading.current_thread() in self._threads or sys.is_finalizing())

    def close(self, finish: bool) -> None:
        """Settle every request, and then close the backend, on the last of the threads if any are left.

        Those that are waiting get their results if `finish` and they can be awaited, and otherwise an error.
        """
        self.is_closed = True
        try:
            self.stop(finish)
        except KeyboardInterrupt:
            self.stop(finish=False)
            raise
        finally:
            if self._turns.is_forked() or self._ended == len(self._threads):
                self._turns.close()

    def stop(self, finish: bool, timeout_s: float | None = None) -> None:
        """End the threads."""
        if self._turns.is_forked():
            return
        can_wait = self.can_be_awaited() and not any(map(Request.is_locked_here, self.queue.unsettled.copy()))
        with self.queue.lock:
            self._jobs, dropped = [], self.queue.close(drop_waiting=not (finish and can_wait))
        for request in dropped:
            request.fail(BadInput("The detector was closed before this request ran."))
        for thread in self._threads if can_wait else ():
            thread.join(timeout_s)

    def _work(self, step: Callable[[], bool]) -> None:
        """Each step is a call of its own, so that an idle thread holds no image."""
        while step():
            pass
        with self.queue.lock:
            self._ended += 1
            is_last = self._ended == len(self._threads)
        if is_last and self.is_closed:
            self._turns.close()

    def _decode_next(self) -> bool:
        return self._decode(self.queue.take_files(self._preparer.chunk, self._decoders), postpones_large=True)

    def _decode_large(self) -> bool:
        return self._decode(self.queue.take_large(), postpones_large=False)

    def _decode(self, requests: Sequence[Request], postpones_large: bool) -> bool:
        outcomes = self._prepared(requests, postpones_large) if requests else []
        ready, large, failed = [], [], []
        for request, outcome in zip(requests, outcomes, strict=True):
            if isinstance(outcome, tuple):
                ready.append((request, outcome))
            elif isinstance(outcome, Postponed):
                large.append(request)
            else:
                failed.append((request, outcome))
        self.queue.decoded(ready, large, len(failed))
        for request, error in failed:
            request.fail(error)
        return bool(requests)

    def _prepared(self, requests: Sequence[Request], postpones_large: bool) -> list[Prepared | Exception]:
        try:
            return [
                *self._preparer([request.frame for request in requests if request.frame], postpones_large)
            ]
        except Exception as error:
            if len(requests) == 1:
                return [error]
        return [outcome for request in requests for outcome in self._prepared([request], postpones_large)]

    def _serve_next(self) -> bool:
        if not self.queue.wait_for_batch():
            return False
        taken: list[Request] = []
        running: list[Request] = []

        def take() -> list[Request]:
            taken[:] = self.queue.take_batch()
            running[:] = (request for request in taken if request.begin())
            return running

        outcomes = self._outcomes(take, lambda: self.queue.ran(len(taken)))
        if len(running) > 1 and isinstance(outcomes[0], Exception):  # so that only the one at fault fails
            outcomes = [self._outcomes([request].copy, tuple)[0] for request in running]
        for request, outcome in zip(running, outcomes, strict=True):
            request.settle(outcome)
        return True

    def _outcomes(
        self, take: Callable[[], list[Request]], has_run: Callable[[], object]
    ) -> Sequence[Detections | Exception]:
        """The batch is taken inside the turn, so that it has whatever came during the wait for that."""
        requests: list[Request] = []
        pending = Pending(tuple)
        try:
            try:
                with self._turns as runner:
                    if not (requests := take()):
                        return []
                    prepared = (request.prepared for request in requests if request.prepared)
                    inputs, placements, variants = zip(*prepared, strict=True)
                    selections = [request.selection for request in requests]
                    thresholds = [each.threshold for each in selections]
                    pending = runner.at(variants[0]).submit(inputs, thresholds, spins=True)
                outputs = pending.outputs()
            finally:
                has_run()
            return self._unpack(outputs, placements, selections)
        except Exception as error:
            return [error] * len(requests)
        finally:
            pending.release()


_RUNNING: weakref.WeakSet[Batcher] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """The libraries abort if Python ends a thread that is inside them. Later handlers can still call."""
    for batcher in list(_RUNNING):
        batcher.stop(finish=False, timeout_s=10)
