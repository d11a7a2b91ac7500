"""What runs inside a soak's process: calls after pauses, then calls without any."""

import functools
import os
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from toolkit.accuracy.matching import THRESHOLD
from toolkit.measure import sampling, telemetry
from toolkit.measure.inputs import InputPool
from toolkit.measure.jobs import RowJob, open_tuned
from toolkit.soak.schema import Idle, Sample
from toolkit.system.progress import Progress

IDLE_CALLS = 3
_LEAST_WINDOWS = 60  # a short soak has windows under a second


@dataclass(frozen=True, kw_only=True)
class SoakJob(RowJob):
    pool: Path
    duration_s: float
    gaps_s: tuple[float, ...]
    gpu_uuid: str | None


@dataclass(frozen=True)
class Ready:
    """Sent as the load begins."""

    pid: int
    notes: tuple[str, ...]


def soak_row(job: SoakJob, progress: Progress) -> Iterator[Ready | Idle | Sample]:
    pool = InputPool(job.pool)
    detector, runner = open_tuned(job, progress)

    def call(size: int) -> None:
        detector(pool.take(size), THRESHOLD)

    def call_steadily(size: int) -> None:
        """At one input size, since single calls are compared."""
        detector(pool.take(size, pool.busiest), THRESHOLD)

    if job.gaps_s:
        warm = sampling.sample(
            call_steadily, job.batches[:1], sampling.QUICK, functools.partial(progress, "timing warm calls")
        )
        yield Idle(gap_s=0, calls_ms=tuple(warm))
    for gap_s in job.gaps_s:
        yield _after_pauses(call_steadily, job, gap_s, progress)
    yield Ready(os.getpid(), detector.notes)
    sizes = random.Random(0).sample(job.batches, len(job.batches))
    window_s = min(1, max(0.05, job.duration_s / _LEAST_WINDOWS))
    windows = sampling.windows(call, sizes, job.duration_s, window_s, lambda: progress("soaking"))
    for at_s, seconds, images, slowest_ms in windows:
        device_ms = runner.at(pool.busiest).device_ms(job.batches[-1])
        yield Sample(at_s=at_s, seconds=seconds, images=images, slowest_ms=slowest_ms, device_ms=device_ms)
    # The last window's readings are still to be taken, and must find the process as it was.
    time.sleep(0.5)


def _after_pauses(call: Callable[[int], None], job: SoakJob, gap_s: float, progress: Progress) -> Idle:
    calls, clock = [], {}
    for done in range(IDLE_CALLS):
        call(job.batches[0])
        until = time.monotonic() + gap_s
        while (left := until - time.monotonic()) > 0.05:
            progress(f"pausing {gap_s:g} s before a call", done / IDLE_CALLS)
            time.sleep(min(left - 0.05, 10))
        # Not at the very end, where asking would wake the CPU for the call.
        clock = telemetry.read(job.gpu_uuid, "clock_mhz") if job.gpu_uuid else {}
        time.sleep(max(0, until - time.monotonic()))
        calls.append(sampling.timed_ms(call, job.batches[0]))
    return Idle(gap_s=gap_s, calls_ms=tuple(calls), **clock)
