"""What runs inside a sweep's process: `Detector.stream` at each setting, and each half of it alone."""

import functools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import cycle, islice, product

from toolkit.accuracy.matching import THRESHOLD
from toolkit.measure import sampling
from toolkit.measure.jobs import RowJob, open_tuned
from toolkit.pipeline.schema import Cell, Pass, Sweep
from toolkit.runtime.detections import unread
from toolkit.runtime.detector import prepare_input
from toolkit.runtime.streaming import Prepared, Results, Started
from toolkit.system.progress import Progress
from toolkit.system.threads import THREAD_NAME

_PASSES, _PASS_S = {False: 3, True: 1}, {False: 1.0, True: 0.3}  # by --quick


@dataclass(frozen=True, kw_only=True)
class SweepJob(RowJob):
    sweep: Sweep  # with nothing measured yet
    images: tuple[str, ...]
    quick: bool


def sweep_row(job: SweepJob, progress: Progress) -> Iterator[Sweep]:
    """Yields the sweep so far after each pass."""
    detector, _ = open_tuned(job, progress)
    prepare = functools.partial(prepare_input, manifest=job.open().manifest)
    pass_s, largest = _PASS_S[job.quick], job.batches[-1]
    pool = [prepare(image)[0] for image in islice(cycle(job.images), largest)]
    budget = sampling.Budget(least=3, enough=3, most=10_000, settle_s=pass_s / 2, limit_s=pass_s)
    inference, decoding = {}, {}
    for batch in job.batches:
        alive = functools.partial(progress, f"timing inference alone at batch {batch}")
        alive()
        samples = sampling.sample(lambda size: detector(pool[:size], THRESHOLD), [batch], budget, alive)
        inference[batch] = round(1000 * batch * len(samples) / sum(samples), 3)
    for workers in job.sweep.workers:
        alive = functools.partial(progress, f"timing decoding alone on {workers}")
        results = Results(cycle(job.images), prepare, _no_inference, workers, largest)
        decoding[workers] = round(_time(results, largest, pass_s, alive).images_per_s, 3)
    found = {"notes": detector.notes, "inference_alone": inference, "decoding_alone": decoding}

    # The whole grid, then again: a slow spell of the machine then costs a cell one pass, not all.
    turns = list(product(range(_PASSES[job.quick]), job.sweep.workers, job.batches))
    passes: dict[tuple[int, int], list[Pass]] = defaultdict(list)
    for done, (_turn, workers, batch) in enumerate(turns):
        alive = functools.partial(progress, f"timing workers {workers}, batch {batch}", done / len(turns))
        results = detector.stream(cycle(job.images), THRESHOLD, workers=workers, batch=batch)
        passes[workers, batch].append(_time(results, batch, pass_s, alive))
        cells = tuple(Cell(workers=key[0], batch=key[1], passes=each) for key, each in passes.items())
        yield job.sweep.model_copy(update={**found, "cells": cells})


def _no_inference(prepared: Sequence[Prepared]) -> Started:
    return Started(lambda: [unread("not run")] * len(prepared))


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
        timed = Pass(images=images, seconds=round(seconds, 6), waited_s=round(results.waited_s - waited, 6))
    # Decoders finish the image that they hold, which must not slow the next pass.
    for thread in threading.enumerate():
        if thread.name.startswith(THREAD_NAME):
            thread.join()
    return timed
