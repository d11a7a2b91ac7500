"""What runs inside a row's own process. It collects samples, and leaves all judgement to others."""

import functools
import importlib
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.accuracy.matching import WEAKEST, Result
from toolkit.compare.baselines import open_plain
from toolkit.compare.given.ports import GivenEngine
from toolkit.compare.gpu_time import gpu_time
from toolkit.compare.protocol import Protocol
from toolkit.errors import summarise
from toolkit.images.tiling import tile_options
from toolkit.measure import inputs, sampling
from toolkit.measure.jobs import RowJob
from toolkit.measure.stopwatch import Stopwatch
from toolkit.measure.telemetry import MemoryWatch
from toolkit.package.folder import Package
from toolkit.package.manifest import Cold
from toolkit.records import statistics
from toolkit.records.schema import BatchTimes, GpuTime, Replay, Row, SizeTimes, Tiles, Uneven
from toolkit.runtime import limits
from toolkit.runtime.backends.interface import Backend
from toolkit.runtime.backends.trt import TrtBackend
from toolkit.runtime.detector import Detector
from toolkit.runtime.loading import as_detector, open_backend, start_decoder, warm_detector
from toolkit.system.progress import Progress

UNEVEN = 1.5  # the slowest image's time over the fastest's
_DEVICE_SAMPLES = 20
_TIMED_FILES = 20  # with tiles

FirstCalls = dict[int, list[float]]  # ms, by batch size


@dataclass(frozen=True, kw_only=True)
class CompareJob(RowJob):
    pool: Path
    images: tuple[str, ...]
    results: Path
    threshold: float
    protocol: Protocol
    given: GivenEngine | None = None
    part: Package | None = None  # what runs, for a row that is measured in part
    from_source: bool = False  # PyTorch's plain mode runs the user's own model, not the package's copy
    use_cache: bool = True
    weakest: float = WEAKEST  # results are kept down to this score
    gpu_uuid: str | None = None
    gpu_used_mb: int | None = None  # before the worker started
    traffic: tuple[int, ...] = ()
    tiles: Tiles | None = None

    @property
    def tile_options(self) -> dict[str, Any]:
        return tile_options(self.tiles.tiling if self.tiles else None)


class Started:
    """A detector in this fresh process, loaded under the stopwatch."""

    def __init__(self, job: CompareJob, progress: Progress) -> None:
        self.watch, self._job = Stopwatch(), job
        self.pool = inputs.InputPool(job.pool)
        timed = job.images[:_TIMED_FILES] if job.tiles else ()
        self.files = cycle([Path(each).read_bytes() for each in timed])
        self.watch.mark("reading inputs")
        progress("loading")
        whole = job.open()
        self.package = job.part or whole
        importlib.import_module(f"toolkit.runtime.backends.{job.row.backend}")
        self.watch.mark("imports")
        self.memory = MemoryWatch(job.gpu_uuid, job.gpu_used_mb)
        self.memory.look()
        self.watch.mark("looking at the GPU")
        with self.memory.polling():
            if job.given:
                from toolkit.compare.given.backend import open_given

                self.runner = open_given(job.given, whole.manifest, job.choice, job.batches, self.watch.mark)
            elif job.row.mode == "plain":
                self.runner = open_plain(self.package, job.choice, self.watch.mark, job.from_source)
            else:
                self.runner = open_backend(self.package, job.choice, self.watch.mark, job.use_cache)
            self.watch.mark("load")
        if job.row.mode != "tuned":
            self.detector = as_detector(self.runner, self.package, job.choice)
        else:
            told, batches = _looking(self.memory, progress), job.batches if job.part else ()
            decodes_files = job.tiles and job.row.device == "cuda"
            decoder, notes = start_decoder(job.choice.gpu, "auto") if decodes_files else (None, [])
            self.detector = warm_detector(
                self.runner, self.package, job.choice, told, batches, decoder, notes, has_twins=not job.part
            )
        self.watch.mark("prepare")

    def call(self, size: int, variant: int | None = None) -> None:
        """With tiles, it takes the next file."""
        job = self._job
        if job.tiles:
            self.detector(next(self.files), job.threshold, **job.tile_options)
        else:
            self.detector(self.pool.take(size, variant), job.threshold)

    def first_call(self) -> float:
        took_ms = sampling.timed_ms(functools.partial(self.call, variant=0), self._job.batches[0])
        self.watch.mark("first_result")
        return took_ms

    def stream_rate(self, images: Sequence[np.ndarray | bytes]) -> float:
        """Images a second."""
        stream = functools.partial(
            self.detector.stream, images, self._job.threshold, **self._job.tile_options
        )
        took_ms = sampling.timed_ms(lambda _: deque(stream(), 0), 0)
        return round(1000 * len(images) / took_ms, 4)


