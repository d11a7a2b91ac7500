"""What the detector's threads do with jobs, and what a caller does on its own thread."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from toolkit.errors import BadInput, Overloaded, Unavailable
from toolkit.images.admission import Postponed
from toolkit.runtime.backends.interface import Order
from toolkit.runtime.detections import Detections, Selection
from toolkit.runtime.job import Closed, Job, Mailbox, Outcome
from toolkit.runtime.preparing import Preparer
from toolkit.runtime.scheduling.crew import Crew
from toolkit.runtime.scheduling.lane import Lane, free_lane
from toolkit.runtime.scheduling.queue import JobQueue, Stage
from toolkit.runtime.stats import Counts

LEAST_RUNNERS = 2  # with one lane, the second runs a batch during the first's callbacks

Unpack = Callable[[Any, Sequence[Any], Sequence[Selection]], list[Detections]]


class Scheduler:
    """Callers reach it through `crew.visit`. It owns the lanes and the preparer."""

    def __init__(
        self, lanes: Sequence[Lane], preparer: Preparer, unpack: Unpack, max_batch: int, max_queue: int
    ) -> None:
        self.lanes, self.preparer, self._unpack, self.counts = lanes, preparer, unpack, Counts()
        self.queue = JobQueue(lanes, preparer.variants, max_batch, max_queue, preparer.start_on_gpu)
        resources = ExitStack()
        for close in preparer.close, *(lane.backends.close for lane in lanes):
            resources.callback(close)
        self.crew, self._workers = Crew(self.queue, resources), 0

    def start(self, workers: int) -> bool:
        """Have threads for `workers` decoders on the CPU. False if the program is ending."""
        if workers > self._workers:
            hire, queue = self.crew.hire, self.queue
            if not (
                hire("runner", max(LEAST_RUNNERS, len(self.lanes)), self._run_next)
                and hire("collector", int(self.preparer.decodes_on_gpu), self._collect_next)
                and hire("decoder", workers, lambda: self._decode_next(queue.on_cpu))
                and hire("large-decoder", max(1, workers // 2), lambda: self._decode_next(queue.large))
            ):
                return False
            self._workers = workers
        return not self.queue.is_closed

    def can_wait(self, workers: int) -> bool:
        """Whether this thread may leave jobs to the others, and wait for them."""
        return not self.crew.is_own_thread() and self.start(workers)

    def call(self, jobs: Sequence[Job], stacked: np.ndarray | None = None) -> list[Detections]:
        """A prepared batch: on this thread if it need not wait, or else merged with whatever else does."""
        lane = None if self.queue.has_ready else free_lane(self.lanes, len(jobs))
        if lane or not self.can_wait(jobs[0].options.workers):
            try:
                return self._run(lane or self.lanes[0], jobs, stacked)
            except Exception:
                self.counts.add_failed(len(jobs))
                raise
        mailbox = Mailbox()
        for place, job in enumerate(jobs):
            job.sink, job.place = mailbox, place
        try:
            self.queue.put(jobs, is_bounded=False)  # each caller waits, so the threads are the bound
            outcomes = [mailbox.collect(place) for place in range(len(jobs))]
        finally:
            mailbox.is_abandoned = True  # as after Ctrl-C
        results = []
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
            results.append(outcome)
        return results

    def put(self, jobs: Sequence[Job]) -> None:
        """For a thread that will wait for these jobs' sink. One that may not does their work itself."""
        if self.can_wait(jobs[0].options.workers):
            self.queue.put(jobs, is_bounded=False)
            return
        for job in jobs:
            if error := self._decode_on_cpu(job, postpones_large=False):
                self.fail(job, error)
                continue
            for each in job.with_tiles():
                if each.begin():
                    self._settle(self.lanes[0], [each])

    def offer(self, job: Job) -> None:
        """For a caller that does not wait. This raises `Overloaded` if the queue is full."""
        if not self.start(job.options.workers):
            self.crew.check()
            raise Unavailable("submit needs threads, and none can be started. Call the detector instead.")
        try:
            self.queue.put([job], is_bounded=True)
        except Overloaded:
            self.counts.add_refused()
            raise

    def fail(self, job: Job, error: Exception) -> None:
        if job.begin():
            self._deliver(job, error)

    def _deliver(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, Exception):
            self.counts.add_failed(1)
        job.settle(outcome)

    def _collect_next(self) -> bool:
        if has_work := self.queue.await_gpu():
            self.queue.decoded(self.queue.on_gpu, self.preparer.finished_on_gpu())
        return has_work

    def _decode_next(self, stage: Stage) -> bool:
        if not (job := self.queue.take_file(stage)):
            return False
        is_wanted = not (self.queue.is_dropping or job.is_abandoned)
        # The first decoders pass a file of many pixels on, so that smaller ones overtake it.
        error = self._decode_on_cpu(job, stage is self.queue.on_cpu) if is_wanted else Closed()
        self.queue.decoded(stage, [job], have_failed=error is not None)
        if error:
            self.fail(job, error)
        return True

    def _decode_on_cpu(self, job: Job, postpones_large: bool) -> Exception | None:
        try:
            with suppress(Postponed):
                self.preparer.on_cpu(job, postpones_large)
        except BadInput as error:
            error.__cause__ = error.__context__ = None  # their frames would keep the image's pixels
            return error.with_traceback(None)
        except Exception as error:
            return error
        return None

    def _run_next(self) -> bool:
        if not (work := self.queue.take_batch()):
            return False
        jobs, lane = work
        if wanted := [job for job in jobs if job.begin()]:
            self._settle(lane, wanted)
        return True

    def _settle(self, lane: Lane, jobs: Sequence[Job]) -> None:
        outcomes: list[Outcome]
        try:
            if self.queue.is_dropping and self.crew.is_own_thread():
                raise Closed
            outcomes = [*self._run(lane, jobs)]
        except Exception as error:
            outcomes = [error]
        if len(outcomes) < len(jobs):  # again one by one, so that only the job at fault fails
            for job in jobs:
                self._settle(self.lanes[0], [job])
            return
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._deliver(job, outcome)

    def _run(self, lane: Lane, jobs: Sequence[Job], stacked: np.ndarray | None = None) -> list[Detections]:
        cut = self.preparer.cut
        images = [cut(job) if job.region else job.image for job in jobs] if stacked is None else stacked
        placements, selections = [job.placement for job in jobs], [job.options.selection for job in jobs]
        # A stream wants throughput and free cores, and any other job its answer soon.
        spins = not all(job.options.is_streamed for job in jobs)
        order = Order([each.threshold for each in selections], placements, spins)
        try:
            with lane.lock:
                outputs = lane.backends.at(jobs[0].variant or 0).run(images, order)
                results = self._unpack(outputs, placements, selections)
        finally:
            self.queue.lane_is_free()
        self.counts.add_batch(len(jobs))
        return results
