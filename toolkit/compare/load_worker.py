"""The worker that puts `toolkit.load` under arrivals: requests, or cameras."""

import functools
import gc
import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from toolkit.analysis.cameras import is_held_too_long
from toolkit.analysis.loads import holds
from toolkit.compare.protocol import Length
from toolkit.errors import BadInput
from toolkit.images.decoding import read_image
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


def measure_load(job: LoadJob, progress: Progress) -> tuple[Load, ...]:
    progress("loading")
    sent, rate = job.arrivals.input, job.arrivals.rate
    if isinstance(sent, Clip):
        return _measure_cameras(job, sent, progress)
    items = requests_of(sent, job.images, job.pool)
    with open_detector(job.open(), job.choice, "cpu" if sent == "array" else "auto", progress) as detector:

        def run(each: float) -> Load:
            return run_trial(detector, items, each, _seconds(job.length, each), job.threshold, progress)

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
        alone = cameras.capacity(detector, footage)

        def run(count: int) -> Load:
            alive = functools.partial(progress, f"playing {counted(count, 'camera')}")
            gc.collect()
            seconds = _seconds(job.length, count * clip.fps)
            return cameras.run_trial(detector, footage, count, seconds, job.threshold, alone, alive)

        if job.arrivals.rate:
            return (run(round(job.arrivals.rate / clip.fps)),)
        guess = min(alone.decoding_per_s, alone.model_per_s) / clip.fps
        guess = 1 if is_held_too_long(clip, job.limit_ms) else guess
        return tuple(cameras.search(run, lambda load: holds(load, job.limit_ms), guess))


def run_trial(
    detector: Detector,
    items: Sequence[object],
    rate: float,
    seconds: float,
    threshold: float,
    progress: Progress,
) -> Load:
    alive = functools.partial(progress, f"sending {rate:,g} requests a second")
    submit = functools.partial(detector.submit, threshold=threshold)
    alive()
    for future in [submit(item) for item in items[: detector.max_batch]]:  # type: ignore[arg-type]
        future.result()  # the first request starts the threads
    gc.collect()  # or this process's own earlier work would be collected during the trial
    before = Counter(detector.stats().batches)
    trial = arrivals.send(submit, items, rate, seconds, alive)
    return arrivals.summarise(trial, Counter(detector.stats().batches) - before)


def requests_of(sent: Sent, images: Sequence[str], pool: Path) -> list[object]:
    """In memory, as a server has them."""
    if sent == "array":
        saved = inputs.Pool(pool)
        return [saved.take(1)[0] for _ in range(inputs.TURNS)]
    files = [Path(image).read_bytes() for image in images[: inputs.TIMED_IMAGES]]
    return [
        _as_jpeg(image) if sent == "jpeg" and not file.startswith(b"\xff\xd8") else file
        for image, file in zip(images, files, strict=False)
    ]


def _as_jpeg(image: str) -> bytes:
    Image.fromarray(read_image(image)).save(content := io.BytesIO(), "JPEG", quality=90)
    return content.getvalue()