def measure_start(job: CompareJob, progress: Progress) -> Cold:
    started = Started(job, progress)
    started.first_call()
    return started.watch.cold()


def measure_traffic(job: CompareJob, progress: Progress) -> Replay:
    call, alive = Started(job, progress).call, functools.partial(progress, "replaying the traffic")
    samples = sampling.replay(call, job.traffic, job.protocol.replay_s, alive)
    return statistics.replay(job.traffic, samples)


def measure_row(job: CompareJob, progress: Progress) -> Row:
    """The detections go to `job.results`, for the parent to judge."""
    started = Started(job, progress)
    first, sizes = _first_calls(started, job, progress), started.detector.sizes
    started.memory.look()

    protocol, call = job.protocol, started.call
    alive, each_size = functools.partial(progress, "timing warm calls"), []
    alive()
    for at, own in enumerate(first if len(first) > 1 else ()):
        patterns = [([size], protocol.each_size) for size in job.batches]
        warm = sampling.sample_each(functools.partial(call, variant=at), patterns, alive)
        each_size.append(_batch_times(own, warm, started.runner.at(at)))
    # On the images' mix of the input sizes. With several batch sizes, the last pattern has them in turn.
    patterns = [([size], protocol.warm) for size in job.batches]
    if len(job.batches) > 1:
        patterns.append((list(job.batches), protocol.mixed(len(job.batches))))
    warm = sampling.sample_each(call, patterns, alive)
    batches, mixed = _batch_times(first[0], warm, None if each_size else started.runner.at(0)), warm[-1]
    started.memory.look()
    uneven = _uneven(started, job, progress)
    streamed = _streamed(started, job, batches[-1], progress) if job.row.mode == "tuned" else None

    items = inputs.items(started.package.manifest, job.images)
    with limits.unwatched():
        inputs.write_results(
            job.results, detect_all(started.detector, items, job.batches, job.weakest, progress)
        )
    profiled, notes = _gpu_time(started, job, (each_size or [batches])[started.pool.busiest], progress)
    return Row(
        **dict(job.row),
        status="ok",
        notes=(*started.detector.notes, *notes),
        gpu_time=profiled,
        cold=started.watch.cold(),
        gpu_memory=started.memory.peak(),
        batches=batches,
        sizes=tuple(SizeTimes(size=sizes[at], batches=times) for at, times in enumerate(each_size)),
        rotation=statistics.rotation(job.batches, mixed),
        stream_images_per_s=streamed,
        uneven=uneven,
        non_finite=_non_finite(started),
        cpu_operators=started.runner.cpu_operators() if job.row.device == "cuda" else {},
    )


def _first_calls(started: Started, job: CompareJob, progress: Progress) -> list[FirstCalls]:
    """For each input size."""
    first: list[FirstCalls] = [{size: [] for size in job.batches} for _ in started.pool.inputs]
    first[0][job.batches[0]].append(started.first_call())
    for variant, by_batch in enumerate(first):
        for size, calls in by_batch.items():
            while len(calls) < sampling.FIRST_CALLS:
                calls.append(sampling.timed_ms(functools.partial(started.call, variant=variant), size))
            # Writing to the parent wakes it, which would disturb the next call unless calls are slow.
            if sum(calls) > 200:
                progress(f"making first calls at batch {size}")
    return first


