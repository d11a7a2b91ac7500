"""What the picture and the threshold cost: on photographs, and on a crowd of 1,000 objects."""

import time
from statistics import mean, median

import numpy as np

from benchmarks import discs
from benchmarks.replay import load_open
from toolkit.images.finding import find_images
from toolkit.images.fitting import read_fitted
from toolkit.package.folder import open_package
from toolkit.records.formatting import number

HEADERS = ["At batch 1", "GPU only, ms", "A call, ms"]
OBJECTS = 1000
# The slower of two cases over the faster.
LIMITS = {
    ("slowest photograph at 0.25", "fastest photograph at 0.25"): 1.2,
    ("slowest photograph at 0.001", "fastest photograph at 0.001"): 2,
    ("1,000 boxes", "no box"): 1.5,
    ("1,000 discs", "no disc"): 1.5,
}


def times(detector, backends, cases, rounds=10):
    """For each batch and threshold, the GPU's median and the call's. They take turns, for the host's sake."""
    samples = [([], []) for _ in cases]
    for _ in range(rounds):
        for (batch, threshold), (device, calls) in zip(cases, samples, strict=True):
            for _ in range(3):
                started = time.perf_counter()
                detector(batch, threshold)
                calls.append(1000 * (time.perf_counter() - started))
            device.extend(backends.at(0).device_ms(len(batch)) for _ in range(3))
    return [(median(device), median(calls)) for device, calls in samples]


def photographs(job, progress):
    canvas = open_package(job["yolo"]).manifest.variants[0].canvas
    images = np.stack([read_fitted(path, [canvas])[0] for path in find_images(job["images"])])
    detector, backends = load_open(job["yolo"])
    with detector:
        for size in 1, 8:
            progress(f"timing batch {size}")
            batches = [(images[at : at + size], 0.25) for at in range(0, len(images) - size + 1, size)]
            yield {
                f"device_ms at batch {size}": mean(device for device, _ in times(detector, backends, batches))
            }
        for threshold in 0.25, 0.001:
            each = times(detector, backends, [(image[None], threshold) for image in images])
            for name, pick in ("slowest", max), ("fastest", min):
                yield {f"{name} photograph at {threshold}": list(map(pick, zip(*each, strict=True)))}
        # The untrained model finds no objects, so a photograph with about as many boxes stands in.
        counts = list(map(len, detector(images, 0.25)))
        at = counts.index(min(count for count in counts if count >= OBJECTS))
        cases = [(images[at : at + 1], 0.25), (images[[counts.index(min(counts))]], 0.25)]
        crowded, empty = times(detector, backends, cases, 50)
        yield {"1,000 boxes": crowded, "no box": empty, "boxes found": [counts[at], min(counts)]}


def crowd(job, progress):
    pictures = [np.asarray(discs.picture(discs.SIDE, count, 1000)[0])[None] for count in (OBJECTS, 0)]
    detector, backends = load_open(job["discs"])
    with detector:
        crowded, empty = times(detector, backends, [(each, 0.25) for each in pictures], 50)
        yield {"1,000 discs": crowded, "no disc": empty, "discs found": len(detector(pictures[0], 0.25)[0])}


def rows(found):
    return [[name, *map(number, found[name])] for pair in LIMITS for name in pair if name in found]


def targets(found):
    """Each as its name, what was measured, the target, and whether it is met."""
    for failure in found.get("failures", ()):
        yield "Crowds", failure, "runs", False
    for (slow, fast), limit in LIMITS.items():
        if slow not in found or fast not in found:
            continue
        for what, one, other in zip(("GPU", "call"), found[slow], found[fast], strict=True):
            yield f"{slow} over {fast}, {what}", f"{one / other:.2f}", str(limit), one / other <= limit
