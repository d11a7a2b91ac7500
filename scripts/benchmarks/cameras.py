"""Many cameras on one detector: as many as fit, twice that, one cut off, and Ultralytics on the same."""

import io
import math
import os
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import av
import numpy as np

import toolkit
from benchmarks import media, media_peers
from benchmarks.memory import memory_mb
from toolkit.analysis.loads import holds
from toolkit.measure import cameras
from toolkit.measure.footage import read_footage
from toolkit.package.folder import open_package
from toolkit.package.origins import located
from toolkit.runtime.gpu.cuda import probe
from toolkit.soak.sensors import Sensors
from toolkit.system.threads import daemons

FPS, WANTED, SHARE_OF_NVDEC, P99_MS = 30, 100, 0.85, 100
TRIAL_S, OVERLOAD_S = 10, 60
NETWORKED, CUT_OFF_S = 16, 5
_THRESHOLD = 0.5


def make_clip(folder):
    """The clip as a camera would send it: a key frame each second, and no B-frames."""
    if not (path := folder / "camera.mp4").exists():
        with av.open(folder / "clip.mp4") as source, av.open(folder / "draft.mp4", "w") as container:
            options = {"preset": "veryfast", "bf": "0", "g": str(FPS)}
            stream = container.add_stream("h264", FPS, options, width=1920, height=1080)
            for frame in source.decode(video=0):
                frame.pict_type = av.video.frame.PictureType.NONE
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        (folder / "draft.mp4").rename(path)
    return path


def _load(job):
    return toolkit.load(job["folder"], "trt", precision="fp16", decode="cpu")


def played(job, progress):
    clip, detector = Path(job["clip"]), _load(job)
    footage = read_footage(clip, FPS)
    nvdec_per_s = media.clips_rate(lambda: media_peers.nvdec_alone(clip), 16)
    alone, wanted = (
        cameras.capacity(detector, footage),
        min(WANTED, math.ceil(SHARE_OF_NVDEC * nvdec_per_s / FPS)),
    )

    def trial(number, seconds, alive):
        return cameras.run_trial(detector, footage, number, seconds, _THRESHOLD, alone, alive)

    load = trial(wanted, TRIAL_S, lambda: progress("playing cameras"))
    yield {"nvdec_per_s": nvdec_per_s, "fit": load.model_dump(), "holds": holds(load, P99_MS)}
    sensors, readings = Sensors(probe()[0].uuid), []
    sensors.follow(os.getpid())
    load = trial(2 * wanted, OVERLOAD_S, lambda: readings.append((time.monotonic(), sensors.read())))
    late = [reading for at, reading in readings if at > readings[-1][0] - 0.8 * OVERLOAD_S]
    yield {"twice": load.model_dump(), "memory_mb": memory_mb(late)}


class Server:
    """A clip as MPEG-TS over TCP. Whoever connects joins it where it is by then."""

    def __init__(self, chunks, first):
        self._chunks, self._first, self._started = chunks, first, time.monotonic()
        self._socket = socket.create_server(("127.0.0.1", 0))
        self.url, self.is_cut_off = f"tcp://127.0.0.1:{self._socket.getsockname()[1]}", False
        daemons(1, "camera", self._accept)

    def _accept(self):
        while True:
            daemons(1, "camera", self._send, self._socket.accept()[0])

    def _send(self, connection):
        with connection, suppress(OSError):
            for index in count(math.ceil((time.monotonic() - self._started) * FPS)):
                time.sleep(max(0, self._started + index / FPS - time.monotonic()))
                if self.is_cut_off:
                    return
                connection.sendall(self._chunks[(self._first + index) % len(self._chunks)])


