"""Where jobs wait: for a decoder, and then for a lane."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from toolkit.errors import Overloaded
from toolkit.runtime.gpu.jpeg import MOST_STARTED
from toolkit.runtime.job import Closed, Job
from toolkit.runtime.scheduling.lane import Lane, free_lane

MAX_QUEUE = 1024
MAX_QUEUE_BYTES = 512 << 20  # of the files that are not small
_SMALL_BYTES = 512 << 10  # max_queue bounds these, so large files never crowd them out
_PLENTY_BATCHES = 4  # beyond these, files wait as they are, which takes far less memory


@dataclass(eq=False)
class Stage:
    """The files for one kind of decoder."""

    has_work: threading.Condition
    waiting: deque[Job] = field(default_factory=deque)
    begun: set[Job] = field(default_factory=set)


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
        self,
        lanes: Sequence[Lane],
        variants: int,
        max_batch: int,
        max_queue: int,
        start: Callable[[Job], bool],
    ) -> None:
        """`start` offers a file to the GPU's decoders, without waiting."""
        self._lanes, self._max_queue, self._start = lanes, max_queue, start
        self._plenty = _PLENTY_BATCHES * max_batch
        self._lock = threading.RLock()  # the garbage collector may close this on a thread that holds it
        # A file that one kind of decoder does not take goes on to the next, and holds up no other.
        self._stages = [Stage(threading.Condition(self._lock)) for _ in range(3)]
        self.on_gpu, self.on_cpu, self.large = self._stages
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
    def has_plenty(self) -> bool:
        return sum(map(len, self._ready)) >= self._plenty

    @property
    def is_working(self) -> bool:
        return any(stage.begun for stage in self._stages) or any(lane.lock.locked() for lane in self._lanes)

    def put(self, jobs: Sequence[Job], is_bounded: bool) -> None:
        """The jobs of one `put` become ready together, so that they can share a batch."""
        with self._lock:
            if self.is_closed:
                raise Closed
            if is_bounded:
                self._make_room(*jobs)
            if files := [job for job in jobs if job.variant is None]:
                for job in files:
                    job.company = jobs
                self.on_gpu.waiting += files
            else:
                self._make_ready(jobs)
            self._move_on()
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
        kept = sum(each.bytes for each in self._bulky) if job.bytes > _SMALL_BYTES else 0
        if kept and kept + job.bytes > MAX_QUEUE_BYTES:
            raise Overloaded(
                f"{kept >> 20:,} MB of large files are waiting, and the queue takes "
                f"{MAX_QUEUE_BYTES >> 20} MB. Try again later, or submit paths."
            )

    def withdraw(self, job: Job) -> bool:
        """Whether it was still here. If not, a thread has it, or it is in tiles that are dropped in turn."""
        if job.region:
            return False
        with self._lock:
            for jobs in (*self._ready, *(stage.waiting for stage in self._stages)):
                if job in jobs:
                    jobs.remove(job)
                    job.company = ()
                    self._forget([job])
                    self._move_on()
                    return True
        return False

    def await_gpu(self) -> bool:
        """Wait until the GPU's decoders have a file. Call `decoded` with those that they finish."""
        with self._lock:
            return self._wait(self.on_gpu.has_work, lambda: self.on_gpu.begun)

    def take_file(self, stage: Stage) -> Job | None:
        """For a decoder on the CPU. Call `decoded` with it."""
        with self._lock:
            if not self._wait(stage.has_work, lambda: self._can_begin(stage)):
                return None
            stage.begun.add(job := stage.waiting.popleft())
            self._move_on()
            return job

    def decoded(self, stage: Stage, jobs: Sequence[Job], have_failed: bool = False) -> None:
        """Those that are not prepared go on to the next stage, unless they `have_failed`."""
        with self._lock:
            jobs = [job for job in jobs if job in stage.begun]
            stage.begun.difference_update(jobs)
            if have_failed:
                self._forget(jobs)
            for job in jobs:
                if job.variant is None and not have_failed:
                    self._stages[self._stages.index(stage) + 1].waiting.append(job)
                    continue
                company, job.company = job.company, ()
                if not any(each.company for each in reversed(company)):
                    prepared = [each for each in company if each.variant is not None]
                    self._decoded.update(self._make_ready(prepared))
            self._move_on()

    def take_batch(self) -> tuple[list[Job], Lane] | None:
        """With a lane that is free to run it."""
        with self._lock:
            while not (work := self._next_work()):
                if self._has_ended():
                    return None
                self._has_batch.wait()
            batch, lane = work
            for _ in batch:
                self._ready[batch[0].variant or 0].popleft()
            self._forget(batch)
            self._move_on(taken=lane)
            return work

    def lane_is_free(self) -> None:
        if self.has_ready:
            with self._lock:
                self._move_on()

    def close(self, drops: bool) -> None:
        """With `drops`, whoever takes a job is to fail it."""
        with self._lock:
            self.is_closed, self.is_dropping = True, drops or self.is_dropping
            self._move_on()

    def _has_ended(self) -> bool:
        return self.is_closed and not (
            self.has_ready or any(each.waiting or each.begun for each in self._stages)
        )

    def _wait(self, condition: threading.Condition, has_work: Callable[[], object]) -> bool:
        condition.wait_for(lambda: has_work() or self._has_ended())
        return bool(has_work())

    def _make_ready(self, jobs: Sequence[Job]) -> list[Job]:
        """Returns them with their tiles."""
        now, ready = time.perf_counter(), [each for job in jobs for each in job.with_tiles()]
        for job in ready:
            job.ready_at = now
            self._ready[job.variant or 0].append(job)
        return ready

    def _forget(self, jobs: Sequence[Job]) -> None:
        for counted in self.waiting, self._bulky, self._decoded:
            counted.difference_update(jobs)

    def _next_work(self, taken: Lane | None = None) -> tuple[list[Job], Lane] | None:
        if not self.has_ready:
            return None
        batch = next_batch(self._ready)
        lane = self._lanes[0] if self.is_dropping else free_lane(self._lanes, len(batch), taken)
        return (batch, lane) if lane else None

    def _can_begin(self, stage: Stage) -> bool:
        if not stage.waiting or len(self._decoded) >= self._plenty:
            return False
        return len(stage.begun) < (MOST_STARTED if stage is self.on_gpu else stage.waiting[0].options.workers)

    def _move_on(self, taken: Lane | None = None) -> None:
        """It wakes only a thread that has work, since each costs the others a turn at the GIL."""
        while self._can_begin(self.on_gpu):
            self._begin_on_gpu(self.on_gpu.waiting.popleft())
        for stage in self.on_cpu, self.large:
            if stage.waiting and self._can_begin(stage):
                stage.has_work.notify()
        if self._next_work(taken):
            self._has_batch.notify()
        if self.is_closed:
            for condition in self._has_batch, *(stage.has_work for stage in self._stages):
                condition.notify_all()

    def _begin_on_gpu(self, job: Job) -> None:
        has_begun = False
        try:
            has_begun = not (self.is_dropping or job.is_abandoned) and self._start(job)
        finally:  # it may be another caller's job, which Ctrl-C must not lose
            if has_begun:
                self.on_gpu.begun.add(job)
                self.on_gpu.has_work.notify()
            else:
                self.on_cpu.waiting.append(job)
