"""`Detector.submit`'s future, which is its job's sink."""

import logging
import weakref
from concurrent.futures import Future
from contextlib import suppress

from toolkit.errors import WtkError
from toolkit.runtime.detections import Detections
from toolkit.runtime.job import Job, Outcome
from toolkit.runtime.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)


class DetectionsFuture(Future[Detections]):
    is_abandoned = False  # a cancelled one leaves the queue at once

    def __init__(self, scheduler: Scheduler) -> None:
        super().__init__()
        self._scheduler = scheduler
        self.job: weakref.ref[Job] | None = None  # weak, since the job holds its sink

    def cancel(self) -> bool:
        if (is_cancelled := super().cancel()) and (job := self.job and self.job()):
            with suppress(WtkError):  # it cannot be withdrawn now, and is dropped when its turn comes
                if self._scheduler.crew.visit(self._scheduler.queue.withdraw, job):
                    self.begin()
        return is_cancelled

    def begin(self) -> bool:
        try:
            return self.set_running_or_notify_cancel()
        except RuntimeError:  # its owner has given it an outcome
            return False

    def settle(self, job: Job, outcome: Outcome) -> None:
        try:
            if isinstance(outcome, Exception):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)
        except BaseException:  # such as a callback's sys.exit, which would end the thread and its batch
            log.exception("A future's callback failed.")
