"""What runs in each contestant's own process."""

import time
from collections import deque
from itertools import cycle, islice
from pathlib import Path
from statistics import mean, median

import toolkit
from benchmarks.memory import growth_mb
from toolkit.measure import sampling
from toolkit.system.subprocesses import birth

SIZES = range(1, 9)
_BUDGET = sampling.Effort(least=30, enough=100, most=1000, settle_s=0.5, limit_s=2)


def _pool(job):
    from toolkit.measure.inputs import InputPool

    return InputPool(job["pool"]).inputs[0]


def _in_turn(detect, pool):
    """A call at any size, on the next of the pool's images. Its last 7 are its first again."""
    start = 0

    def call(size):
        nonlocal start
        detect(pool[start : start + size])
        start = (start + size) % (len(pool) - 7)

    return call


def _timings(call, alive):
    rounds = sampling.Effort(least=5, enough=30, most=200, settle_s=0.5, limit_s=2)
    ms = {str(size): median(sampling.sample(call, [size], _BUDGET, alive)) for size in (1, 8)}
    return ms | {"rotation": mean(sampling.sample(call, SIZES, rounds, alive))}


def _frame():
    """A camera's: a bundled photograph at 1920x1080."""
    import numpy as np
    from PIL import Image

    from toolkit.images.decoding import read_image
    from toolkit.images.finding import find_images

    return np.array(Image.fromarray(read_image(find_images(None)[0])).resize((1920, 1080)))


def _frame_ms(detect, frame, alive):
    return {"frame": median(sampling.sample(lambda _: detect([frame]), [1], _BUDGET, alive))}


def _check(detect, pool, job):
    """Save the boxes of the timed images, and score the annotated ones if there are any."""
    from toolkit.accuracy.annotations import read_annotations
    from toolkit.accuracy.mean_ap import GroundTruth
    from toolkit.images.finding import find_images
    from toolkit.measure.inputs import write_results
    from toolkit.package.folder import open_package

    write_results(
        Path(job["results"]),
        (found for start in range(0, len(pool), 8) for found in detect(pool[start : start + 8])),
    )
    if not job["annotations"]:
        return {}
    images = find_images(Path(job["images"]))
    known = read_annotations(Path(job["annotations"]), images)
    truth = GroundTruth(known, open_package(Path(job["folder"])).manifest)
    return {"map": truth.mean_ap(detect.stream(images, 0.001))}


def peer(job, progress):
    """Warms up, says so, and waits for its turn."""
    from benchmarks.peers import PEERS, GpuNms
    from toolkit.package.folder import open_package

    detect, pool = PEERS[job["name"]](open_package(Path(job["folder"]))), _pool(job)
    is_ultralytics = job["name"].startswith("Ultralytics")
    if is_ultralytics:
        pool = pool[..., ::-1].copy()  # it takes BGR
    first = []
    for size in SIZES:
        progress(f"warming batch {size}")
        first += [sampling.timed_ms(lambda size: detect(pool[:size]), size) for _ in range(4)]
    yield {"slowest_first_ms": max(first[4:])}
    while not Path(job["turn"]).exists():
        progress("waiting")
        time.sleep(0.2)
    timings = []
    for is_on in (False, True) if GpuNms.is_offered else (False,):
        GpuNms.is_on = is_on
        for size in SIZES:
            detect(pool[:size])
        timings.append(_timings(_in_turn(detect, pool), lambda: progress("timing")))
    yield {call: min(each[call] for each in timings) for call in timings[0]}  # by its faster NMS
    if is_ultralytics:  # the only peer that resizes by itself
        yield _frame_ms(detect, _frame()[..., ::-1].copy(), lambda: progress("timing"))
    yield _check(detect, pool, job)


def start(job, progress):
    """Seconds from process start until every size is ready."""
    folder, decode = job
    toolkit.load(folder, "trt", precision="fp16", decode=decode)
    return time.monotonic() - birth.spawned_at


def own(job, progress):
    from benchmarks.replay import load_open, rates
    from toolkit.accuracy.matching import THRESHOLD
    from toolkit.images.fitting import fit
    from toolkit.runtime.backends.interface import Order

    pool = _pool(job)
    detector, backends = load_open(job["folder"])

    call = _in_turn(detector, pool)

    def alive():
        progress("timing")

    first = {size: sampling.timed_ms(call, size) for size in SIZES}
    warm = {size: median(sampling.sample(call, [size], sampling.QUICK, alive)) for size in SIZES}
    yield {
        "first_over_warm": max(first[size] / warm[size] for size in SIZES),
        "slowest_first_ms": max(list(first.values())[1:]),
    }
    frame, canvas = _frame(), backends.at(0).variant.canvas
    yield _timings(call, alive) | _frame_ms(detector, frame, alive)
    yield {"cpu_resize": _frame_ms(lambda frames: detector([fit(frames[0], canvas)[0]]), frame, alive)}
    apart = [image.copy() for image in pool]
    yield {"list": _timings(_in_turn(detector, apart), alive)}

    stream, launch = backends.at(0).stream, backends.at(0).launches
    with stream:
        pinned = stream.pinned_memory(pool.nbytes).reshape(pool.shape)
    pinned[:] = pool
    yield {"pinned": _timings(_in_turn(detector, pinned), alive)}

    def replay(size):
        """The floor: the captured graphs, on inputs that the GPU already holds."""
        launch[size]()
        stream.wait()

    with stream:
        floor = _timings(replay, alive)
    images = list(islice(cycle(apart), 8 * max(50, round(1000 / floor["8"]))))
    streamed_ms = median(sampling.timed_ms(lambda _: deque(detector.stream(images), 0), 8) for _ in range(3))
    limit = max(rates(backends, pool[:8], Order([THRESHOLD] * 8)))
    yield {"floor": floor, "stream_share": 1000 * len(images) / streamed_ms / limit}
    yield _check(detector, pool, job)
    if job["calls"]:
        yield {"growth_mb": _growth(call, lambda: detector([frame]), job["calls"], progress)}


def _growth(call, call_on_frame, calls, progress):
    import os

    from toolkit.runtime.gpu.cuda import probe
    from toolkit.soak.sensors import Sensors

    sensors = Sensors(probe()[0].uuid)
    sensors.follow(os.getpid())
    sensors.read()
    before = sensors.read()
    for done in range(calls):
        if done % 100 == 50:
            call_on_frame()
        else:
            call(SIZES[done // 100 % len(SIZES)] if done % 100 == 0 else 1)
        if done % 2000 == 0:
            progress("calling", done / calls)
    return growth_mb(before, sensors.read())
