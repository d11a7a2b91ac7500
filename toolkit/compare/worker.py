"""What runs inside a row's own process. It collects samples, and leaves all judgement to others."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.accuracy.matching import Result
from toolkit.compare.baselines import open_plain
from toolkit.measure import inputs, sampling
from toolkit.measure.jobs import RowJob
from toolkit.measure.stopwatch import Stopwatch
from toolkit.measure.telemetry import MemoryWatch
from toolkit.runtime.backends.interface import Backend
from toolkit.runtime.detector import Detector
from toolkit.runtime.loading import as_detector, open_backend, warm_detector
from toolkit.system.progress import Progress

WEAKEST = 0.001  # results keep boxes down to this score
_DEVICE_SAMPLES = 20


class Job(RowJob):
    pool: Path
    images: tuple[str, ...]
    results: Path
    threshold: float
    quick: bool
    from_source: bool = False  # PyTorch's plain rows run the user's own model, not the package's copy
    start_only: bool = False
    replay: tuple[int, ...] = ()  # make these calls, and measure nothing else
    use_cache: bool = True
    gpu_uuid: str | None = None
    gpu_used_mb: int | None = None


def measure_row(request: dict[str, Any], progress: Progress) -> dict[str, Any]:
    watch = Stopwatch(request["spawned_at"], request["booted_at"])
    watch.mark("imports")
    job = Job.model_validate(request)
    pool, memory = np.load(job.pool), MemoryWatch(job.gpu_uuid, job.gpu_used_mb)
    memory.look()
    watch.mark("reading inputs")

    progress("loading")
    package = job.open()
    with memory.polling():
        if job.row.mode == "plain":
            runner = open_plain(package, job.choice, watch.mark, job.from_source)
        else:
            runner = open_backend(package, job.choice, watch.mark, job.use_cache)
        watch.mark("load")
    if job.row.mode == "plain":
        detector = as_detector(runner, package, job.choice)
    else:
        detector = warm_detector(runner, package, job.choice, _looking(memory, progress))
    watch.mark("prepare")

    def call(size: int) -> None:
        detector(pool[:size], job.threshold)

    if job.replay:
        replaying = functools.partial(progress, "replaying the traffic")
        return {"replay": sampling.replay(call, job.replay, sampling.REPLAY_LIMIT_S[job.quick], replaying)}
    first: dict[int, list[float]] = {size: [] for size in job.batches}
    first[job.batches[0]].append(sampling.timed_ms(call, job.batches[0]))
    watch.mark("first_result")
    if job.start_only:
        return {"cold": watch.cold().model_dump()}
    for size, calls in first.items():
        while len(calls) < sampling.FIRST_CALLS:
            calls.append(sampling.timed_ms(call, size))
        # Writing to the parent wakes it, which would disturb the next call unless calls are slow.
        if sum(calls) > 200:
            progress(f"making first calls at batch {size}")
    memory.look()

    budget, batches = sampling.QUICK if job.quick else sampling.FULL, []
    for done, size in enumerate(job.batches):
        alive = functools.partial(progress, f"timing batch {size}", done / len(job.batches))
        alive()
        samples = sampling.sample(call, [size], budget, alive)
        device = _device_samples(runner, size)
        batches.append(
            {"batch": size, "first_calls_ms": first[size], "samples_ms": samples, "device_samples_ms": device}
        )
    alive = functools.partial(progress, "timing sizes in rotation")
    alive()
    rounds = replace(budget, least=3, enough=30)
    rotation = sampling.sample(call, job.batches, rounds, alive)
    memory.look()

    items = inputs.items(package.manifest, job.images)
    inputs.write_results(job.results, detect_all(detector, items, job.batches, progress))
    return {
        "cold": watch.cold().model_dump(),
        "batches": batches,
        "rotation": rotation,
        "memory": memory.peak(),
        "notes": detector.notes,
        "cpu_operators": getattr(runner, "cpu_operators", dict)() if job.row.device == "cuda" else {},
    }


def _looking(memory: MemoryWatch, progress: Progress) -> Progress:
    def report(label: str, fraction: float | None = None) -> None:
        if fraction is not None:
            memory.look()
        progress(label, fraction)

    return report


def _device_samples(runner: Backend, size: int) -> list[float]:
    times = (runner.device_ms(size) for _ in range(_DEVICE_SAMPLES))
    return [round(time, 4) for time in times if time is not None]


def detect_all(
    detector: Detector, items: Sequence[Any], sizes: Sequence[int], progress: Progress
) -> Iterator[Result]:
    """Results for the items in order, over and over, until each item and each size has had its turn."""
    done, total, turns = 0, max(len(items), sum(sizes)), cycle(reversed(sizes))
    while done < total:
        progress("checking detections", done / total)
        size = next(turns)
        yield from detector([items[(done + slot) % len(items)] for slot in range(size)], WEAKEST)[
            : total - done
        ]
        done += size
