"""Where jobs wait: for a decoder, and then for a lane."""

import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

from toolkit.errors import Overloaded
from toolkit.runtime.job import Closed, Job
from toolkit.runtime.scheduling.lane import Lane, free_lane

MAX_QUEUE = 1024
MAX_QUEUE_BYTES = 512 << 20  # of the files that are not small
_SMALL_BYTES = 512 << 10  # max_queue bounds these, so large files never crowd them out
_DECODED_BATCHES = 4  # beyond these, files wait as they are, which takes far less memory


@dataclass(eq=False)
class Stage:
    """The files that wait for one kind of decoder."""

    most: int  # that a decoder takes at once
    has_work: threading.Condition
    jobs: deque[Job] = field(default_factory=deque)
    busy: int = 0  # decoders


def next_batch(ready: Sequence[deque[Job]]) -> list[Job]:
    """Whatever is waiting at the oldest job's input size, up to the batch size that each job allows."""
    oldest = min(filter(None, ready), key=lambda jobs: jobs[0].ready_at, default=None)
    batch: list[Job] = []
    most = oldest[0].options.batch if oldest else 0
    for job in islice(oldest or (), most):
        most = min(most, job.options.batch)
        if len(batch) >= most:
            break
        batch.append(job)
    return batch


class JobQueue:
    """Thread-safe. The methods that take jobs wait for some, and give none once it is closed and empty."""

    def __init__(
        self, lanes: Sequence[Lane], variants: int, max_batch: int, max_queue: int, chunk: int
    ) -> None:
        """`chunk` is how many files the GPU's decoder takes at once, or 0 without one."""
        self._lanes, self._max_queue, self._most_decoded = lanes, max_queue, _DECODED_BATCHES * max_batch
        self._lock = threading.RLock()  # the garbage collector may close this on a thread that holds it
        # A file that one kind of decoder does not take goes on to the next, and holds up no other.
        self.stages = [Stage(most, threading.Condition(self._lock)) for most in (chunk, 1, 1)]
        self._first_stage = self.stages[0 if chunk else 1]
        self._ready = [deque[Job]() for _ in range(variants)]
        self._has_batch = threading.Condition(self._lock)
        self.waiting: set[Job] = set()  # all but those of streams
        self._bulky: set[Job] = set()  # those of them that are not small in bytes
        self._decoded: set[Job] = set()  # the ready ones that came from a decoder
        self.is_closed = self.is_dropping = False

    @property
    def has_ready(self) -> bool:
        return any(self._ready)

    @property
    def is_empty(self) -> bool:
        return not (self.has_ready or any(stage.jobs or stage.busy for stage in self.stages))

    @property
    def is_working(self) -> bool:
        return any(stage.busy for stage in self.stages) or any(lane.lock.locked() for lane in self._lanes)

    def put(self, jobs: Sequence[Job], is_bounded: bool) -> None:
        """The jobs of one `put` become ready together, so that they can share a batch."""
        with self._lock:
            if self.is_closed:
                raise Closed
            if is_bounded:
                self._make_room(*jobs)
            files = [job for job in jobs if job.variant is None]
            for job in files:
                job.company = jobs
            if files:
                self._first_stage.jobs += files
            else:
                self._make_ready(jobs)
            self._wake()
            # Last, so that Ctrl-C never leaves a place taken by a job that is not there.
            if not jobs[0].options.is_streamed:
                self.waiting.update(jobs)
            if jobs[0].bytes > _SMALL_BYTES:
                self._bulky.update(jobs)

    def _make_room(self, job: Job) -> None:
        if len(self.waiting) >= self._max_queue:
            raise Overloaded(
                f"{len(self.waiting):,} requests are waiting, and max_queue is {self._max_queue:,}. "
                "Try again later, or raise it in toolkit.load."
            )
        if job.bytes > _SMALL_BYTES:
            kept = sum(each.bytes for each in self._bulky)
            if kept and kept + job.bytes > MAX_QUEUE_BYTES:
                raise Overloaded(
                    f"{kept >> 20:,} MB of large files are waiting, and the queue takes "
                    f"{MAX_QUEUE_BYTES >> 20} MB. Try again later, or submit paths."
                )

    def withdraw(self, job: Job) -> bool:
        """Whether it was still here. If not, a thread has it."""
        with self._lock:
            for jobs in (*self._ready, *(stage.jobs for stage in self.stages)):
                if job in jobs:
                    jobs.remove(job)
                    job.company = ()
                    self._forget([job])
                    self._wake()
                    return True
        return False

    def take_files(self, stage: Stage) -> list[Job]:
        """All that wait, up to the stage's most. Call `decoded` with them."""
        with self._lock:
            while not self._can_decode(stage):
                if self.is_closed and self.is_empty:
                    return []
                stage.has_work.wait()
            taken = [stage.jobs.popleft() for _ in range(min(stage.most, len(stage.jobs)))]
            stage.busy += 1
            self._wake()
            return taken

    def decoded(self, stage: Stage, jobs: Sequence[Job], ended: Sequence[Job]) -> None:
        """Of `jobs`, those that are neither prepared nor `ended` go on to the next stage."""
        with self._lock:
            stage.busy -= 1
            self._forget(ended)
            for job in jobs:
                if job.variant is None and job not in ended:
                    self.stages[self.stages.index(stage) + 1].jobs.append(job)
                    continue
                company, job.company = job.company, ()
                if not any(each.company for each in reversed(company)):
                    self._make_ready(ready := [each for each in company if each.variant is not None])
                    self._decoded.update(ready)
            self._wake()

    def take_batch(self) -> tuple[list[Job], Lane | None]:
        """With a lane that is free to run it."""
        with self._lock:
            while not (lane := self._lane_for(batch := next_batch(self._ready))):
                if self.is_closed and self.is_empty:
                    return [], None
                self._has_batch.wait()
            for _ in batch:
                self._ready[batch[0].variant or 0].popleft()
            self._forget(batch)
            self._wake(taken=lane)
            return batch, lane

    def lane_is_free(self) -> None:
        if self.has_ready:
            with self._lock:
                self._wake()

    def close(self, drops: bool) -> None:
        """With `drops`, whoever takes a job is to fail it."""
        with self._lock:
            self.is_closed, self.is_dropping = True, drops or self.is_dropping
            self._wake()

    def _make_ready(self, jobs: Sequence[Job]) -> None:
        now = time.perf_counter()
        for job in jobs:
            job.ready_at = now
            self._ready[job.variant or 0].append(job)

    def _forget(self, jobs: Sequence[Job]) -> None:
        for counted in self.waiting, self._bulky, self._decoded:
            counted.difference_update(jobs)

    def _lane_for(self, batch: Sequence[Job], taken: Lane | None = None) -> Lane | None:
        if batch and self.is_dropping:
            return self._lanes[0]
        return free_lane(self._lanes, len(batch), taken) if batch else None

    def _can_decode(self, stage: Stage) -> bool:
        if not stage.jobs or stage.busy >= stage.jobs[0].options.workers:
            return False
        return len(self._decoded) < self._most_decoded

    def _wake(self, taken: Lane | None = None) -> None:
        """Only a thread that has work, since each costs the others a turn at the GIL."""
        if self.is_closed:
            for waiting in self._has_batch, *(stage.has_work for stage in self.stages):
                waiting.notify_all()
        for stage in self.stages:
            if stage.jobs and self._can_decode(stage):
                stage.has_work.notify()
        if self.has_ready and self._lane_for(next_batch(self._ready), taken):
            self._has_batch.notify()
