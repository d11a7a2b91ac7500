"""What runs inside a soak's process: calls after pauses, then calls without any."""

import functools
import os
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.accuracy.matching import THRESHOLD
from toolkit.measure import sampling, telemetry
from toolkit.measure.jobs import RowJob, open_tuned
from toolkit.system.progress import Progress

IDLE_CALLS = 3
_LEAST_WINDOWS = 60  # a short soak has windows under a second


class SoakJob(RowJob):
    pool: Path
    duration_s: float
    gaps_s: tuple[float, ...]
    gpu_uuid: str | None


def soak_row(request: dict[str, Any], progress: Progress) -> Iterator[dict[str, Any]]:
    job = SoakJob.model_validate(request)
    pool = np.load(job.pool)
    detector, runner = open_tuned(job, progress)
    yield {"ready": os.getpid(), "notes": detector.notes}

    def call(size: int) -> None:
        detector(pool[:size], THRESHOLD)

    if job.gaps_s:
        warm = sampling.sample(
            call, job.batches[:1], sampling.QUICK, functools.partial(progress, "timing warm calls")
        )
        yield {"idle": {"gap_s": 0, "calls_ms": warm}}
    for gap_s in job.gaps_s:
        yield {"idle": _after_pauses(call, job, gap_s, progress)}

    yield {"loaded": True}
    sizes = random.Random(0).sample(job.batches, len(job.batches))
    window_s = min(1, max(0.05, job.duration_s / _LEAST_WINDOWS))
    for window in sampling.windows(call, sizes, job.duration_s, window_s, lambda: progress("soaking")):
        yield {"window": {**window, "device_ms": _rounded(runner.device_ms(job.batches[-1]))}}
    # The last window's readings are still to be taken, and must find the process as it was.
    time.sleep(0.5)


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)


def _after_pauses(
    call: Callable[[int], None], job: SoakJob, gap_s: float, progress: Progress
) -> dict[str, Any]:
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
    return {"gap_s": gap_s, "calls_ms": calls, **clock}
