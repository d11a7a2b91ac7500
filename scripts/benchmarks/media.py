"""From files, video and GPU memory to boxes: what runs in the measuring processes."""

import functools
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
from benchmarks.replay import load_open
from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.images.decoding import read_image
from toolkit.images.finding import find_images
from toolkit.measure import sampling
from toolkit.package.folder import open_package
from toolkit.runtime.preparing import prepare_input
from toolkit.system.threads import cores

CLIP_FRAMES = 900
CLIPS = 1, 4, 16  # at once
MOST_CORES = {"files": 5, "1080p": 4}  # that their targets allow. One goes to Python.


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
    (detector, backends), sets = load_open(job["folder"], decodes=True), _sets(job)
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
        few = functools.partial(detector.stream, workers=MOST_CORES[name] - 1)
        yield {f"{name} on few": rate(few, paths, 4000)}
    yield {"on_gpu": _on_gpu(detector, backends.at(0), arrays)}
    with toolkit.load(job["folder"], "trt", precision="fp16", decode="cpu") as on_cpu:
        for name, paths in sets.items():
            yield {f"{name} on cpu": rate(functools.partial(on_cpu.stream, workers=cores()), paths, 2000)}
            yield {f"{name} by opencv": rate(media_peers.opencv_pool, paths, 2000)}
    clip = Path(job["inputs"], "clip.mp4")
    for clips in CLIPS:
        ours = clips_rate(lambda: sum(1 for _ in detector.stream(toolkit.frames(clip, decode="gpu"))), clips)
        yield {f"clips {clips}": (ours, clips_rate(lambda: media_peers.nvdec_alone(clip), clips))}


def _on_gpu(detector, runner, arrays):
    """A batch of 8 tensors, and the bare replay of that batch."""
    import torch

    batches = torch.from_numpy(np.stack(list(islice(cycle(arrays), 80)))).cuda().split(8)
    stream, launch = runner.stream, runner.launches[8]

    def replay(_):
        launch()
        stream.wait()

    pairs = []
    for batch in batches:
        called = _each_ms(lambda _, batch=batch: detector(batch), 1)[0]
        with stream:
            pairs.append((called, _each_ms(replay, 1)[0]))
    return tuple(np.mean(pairs, 0))


def clips_rate(play, clips):
    rates = []
    for _ in range(3):
        started = time.perf_counter()
        with ThreadPoolExecutor(clips) as pool:
            frames = sum(pool.map(lambda _: play(), range(clips)))
        assert frames == clips * CLIP_FRAMES
        rates.append(frames / (time.perf_counter() - started))
    return median(rates)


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
