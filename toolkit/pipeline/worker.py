"""What runs inside a sweep's process: `Detector.stream` at each setting, and each half of it alone."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import cycle, islice, product

import numpy as np

from toolkit.accuracy.matching import THRESHOLD
from toolkit.errors import BadInput
from toolkit.measure import sampling
from toolkit.measure.jobs import RowJob
from toolkit.pipeline.schema import Cell, DecodedOn, Pass, Sweep
from toolkit.runtime.detections import Selection
from toolkit.runtime.detector import Detector
from toolkit.runtime.gpu.jpeg import JpegDecoder
from toolkit.runtime.job import Job, Options
from toolkit.runtime.loading import open_detector
from toolkit.runtime.preparing import Preparer, prepare_input
from toolkit.runtime.scheduling.window import Results
from toolkit.runtime.tasks import task_of
from toolkit.system.progress import Progress

_PASSES, _PASS_S = {False: 3, True: 1}, {False: 1.0, True: 0.3}  # by --quick
_MIXED_BATCHES = 8


@dataclass(frozen=True, kw_only=True)
class SweepJob(RowJob):
    sweep: Sweep  # with nothing measured yet
    images: tuple[str, ...]
    quick: bool


def sweep_row(job: SweepJob, progress: Progress) -> Iterator[Sweep]:
    """Yields the sweep so far after each pass."""
    progress("loading")
    package = job.open()
    detector = open_detector(package, job.choice, "auto", progress, job.batches)
    detectors = {detector.decode: detector}
    if "cpu" not in detectors:
        detectors = {"cpu": open_detector(package, job.choice, "cpu", progress, job.batches), **detectors}
    # A list, as a folder's files are, and longer than any pass.
    files = job.images * (1_000_000 // len(job.images))
    pass_s, largest = _PASS_S[job.quick], job.batches[-1]
    # With several sizes, enough images that their shapes split batches as the folder's do.
    count = largest * (_MIXED_BATCHES if len(package.manifest.variants) > 1 else 1)
    pool = [prepare_input(image, package.manifest)[0] for image in islice(cycle(job.images), count)]
    budget = sampling.Effort(least=3, enough=3, most=10_000, settle_s=pass_s / 2, limit_s=pass_s)
    inference, decoding = {}, defaultdict[str, dict[int, float]](dict)
    for batch in job.batches:
        alive = functools.partial(progress, f"timing inference alone at batch {batch}")
        alive()
        starts = cycle(range(0, count - batch + 1, batch))
        samples = sampling.sample(functools.partial(_infer, detector, pool, starts), [batch], budget, alive)
        inference[batch] = round(1000 * batch * len(samples) / sum(samples), 3)
    for decode in detectors:
        decoder = JpegDecoder() if decode == "gpu" else None
        gpu_resizes = job.choice.device == "cuda" and task_of(package.manifest.head).has_boxes
        with closing(Preparer(package.manifest, gpu_resizes, decoder)) as preparer:
            for workers in job.sweep.workers:
                progress(f"timing {decode} decoding alone on {workers}")
                decoding[decode][workers] = round(_decoded_per_s(preparer, files, workers, pass_s), 3)
    found = {
        "notes": detector.notes,
        "inference_alone": inference,
        "decoding_alone": decoding["cpu"],
        "gpu_decoding_alone": decoding["gpu"],
    }

    # The whole grid, then again: a slow spell of the machine then costs a cell one pass, not all.
    turns = list(product(range(_PASSES[job.quick]), detectors, job.sweep.workers, job.batches))
    passes: dict[tuple[DecodedOn, int, int], list[Pass]] = defaultdict(list)
    for done, (_turn, decode, workers, batch) in enumerate(turns):
        alive = functools.partial(progress, f"timing workers {workers}, batch {batch}", done / len(turns))
        results = detectors[decode].stream(files, THRESHOLD, workers=workers, batch=batch)
        passes[decode, workers, batch].append(_time(results, batch, pass_s, alive))
        cells = tuple(
            Cell(decode=key[0], workers=key[1], batch=key[2], passes=each) for key, each in passes.items()
        )
        yield job.sweep.model_copy(update={**found, "cells": cells})


def _infer(detector: Detector, pool: Sequence[np.ndarray], starts: Iterator[int], batch: int) -> None:
    detector(pool[(start := next(starts)) : start + batch], THRESHOLD)


def _decoded_per_s(preparer: Preparer, files: Sequence[str], workers: int, pass_s: float) -> float:
    """Each thread takes one file at a time, as the detector's decoders do."""
    options = Options(Selection(THRESHOLD), 1, workers, is_streamed=True)
    turns, deadline = cycle(files), time.perf_counter() + pass_s
    lock = threading.Lock()

    def decode(_: int) -> float:
        started, images = time.perf_counter(), 0
        while not images or time.perf_counter() < deadline:
            with lock:
                file = next(turns)
            with suppress(BadInput):
                preparer.in_turn([Job(file, options)])
            images += 1
        return images / (time.perf_counter() - started)

    with ThreadPoolExecutor(workers) as pool:
        return sum(pool.map(decode, range(workers)))


def _time(results: Results, batch: int, pass_s: float, alive: Callable[[], None]) -> Pass:
    """Whole batches, from the end of the first: filling the pipeline is not its pace."""
    with closing(results):
        alive()
        list(islice(results, batch))
        started, waited, images = time.perf_counter(), results.waited_s, 0
        while (seconds := time.perf_counter() - started) < pass_s or images < 3 * batch:
            images += len(list(islice(results, batch)))
            if seconds > 2 * pass_s:
                alive()
        return Pass(images=images, seconds=round(seconds, 6), waited_s=round(results.waited_s - waited, 6))
