"""From files, video and GPU memory to boxes: what runs in the measuring processes."""

import functools
import io
import os
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import toolkit
from benchmarks import media_peers
from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.measure import sampling
from toolkit.package.folder import open_package
from toolkit.runtime.gpu.cuda import probe
from toolkit.runtime.preparing import prepare_input
from toolkit.soak.sensors import Sensors
from toolkit.system.threads import cores

CLIP_FRAMES = 900


def _enlarged(photographs):
    return (Image.fromarray(read_image(path)).resize((1920, 1080)) for path in find_images(photographs))


def as_1080p(photographs, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(_enlarged(photographs)):
        image.save(folder / f"{index}.jpg", quality=90)
    return folder


def make_inputs(photographs, folder):
    """The photographs at 1080p, as JPEG files and as an H.264 clip that pans across each."""
    import av

    if (folder / "clip.mp4").exists():
        return
    as_1080p(photographs, folder / "1080p")
    large = list(_enlarged(photographs))
    with av.open(folder / "draft.mp4", "w") as container:
        stream = container.add_stream("h264", 30, {"preset": "veryfast"}, width=1920, height=1080)
        for index in range(CLIP_FRAMES):
            pixels = np.roll(large[index // 30 % len(large)], index % 30 * 8, 1)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    (folder / "draft.mp4").rename(folder / "clip.mp4")


def rate(run, items, count, passes=3):
    """The median pass's items a second, and the cores that it kept busy. `run` gives an iterable."""
    many, figures = list(islice(cycle(items), count)), []
    deque(run(many[: 2 * len(items)]), 0)
    for _ in range(passes):
        started, used = time.perf_counter(), time.process_time()
        deque(run(many), 0)
        seconds = time.perf_counter() - started
        figures.append((count / seconds, (time.process_time() - used) / seconds))
    return sorted(figures)[passes // 2]


def _each_ms(call, count):
    rounds = [[sampling.timed_ms(call, index) for index in range(count)] for _ in range(9)]
    return np.median(rounds, 0)


def _sets(job):
    return {"files": find_images(Path(job["images"])), "1080p": find_images(Path(job["inputs"], "1080p"))}


def own(job, progress):
    detector, sets = toolkit.load(job["folder"], "trt", precision="fp16", decode="gpu"), _sets(job)
    manifest = open_package(Path(job["folder"])).manifest
    arrays = [prepare_input(path, manifest)[0] for path in sets["files"]]
    for threshold in (0.5, 0.001):
        times = _each_ms(lambda at, threshold=threshold: detector([arrays[at]], threshold), len(arrays))
        yield {f"pictures {threshold}": (times.min(), times.max())}
    contents = [path.read_bytes() for path in sets["files"]]
    yield {"bytes_ms": median(_each_ms(lambda at: detector(contents[at]), len(contents)))}
    for name, items in {"arrays": arrays, **sets}.items():
        yield {name: rate(detector.stream, items, 4000)}
    for name, paths in sets.items():
        yield {f"{name} on 3": rate(functools.partial(detector.stream, workers=3), paths, 4000)}
    yield {"on_gpu": _on_gpu(detector, arrays)}
    with toolkit.load(job["folder"], "trt", precision="fp16", decode="cpu") as on_cpu:
        for name, paths in sets.items():
            yield {f"{name} on cpu": rate(functools.partial(on_cpu.stream, workers=cores()), paths, 2000)}
            yield {f"{name} by opencv": rate(media_peers.opencv_pool, paths, 2000)}
    clip = Path(job["inputs"], "clip.mp4")
    for clips in (1, 4):
        ours = _clips_rate(lambda: sum(1 for _ in detector.stream(toolkit.frames(clip, decode="gpu"))), clips)
        yield {f"clips {clips}": (ours, _clips_rate(lambda: media_peers.nvdec_alone(clip), clips))}
    yield {"endurance": _endurance(detector, sets["files"], job["calls"], progress)}


def _on_gpu(detector, arrays):
    """A batch of 8 tensors, and the bare replay of that batch."""
    import torch

    batches = torch.from_numpy(np.stack(list(islice(cycle(arrays), 80)))).cuda().split(8)
    with detector._turns as runner:
        stream, launch = runner.at(0).stream, runner.at(0).launches[8]

    def replay(_):
        launch()
        stream.wait()

    pairs = []
    for batch in batches:
        called = _each_ms(lambda _, batch=batch: detector(batch), 1)[0]
        with stream:
            pairs.append((called, _each_ms(replay, 1)[0]))
    return tuple(np.mean(pairs, 0))


def _clips_rate(play, clips):
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        with ThreadPoolExecutor(clips) as pool:
            frames = sum(pool.map(lambda _: play(), range(clips)))
        assert frames == clips * CLIP_FRAMES
        rates.append(frames / (time.perf_counter() - started))
    return median(rates)


def _endurance(detector, paths, count, progress):
    """Files of mixed sizes, of which each hundredth is cut short or has lost its middle."""
    import logging

    logging.getLogger("toolkit").setLevel(logging.ERROR)
    files, damaged = [], []
    for index, path in enumerate(paths):
        image = Image.fromarray(read_image(path))
        for scale in (0.4, 1, 1.3 + index % 4 / 2):
            image.resize([round(side * scale) for side in image.size]).save(
                file := io.BytesIO(), "JPEG", quality=85
            )
            files.append(content := file.getvalue())
        damaged.append(content[: len(content) // 3] + content[-500:] * (index % 2))
    files += damaged
    # The reference is decoded on the CPU, and keeps more boxes, since batch sizes round differently.
    expected = list(detector.stream([media_peers.pillow_or_none(each) for each in files], 0.001))
    random = np.random.default_rng(0)
    order = random.integers(0, len(files) - len(damaged), count)
    order[::100] = len(files) - 1 - random.integers(0, len(damaged), len(order[::100]))
    sensors, wrong, compared = Sensors(probe()[0].uuid), 0, 0
    sensors.follow(os.getpid())
    differing = np.zeros(len(files), int)
    for done, (at, found) in enumerate(
        zip(order, detector.stream([files[at] for at in order], 0.001), strict=True)
    ):
        want = expected[at]
        wrong += bool(found.error) != bool(want.error) or bool(len(found)) != bool(len(want))
        if len(found) and len(want):
            compared += 1
            differing[at] += np.abs(want.boxes - found.boxes[0]).max(1).min() > 4
        if done % 5000 == 0:
            progress("streaming", done / count)
        if done == count // 5:
            before = sensors.read()
        if done == count - 200:
            after = sensors.read()
    on_gpu = "gpu_memory_mb" if after.get("gpu_memory_mb") else "gpu_used_mb"
    growth = {name: after[key] - before[key] for name, key in (("host", "host_memory_mb"), ("GPU", on_gpu))}
    # A file that differs every time points to its decoder's rounding, and not to another image.
    always = int(differing[differing == np.bincount(order, minlength=len(files))].sum())
    counts = {"files": count, "compared": compared, "wrong": int(wrong + differing.sum()), "always": always}
    return counts | {"growth_mb": growth}


def peers(job, progress):
    package = open_package(Path(job["folder"]))
    for name, make in media_peers.PEERS.items():
        progress(name)
        run = make(package)
        yield {f"{key} by {name}": rate(run, paths, 160) for key, paths in _sets(job).items()}


def accuracy(job, progress):
    images = find_images(Path(job["images"]))
    truth = GroundTruth(
        read_annotations(Path(job["annotations"]), images), open_package(Path(job["detr"])).manifest
    )
    for decode in ("gpu", "cpu"):
        with toolkit.load(job["detr"], decode=decode, max_batch=1) as detector:
            yield {
                f"map {decode}": truth.mean_ap(detector.stream(images, 0.001)),
                "detr_notes": detector.notes,
            }
