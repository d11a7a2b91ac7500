"""The worker that puts `toolkit.load` under arrivals: requests, or cameras."""

import functools
import gc
import io
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from toolkit.analysis.cameras import is_held_too_long
from toolkit.analysis.loads import holds
from toolkit.compare.protocol import Length
from toolkit.errors import BadInput
from toolkit.images.decoding import read_image
from toolkit.images.tiling import Tiling, tile_options
from toolkit.measure import arrivals, cameras, inputs
from toolkit.measure.footage import read_footage
from toolkit.measure.jobs import RowJob
from toolkit.package.literals import Sent
from toolkit.records.formatting import counted
from toolkit.records.schema import Arrivals, Clip, Load
from toolkit.runtime.detector import Detector
from toolkit.runtime.loading import open_detector
from toolkit.system.progress import Progress

MOST_REQUESTS = 1_000_000
_LARGE_ARRAYS = 8


@dataclass(frozen=True, kw_only=True)
class LoadJob(RowJob):
    arrivals: Arrivals
    limit_ms: float | None
    capacity: float  # images a second in warm calls
    pool: Path
    images: tuple[str, ...]
    threshold: float
    length: Length
    clip: Path | None
    tiling: Tiling | None


def measure_load(job: LoadJob, progress: Progress) -> tuple[Load, ...]:
    progress("loading")
    sent, rate = job.arrivals.input, job.arrivals.rate
    if isinstance(sent, Clip):
        return _measure_cameras(job, sent, progress)
    items = _requests(sent, job)
    with open_detector(job.open(), job.choice, "cpu" if sent == "array" else "auto", progress) as detector:

        def run(each: float) -> Load:
            seconds = _seconds(job.length, each)
            return run_trial(detector, items, each, seconds, job.threshold, progress, job.tiling)

        if rate:
            return (run(rate),)
        return tuple(arrivals.search(run, lambda load: holds(load, job.limit_ms), job.capacity))


def _seconds(length: Length, rate: float) -> float:
    return min(max(length.least_s, length.requests / rate), length.most_s, MOST_REQUESTS / rate)


def _measure_cameras(job: LoadJob, clip: Clip, progress: Progress) -> tuple[Load, ...]:
    if job.clip is None or (footage := read_footage(job.clip, clip.fps)).clip != clip:
        raise BadInput(f"{clip.name} has changed during this run. Run it again.")
    with open_detector(job.open(), job.choice, "cpu", progress) as detector:
        progress("decoding the clip alone")
        alone = cameras.capacity(detector, footage, job.tiling)

        def run(count: int) -> Load:
            alive = functools.partial(progress, f"playing {counted(count, 'camera')}")
            gc.collect()
            seconds = _seconds(job.length, count * clip.fps)
            return cameras.run_trial(
                detector, footage, count, seconds, job.threshold, alone, alive, job.tiling
            )

        if job.arrivals.rate:
            return (run(round(job.arrivals.rate / clip.fps)),)
        guess = min(alone.decoding_per_s, alone.model_per_s) / clip.fps
        guess = 1 if is_held_too_long(clip, job.limit_ms) else guess
        return tuple(cameras.search(run, lambda load: holds(load, job.limit_ms), guess))


def run_trial(
    detector: Detector,
    items: Sequence[Any],
    rate: float,
    seconds: float,
    threshold: float,
    progress: Progress,
    tiling: Tiling | None = None,
) -> Load:
    alive = functools.partial(progress, f"sending {rate:,g} requests a second")
    options = {"threshold": threshold, **tile_options(tiling)}
    submit: Callable[[Any], Future[Any]] = functools.partial(detector.submit, **options)
    alive()
    for future in [submit(item) for item in items[: detector.max_batch]]:
        future.result()  # the first request starts the threads
    gc.collect()  # or this process's own earlier work would be collected during the trial
    before = Counter(detector.stats().batches)
    trial = arrivals.send(submit, items, rate, seconds, alive)
    return arrivals.summarise(trial, Counter(detector.stats().batches) - before)


def _requests(sent: Sent, job: LoadJob) -> list[object]:
    """In memory, as a server has them."""
    images = job.images
    if sent == "array" and job.tiling:
        return list(map(read_image, images[:_LARGE_ARRAYS]))
    if sent == "array":
        saved = inputs.InputPool(job.pool)
        return [saved.take(1)[0] for _ in range(inputs.TURNS)]
    files = [Path(image).read_bytes() for image in images[: inputs.TIMED_IMAGES]]
    return [
        _as_jpeg(image) if sent == "jpeg" and not file.startswith(b"\xff\xd8") else file
        for image, file in zip(images, files, strict=False)
    ]


def _as_jpeg(image: str) -> bytes:
    Image.fromarray(read_image(image)).save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()
