"""Playing a clip as many cameras, and what decoding and the model each manage alone."""

import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from threading import Barrier
from typing import cast

import numpy as np

from toolkit.errors import Unavailable
from toolkit.images.tiling import Tiling, tile_options
from toolkit.measure.footage import Footage, PlayedCamera
from toolkit.package.literals import Decode, Device
from toolkit.records import statistics
from toolkit.records.schema import Cameras, Load
from toolkit.runtime.cameras.channel import Channel
from toolkit.runtime.cameras.decoders import GPU_THREADS, PACKETS_A_TURN
from toolkit.runtime.cameras.feed import Feed, TimedPacket, decode_together
from toolkit.runtime.cameras.watch import MOST_CAMERAS, Watch
from toolkit.runtime.detector import Detector
from toolkit.runtime.frame import Frame
from toolkit.runtime.gpu.cuda import FIRST_GPU
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels
from toolkit.runtime.video.opening import open_video
from toolkit.system.threads import batches, default_workers

_ALONE_S = 1
_MOST_STAGGER_S = 2
_CALM_S = 1  # without a dropped frame, after which the start is over
_MOST_SETTLING_S, _MOST_CONNECTING_S = 10, 60
_MOST_DRAINING_S = 2
_CLOSE_ENOUGH = 1.04  # the fewest that failed, over the most that held
_MOST_STREAMED = 100_000
_DECODE: dict[Device, Decode] = {"cuda": "gpu", "cpu": "cpu"}


@dataclass(frozen=True)
class Capacity:
    """Frames a second of each stage alone."""

    decoded_on: Device
    decoding_per_s: float
    model_per_s: float


def capacity(detector: Detector, footage: Footage, tiling: Tiling | None = None) -> Capacity:
    decode: Decode = "cpu" if detector.device == "cpu" else "auto"
    with closing(_decoded(footage, decode)) as pictures:
        sample = list(itertools.islice(pictures, detector.max_batch))
    where: Device = "cuda" if isinstance(sample[0], DevicePixels) else "cpu"
    threads = GPU_THREADS if where == "cuda" else default_workers()
    together = Barrier(threads)

    def decode_alone(_: int) -> float:
        with closing(_decoded(footage, _DECODE[where])) as pictures:
            try:
                next(pictures)
            except BaseException:
                together.abort()
                raise
            together.wait()
            return _per_second(pictures)

    with ThreadPoolExecutor(threads) as pool:
        decoding_per_s = sum(pool.map(decode_alone, range(threads)))
    endless = list(itertools.islice(itertools.cycle(map(Frame, sample)), _MOST_STREAMED))
    with closing(detector.stream(endless, **tile_options(tiling))) as results:
        next(results)
        return Capacity(where, decoding_per_s, _per_second(results))


def _per_second(items: Iterator[object]) -> float:
    started, count = time.perf_counter(), 0
    for _ in items:
        count += 1
        if time.perf_counter() - started > _ALONE_S and count >= 2 * PACKETS_A_TURN:
            break
    return count / (time.perf_counter() - started)


def _decoded(footage: Footage, decode: Decode) -> Generator[Pixels, None, None]:
    """As `watch` decodes a camera, but as fast as it can."""
    channel = Channel(0, footage.clip.name, is_live=True)
    with open_video(footage.path) as stream, closing(Feed(channel, stream, decode, FIRST_GPU)) as feed:
        for packets in batches(footage.endless(), PACKETS_A_TURN):
            for _, shots in decode_together([(feed, [TimedPacket(each, 0) for each in packets])]):
                yield from (shot.pixels() for shot in shots)
            if feed.failure:
                raise feed.failure


