"""Running everything once, so that no caller is the first."""

import gc
import math
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack

import numpy as np

from toolkit.errors import WtkError
from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime import limits
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.detector import Detector
from toolkit.runtime.engines import ALL_EXACT
from toolkit.runtime.gpu.jpeg import sample_files
from toolkit.runtime.scheduling.lane import Lane
from toolkit.runtime.tasks import task_of
from toolkit.system.progress import Progress, prefixed


def further_lanes(first: Backends, manifest: Manifest, gpu: int, progress: Progress) -> Iterator[Lane]:
    """Warm. One stream leaves much of a GPU idle, above all in small batches."""
    for number, sizes in enumerate(first.at(0).twin_sizes(), 2):
        yield _lane(first, manifest, gpu, sizes, prefixed(progress, f"stream {number}"))


def _lane(first: Backends, manifest: Manifest, gpu: int, sizes: Sequence[int], progress: Progress) -> Lane:
    with ExitStack() as unowned:
        unowned.callback((twin := first.twin(gpu)).close)
        twin.prepare(sizes, progress)
        if lacks := [note for note in twin.notes if note not in first.notes]:
            raise WtkError(lacks[0])  # a batch must run alike on either
        for index, variant in enumerate(manifest.variants):
            backend, blank = twin.at(index), _blank(variant)
            for size in sizes:
                backend.run([blank] * size)
            for image in _frames(variant) if backend.resizes else ():
                backend.run([image])
        unowned.pop_all()
    return Lane(twin, frozenset(sizes))


def warm(detector: Detector, manifest: Manifest, batches: Sequence[int], progress: Progress) -> None:
    """Through the public calls, since a graph's first launch and Python's own paths are slow once too."""
    is_on_gpu, has_boxes = detector.device != "cpu", task_of(manifest.head).has_boxes
    with limits.unwatched():
        for variant in manifest.variants:
            blank = _blank(variant)
            _warm_batches(detector, blank, batches, progress)
            if is_on_gpu:
                # A stack takes a path of its own. At threshold 0 it has boxes, and what goes with them.
                detector(np.stack([blank] * batches[0]), 0)
                for image in _frames(variant) if has_boxes else ():
                    detector([image, *[blank] * (batches[0] - 1)])
    if is_on_gpu:
        _warm_threads(detector, manifest, has_boxes)
        gc.collect()  # or a full collection of all that loading made would hold up the first requests
    detector._scheduler.counts.clear()


def _warm_batches(detector: Detector, blank: np.ndarray, batches: Sequence[int], progress: Progress) -> None:
    for size in reversed(batches):
        progress(f"warming batch {size}")
        started = time.monotonic()
        # Over a long range, each size's calls have warmed most of what the next one uses.
        for _ in range(3 if size <= ALL_EXACT or detector.backend != "trt" else 1):
            detector([blank] * size)
            if detector.device == "cpu" and time.monotonic() - started > 1:
                break  # beside a call this slow, what is left to warm is nothing


def _warm_threads(detector: Detector, manifest: Manifest, has_boxes: bool) -> None:
    """A thread's first CUDA calls are slow. Those that run batches take turns, so each gets one."""
    image = sample_files()[1].content if detector.decode == "gpu" else _blank(manifest.variants[0])
    for _ in range(4):
        # The future keeps any error, as when max_pixels is very low.
        wait([detector.submit(image, 1, classes=[] if has_boxes else None)])


def _blank(variant: Variant) -> np.ndarray:
    spec = variant.input
    return np.full([side or 1 for side in spec.shape], 114 if spec.dtype == "uint8" else 0, spec.dtype)


def _frames(variant: Variant) -> list[np.ndarray]:
    """To be resized: a camera's, and one for an input size that shares its shape with a larger one."""
    if (canvas := variant.canvas) is None:
        return []
    scale = math.sqrt(1920 * 1080 / math.prod(canvas.size))
    frame = np.zeros((round(canvas.height * scale), round(canvas.width * scale), 3), np.uint8)
    return [frame, _blank(variant)[::-1]]
