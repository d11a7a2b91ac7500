"""Many threads sending JPEG files in every way, some damaged, to a trained model. Every result is checked."""

import io
import logging
import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import toolkit
from benchmarks.memory import memory_mb
from toolkit.accuracy.matching import match_results
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.runtime.gpu.cuda import probe
from toolkit.soak.sensors import Sensors

THREADS, FILES, ROUNDS = 16, 200_000, 5
_THRESHOLD, _AT_ONCE = 0.25, 20


def _files(images):
    """Whole ones of mixed sizes; and damaged ones, which are cut short or have lost their middle."""
    whole, damaged = [], []
    for index, path in enumerate(find_images(images)):
        image = Image.fromarray(read_image(path))
        for scale in (0.4, 1, 1.3 + index % 4 / 2):
            image.resize([round(side * scale) for side in image.size]).save(
                file := io.BytesIO(), "JPEG", quality=85
            )
            whole.append(content := file.getvalue())
        damaged.append(content[: len(content) // 3] + content[-500:] * (index % 2))
    return whole, damaged


def _called(detector, files):
    try:
        return detector(files, _THRESHOLD)
    except toolkit.BadInput:
        return [None] * len(files)


def _submitted(detector, files):
    futures = [detector.submit(file, _THRESHOLD) for file in files]
    return [None if isinstance(each.exception(), toolkit.BadInput) else each.result() for each in futures]


def _streamed(detector, files):
    return [None if found.error else found for found in detector.stream(files, _THRESHOLD)]


def _called_singly(detector, files):
    return [_called(detector, [file])[0] for file in files]


def _bytes(found):
    return None if found is None else found.boxes.tobytes() + found.scores.tobytes() + found.labels.tobytes()


def run(job, progress):
    """A right result is, to the bit, what the idle detector gives for that file at some batch size."""
    logging.getLogger("toolkit").setLevel(logging.ERROR)
    detector = toolkit.load(job["yolox"], "trt", precision="fp16", decode="gpu")
    whole, damaged = _files(Path(job["images"]))
    files, sizes = whole + damaged, range(1, detector.max_batch + 1)
    right = [
        {_bytes(found) for size in sizes for found in _called(detector, [file] * size)} for file in files
    ]
    by_pillow = detector([np.asarray(Image.open(io.BytesIO(file))) for file in whole], _THRESHOLD)
    matched = match_results(by_pillow, detector(whole, _THRESHOLD)).matched

    def client(seed):
        random, counts = np.random.default_rng(seed), Counter()
        for turn in range(FILES // (ROUNDS * THREADS * _AT_ONCE)):
            is_damaged = random.random(_AT_ONCE) < 0.01
            picks = np.where(
                is_damaged,
                *(random.integers(*ends, _AT_ONCE) for ends in ((len(whole), len(files)), (0, len(whole)))),
            )
            way = (_submitted, _streamed, _submitted, _streamed, _called_singly)[(seed + turn) % 5]
            for at, found in zip(picks, way(detector, [files[at] for at in picks]), strict=True):
                counts.update(files=1, wrong=_bytes(found) not in right[at], with_boxes=bool(found))
        return counts

    sensors, readings, total = Sensors(probe()[0].uuid), [], Counter()
    sensors.follow(os.getpid())
    with ThreadPoolExecutor(THREADS) as pool:
        for done in range(ROUNDS):
            progress("sending files", done / ROUNDS)
            total = sum(pool.map(client, range(done * THREADS, (done + 1) * THREADS)), total)
            readings.append(sensors.read())
    counts = {name: total[name] for name in ("files", "with_boxes", "wrong")}
    yield {**counts, "matched": matched, "memory_mb": memory_mb(readings)}


def targets(found):
    """Each as its name, what was measured, the target, and whether it is met."""
    for failure in found.get("failures", ()):
        yield "Endurance", failure, "runs", False
    if "files" not in found:
        return
    name = f"Wrong results among {found['files']:,} JPEGs, of which {found['with_boxes']:,} have boxes"
    yield name, str(found["wrong"]), "none", found["with_boxes"] and not found["wrong"]
    matched = found["matched"]
    yield "Boxes that match those from Pillow's decoding", f"{matched:.1%}", "95%", matched >= 0.95
    for where, readings in found["memory_mb"].items():
        growth, listed = readings[-1] - readings[0], "; ".join(f"{each:,.0f}" for each in readings)
        yield f"MB of {where} memory after each fifth", listed, "flat", growth < 1