def _batch_times(
    first: FirstCalls, warm: Sequence[Sequence[float]], runner: Backend | None
) -> tuple[BatchTimes, ...]:
    """With a `runner`, the GPU's own times too."""
    return tuple(
        statistics.batch_times(size, calls, samples, _device_samples(runner, size) if runner else [])
        for (size, calls), samples in zip(first.items(), warm, strict=False)
    )


def _streamed(started: Started, job: CompareJob, largest: BatchTimes, progress: Progress) -> float | None:
    """Images a second through `stream`, on the inputs of the timed calls."""
    if not job.protocol.stream_s:
        return None
    progress("timing stream")
    count = math.ceil(1000 * job.protocol.stream_s / largest.p50_ms)
    return started.stream_rate([image for _ in range(count) for image in started.pool.take(largest.batch)])


def _gpu_time(
    started: Started, job: CompareJob, timed: Sequence[BatchTimes], progress: Progress
) -> tuple[tuple[GpuTime, ...], tuple[str, ...]]:
    """At the busiest input size. If the profiler fails, a note says so, and the row stands."""
    runner, sizes = started.runner.at(started.pool.busiest), started.detector.sizes
    if job.part or not isinstance(runner, TrtBackend):
        return (), ()
    progress("profiling the layers")
    size = sizes[started.pool.busiest] if sizes else None
    try:
        profiled = [
            gpu_time(*runner.profile(each.batch), each.device_p50_ms, each.batch, size)
            for each in timed
            if each.device_p50_ms and each.batch in runner.exact_sizes
        ]
    except Exception as error:
        return (), (f"Its layers could not be profiled: {summarise(error)}.",)
    return tuple(profiled), ()


def _non_finite(started: Started) -> float:
    pool = started.pool
    images = [(at, image) for at, each in enumerate(pool.inputs) for image in each[: len(pool.places[at])]]
    return sum(started.runner.at(at).gives_non_finite(image) for at, image in images) / len(images)


def _uneven(started: Started, job: CompareJob, progress: Progress) -> Uneven | None:
    pool, size = started.pool, job.batches[0]
    images, places = pool.inputs[pool.busiest], pool.places[pool.busiest]
    if started.package.manifest.nms_iou is None:  # nothing else depends on what is in the picture
        return None
    alive = functools.partial(progress, "timing each image")
    extremes = sampling.extremes(
        lambda at: started.detector([images[at]] * size, job.threshold),
        len(places),
        job.protocol.each_image_s,
        alive,
    )
    (fast, fastest_ms), (slow, slowest_ms) = extremes
    if slowest_ms < UNEVEN * fastest_ms:
        return None
    fastest, slowest = (
        Path(job.images[places[at]]).name.encode(errors="replace").decode() for at in (fast, slow)
    )
    return Uneven(batch=size, fastest=fastest, fastest_ms=fastest_ms, slowest=slowest, slowest_ms=slowest_ms)


def _looking(memory: MemoryWatch, progress: Progress) -> Progress:
    def report(label: str, fraction: float | None = None) -> None:
        if fraction is not None:
            memory.look()
        progress(label, fraction)

    return report


def _device_samples(runner: Backend, size: int) -> list[float]:
    times = (runner.device_ms(size) for _ in range(_DEVICE_SAMPLES))
    return [each for each in times if each is not None]


def detect_all(
    detector: Detector,
    items: Sequence[str | np.ndarray],
    sizes: Sequence[int],
    weakest: float,
    progress: Progress,
    **options: Any,
) -> Iterator[Result]:
    """Results for the items in order, over and over, until each item and each size has had its turn."""
    done, total, turns = 0, max(len(items), sum(sizes)), cycle(reversed(sizes))
    while done < total:
        progress("checking detections", done / total)
        size = next(turns)
        batch = [items[(done + slot) % len(items)] for slot in range(size)]
        yield from detector(batch, weakest, **options)[: total - done]
        done += size