def played(footage: Footage, count: int) -> list[PlayedCamera]:
    """Out of step in their frames, and in their key frames."""
    period_s = 1 / footage.clip.fps
    spread = max(1, round(min(footage.key_interval_s, _MOST_STAGGER_S) / period_s))
    phases = np.random.default_rng(0).permutation(count) / count
    return [
        PlayedCamera(footage.path, footage, (at * spread // count + float(phases[at])) * period_s)
        for at in range(count)
    ]


def run_trial(
    detector: Detector,
    footage: Footage,
    count: int,
    seconds: float,
    threshold: float,
    alone: Capacity,
    alive: Callable[[], None],
    tiling: Tiling | None = None,
) -> Load:
    """It counts the frames that fall due in `seconds`, once every camera has started."""
    cameras, period_s = played(footage, count), 1 / footage.clip.fps
    frames = math.ceil(seconds / period_s)
    wanted, patience_s = count * frames, seconds + _MOST_DRAINING_S + footage.clip.held_s
    done, latencies_s, total = [0] * count, np.full(wanted, np.nan), 0  # so that memory stays flat
    with detector.watch(
        cameras, threshold, decode=_DECODE[alone.decoded_on], **tile_options(tiling)
    ) as watch:
        settle(watch, footage, alive)
        before, used_s = Counter(detector.stats().batches), time.process_time()
        firsts = [each.done + each.dropped for each in watch.stats().values()]
        start = reported = time.monotonic()
        behind = set(range(count))
        for frame, _ in watch:
            now, camera = time.monotonic(), cast(int, frame.source)
            if 0 <= (place := (frame.index or 0) - firsts[camera]) < frames:
                done[camera] += 1
                latencies_s[total], total = time.time() - (frame.received or 0), total + 1
            if place >= frames - 1:
                behind.discard(camera)
            if not behind or now - start > patience_s:
                break
            if now - reported > 5:
                alive()
                reported = now
        cores_busy = (time.process_time() - used_s) / (time.monotonic() - start)
        batches_run = Counter(detector.stats().batches) - before
    # Without any result, the time that was waited is the least that one would have taken.
    ms = 1000 * (latencies_s[:total] if total else np.array([now - start]))
    late_s, interval = [s for each in cameras for s in each.late_s], statistics.p99_interval(ms.tolist())
    return Load(
        rate=count * footage.clip.fps,
        requests=total,
        p50_ms=round(float(np.median(ms)), 4),
        p99_ms=round(float(np.percentile(ms, 99 if interval else 100, method="higher")), 4),
        p99_interval_ms=interval,
        refused=0,
        batches=dict(sorted(batches_run.items())),
        growing=False,
        late_ms=round(1000 * float(np.percentile(late_s or [0], 99)), 4),
        cameras=Cameras(
            count=count,
            dropped=max(0, 1 - total / wanted),
            least_share=min(done) * count / max(total, 1),
            cores_busy=round(cores_busy, 2),
            decoded_on=alone.decoded_on,
            decoding_per_s=round(alone.decoding_per_s, 1),
            model_per_s=round(alone.model_per_s, 1),
        ),
    )


def settle(watch: Watch, footage: Footage, alive: Callable[[], None]) -> None:
    """Starting a decoder holds up the others, which may then skip to their next key frame."""
    started = looked = calm_since = all_live_since = time.monotonic()
    dropped, most_s = 0, min(2 * _CALM_S + footage.key_interval_s, _MOST_SETTLING_S)
    while next(watch, None):
        if (now := time.monotonic()) - looked < _CALM_S / 4:
            continue
        alive()
        looked, stats = now, watch.stats().values()
        if error := next((each.error for each in stats if each.error), None):
            raise Unavailable(f"One of {len(stats):,} cameras could not be played. {error}")
        if not all(each.done for each in stats) and now - started < _MOST_CONNECTING_S:
            calm_since = all_live_since = now
        if (total := sum(each.dropped for each in stats)) > dropped:
            calm_since, dropped = now, total
        if now - calm_since > _CALM_S or now - all_live_since > most_s:
            return


def search(run: Callable[[int], Load], holds: Callable[[Load], bool], guess: float) -> list[Load]:
    """Numbers of cameras that close in on the most that hold. `guess` is the most that could."""
    loads, count, step = list[Load](), min(max(1, int(0.85 * guess)), MOST_CAMERAS), 0.2
    held, failed = 0, math.inf
    while held < MOST_CAMERAS and failed > max(held + 1, _CLOSE_ENOUGH * held):
        loads.append(load := run(count))
        held, failed = (count, failed) if holds(load) else (held, count)
        count = (
            int(held + failed) // 2 if failed < math.inf else min(math.ceil(held * (1 + step)), MOST_CAMERAS)
        )
        step *= 2
    return sorted(loads, key=lambda load: load.rate)
