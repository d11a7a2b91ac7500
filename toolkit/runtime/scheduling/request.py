"""`Detector.submit`'s future, which is its job's sink."""

import logging
from concurrent.futures import Future

from toolkit.runtime.detections import Detections
from toolkit.runtime.job import Job, Outcome
from toolkit.runtime.scheduling.queue import JobQueue

log = logging.getLogger(__name__)


class Request(Future[Detections]):
    is_abandoned = False  # a cancelled one leaves the queue at once

    def __init__(self, queue: JobQueue) -> None:
        super().__init__()
        self.queue = queue
        self.job: Job | None = None  # while it waits

    def cancel(self) -> bool:
        if (is_cancelled := super().cancel()) and (job := self.job) and self.queue.withdraw(job):
            self.begin()
        return is_cancelled

    def begin(self) -> bool:
        self.job = None
        return self.set_running_or_notify_cancel()

    def settle(self, job: Job, outcome: Outcome) -> None:
        try:
            if isinstance(outcome, Exception):
                self.set_exception(outcome)
            else:
                self.set_result(outcome)
        except BaseException:  # such as a callback's sys.exit, which would end the thread and its batch
            log.exception("A future's callback failed.")