def servers(clip):
    chunks, written = [], io.BytesIO()
    with (
        av.open(clip) as source,
        av.open(written, "w", format="mpegts", options={"flush_packets": "1"}) as muxer,
    ):
        stream = muxer.add_stream_from_template(source.streams.video[0])
        for packet in (each for each in source.demux(video=0) if each.size):
            packet.stream, before = stream, written.tell()
            muxer.mux(packet)
            chunks.append(written.getbuffer()[before:].tobytes())
    return [Server(chunks, at * FPS // NETWORKED) for at in range(NETWORKED)]


def cut_off(job, progress):
    first, *others = network = servers(job["clip"])
    with _load(job) as detector, detector.watch([each.url for each in network], _THRESHOLD) as watch:
        cameras.settle(watch, read_footage(Path(job["clip"]), FPS), lambda: progress("connecting"))
        before, used_s, cut = watch.stats(), time.process_time(), time.monotonic()
        first.is_cut_off, latencies_s, back_s = True, [], math.inf
        threading.Timer(CUT_OFF_S, setattr, (first, "is_cut_off", False)).start()
        for frame, _ in watch:
            since_s = time.monotonic() - cut
            if frame.source:
                latencies_s.append(time.time() - frame.received)
            elif since_s > CUT_OFF_S:
                back_s = since_s - CUT_OFF_S
            if back_s < math.inf or since_s > CUT_OFF_S + 10:
                break
        after = watch.stats()
    yield {
        "back_s": back_s,
        "others": {
            "fps": len(latencies_s) / since_s / len(others),
            "dropped": sum(after[at].dropped - before[at].dropped for at in range(1, NETWORKED)),
            "p99_ms": 1000 * np.percentile(latencies_s, 99),
            "cores": (time.process_time() - used_s) / since_s,
        },
    }


def ultralytics(job, progress):
    """Its predict waits for a frame from every camera, and runs them as one batch."""
    from ultralytics import YOLO

    manifest, listing = open_package(Path(job["folder"])).manifest, Path(job["clip"]).with_suffix(".streams")
    listing.write_text("\n".join(each.url for each in servers(job["clip"])))
    options = {"imgsz": manifest.variants[0].canvas.height, "conf": _THRESHOLD, "iou": manifest.nms_iou}
    progress("Ultralytics")
    results = YOLO(located(manifest).model).predict(
        str(listing), stream=True, quantize=16, device=0, verbose=False, **options
    )
    deque(islice(results, FPS * NETWORKED), 0)  # to warm it up
    started, used_s, done = time.monotonic(), time.process_time(), 0
    while (seconds := time.monotonic() - started) < TRIAL_S:
        next(results).boxes.data.cpu()
        done += 1
    yield {
        "ultralytics": {"fps": done / seconds / NETWORKED, "cores": (time.process_time() - used_s) / seconds}
    }


def targets(found):
    """Each as its name, what was measured, the target, and whether it is met."""
    for failure in found.get("failures", ()):
        yield "Cameras", failure, "runs", False
    if load := found.get("fit"):
        measured = f"{load['p99_ms']:.0f} ms, {load['cameras']['dropped']:.1%} dropped"
        most = found["nvdec_per_s"] / FPS
        name = f"{load['cameras']['count']} cameras, where NVDEC alone decodes {most:.0f}: p99"
        yield name, measured, f"{P99_MS} ms, under 1%", found["holds"]
    if load := found.get("twice"):
        name, least = f"{load['cameras']['count']} cameras for {OVERLOAD_S} s", load["cameras"]["least_share"]
        yield f"{name}: p99", f"{load['p99_ms']:.0f} ms", "250 ms", load["p99_ms"] < 250
        yield f"{name}: the least share", f"{least:.0%}", "80%", least >= 0.8
        for where, readings in found["memory_mb"].items():
            growth = readings[-1] - readings[0]
            measured = f"{growth:.1f} of {readings[0]:,.0f} MB"
            yield f"{name}: growth in {where} memory after the first fifth", measured, "none", growth < 1
    if others := found.get("others"):
        name = f"One of {NETWORKED} cameras cut off for {CUT_OFF_S} s"
        yield f"{name}: back after", f"{found['back_s']:.1f} s", "3 s", found["back_s"] <= 3
        measured = f"{others['dropped']}, with a p99 of {others['p99_ms']:.0f} ms"
        yield f"{name}: the others' dropped frames", measured, "none", not others["dropped"]
    if others and (peer := found.get("ultralytics")):
        own, theirs = (f"{each['fps']:.1f} on {each['cores']:.1f} cores" for each in (others, peer))
        name = f"Results a second for each of {NETWORKED} cameras, and Ultralytics'"
        yield name, f"{own}; {theirs}", "no fewer", others["fps"] >= min(peer["fps"], 0.99 * FPS)
