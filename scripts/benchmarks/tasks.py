"""YOLO11s 640 with masks, keypoints and rotated boxes: beside its box model, and beside Ultralytics."""

import functools
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from statistics import mean, median

import numpy as np

from benchmarks.replay import load_open
from benchmarks.shapes import SUFFIXES
from toolkit.records.formatting import number

HEADERS = [
    "YOLO11s 640, a call",
    "ms",
    "Over boxes",
    "GPU only, ms",
    "Slowest first call, ms",
    "Ultralytics, ms",
]
CLASSES = {"detect": 80, "segment": 80, "pose": 1, "obb": 15}  # as in their released weights
LIMITS = {"segment": 1.5, "pose": 1.15, "obb": 1.15}  # times the box model's call
OBJECTS, SIDE = 20, 640
_DENSE = "segment, with np.asarray(masks)"


def write_checkpoint(task, path):
    from benchmarks.untrained import photographs, save_checkpoint, untrained

    model = untrained(f"yolo11s{SUFFIXES[task]}.yaml", photographs(SIDE), task, CLASSES[task])
    save_checkpoint(model, path, SIDE, task)


def _ms(call):
    started = time.perf_counter()
    call()
    return 1000 * (time.perf_counter() - started)


def _in_turns(calls, rounds, length):
    """Each name's mean over its photographs' medians. Turns are short, so a slow spell meets every name."""
    samples = {}
    for _, (name, each) in product(range(rounds), calls.items()):
        for index, call in enumerate(each):
            samples.setdefault(name, {}).setdefault(index, []).extend(_ms(call) for _ in range(length))
    return {name: mean(map(median, each.values())) for name, each in samples.items()}


def own(job, progress):
    from benchmarks.untrained import photographs

    images, calls, thresholds, first, device = photographs(SIDE), {}, {}, {}, {}
    with ExitStack() as loaded:
        for task in CLASSES:
            progress(f"loading {task}")
            detector, backends = load_open(job[task])
            loaded.enter_context(detector)
            first[task] = max(_ms(functools.partial(detector, image)) for image in images)
            # For each photograph, the threshold that leaves this many objects.
            thresholds[task] = [float(each.scores[:OBJECTS][-1]) for each in detector(images, 0)]
            calls[task] = list(map(functools.partial, [detector] * len(images), images, thresholds[task]))
            device[task] = median(backends.at(0).device_ms(1) for _ in range(100))
        calls[_DENSE] = [lambda call=call: np.asarray(call()[0].masks) for call in calls["segment"]]
        results = {task: [call()[0] for call in calls[task]] for task in CLASSES}
        sides = np.concatenate([each.boxes[:, 2:] - each.boxes[:, :2] for each in results["segment"]])
        yield {"objects": {task: mean(map(len, each)) for task, each in results.items()}}
        yield {"thresholds": thresholds, "mask_box_side": float(np.sqrt(sides.prod(1).mean()))}
        yield {"first_ms": first, "device_ms": device, "ms": _in_turns(calls, 10, 20)}
    yield {"ultralytics_ms": _ultralytics(job, images, thresholds, progress)}


def _ultralytics(job, images, thresholds, progress):
    """Its results are brought to the host too. Its masks are dense, and on its canvas."""
    from ultralytics import YOLO

    def predict(model, image, threshold):
        return model.predict(image, conf=threshold, max_det=OBJECTS, quantize=16, device=0, verbose=False)[
            0
        ].cpu()

    bgr, calls = np.ascontiguousarray(images[..., ::-1]), {}
    for task in CLASSES:
        progress(f"running {task} in Ultralytics")
        model = YOLO(Path(job[task]).with_suffix(".pt"))
        calls[task] = [
            functools.partial(predict, model, *pair) for pair in zip(bgr, thresholds[task], strict=True)
        ]
        calls[task][0]()
    return _in_turns(calls, 3, 5)


def rows(found):
    for name, ms in found.get("ms", {}).items():
        others = (found.get(key, {}).get(name) for key in ("device_ms", "first_ms", "ultralytics_ms"))
        yield [name, number(ms), f"{ms / found['ms']['detect']:.2f}", *map(number, others)]


def targets(found):
    """Each as its name, what was measured, the target, and whether it is met."""
    for failure in found.get("failures", ()):
        yield "Masks, keypoints and rotated boxes", failure, "runs", False
    for task, limit in LIMITS.items() if "ms" in found else ():
        ratio, objects = found["ms"][task] / found["ms"]["detect"], found["objects"][task]
        yield (
            f"YOLO11s {task} with {objects:.0f} objects, over its box model",
            f"{ratio:.2f}",
            str(limit),
            ratio <= limit,
        )
