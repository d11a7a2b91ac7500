"""Cameras on loopback. Their n-th frame shows the scene n % SCENES."""

import io
import socket
import threading
import time
from contextlib import suppress
from fractions import Fraction

import av
import numpy as np

from tests.runtime.media import large
from tests.support import assert_finds, scene

SCENES, FPS = 6, 25


def send_scenes(target, container_format, is_over, scale=2, options=None):
    """In real time, as H.264 without B-frames."""
    frames = [av.VideoFrame.from_ndarray(large(seed, scale), "rgb24") for seed in range(SCENES)]
    with av.open(
        target, "w", format=container_format, options=options or {"flush_packets": "1"}
    ) as container:
        stream = container.add_stream("h264", FPS, {"tune": "zerolatency", "crf": "10", "g": str(SCENES)})
        stream.width, stream.height, started, index = frames[0].width, frames[0].height, time.monotonic(), 0
        while not is_over():
            frame = frames[index % SCENES]
            frame.pts, frame.time_base = index, Fraction(1, FPS)
            container.mux(stream.encode(frame))
            index += 1
            time.sleep(max(0, started + index / FPS - time.monotonic()))


class _Wire(io.RawIOBase):
    def __init__(self, camera, connection):
        self._camera, self._connection, self.is_cut = camera, connection, False

    def writable(self):
        return True

    def write(self, content):
        try:
            if not self._camera.is_stalled:
                self._connection.sendall(content)
        except OSError:
            self.is_cut = True
        return len(content)


class Camera:
    """MPEG-TS over TCP. While it is off, its port refuses connections."""

    def __init__(self, is_on=True):
        self._reserved = self._bound(0)
        self._port, self._server, self._threads = self._reserved.getsockname()[1], None, []
        self.url, self.scale, self.is_stalled = f"tcp://127.0.0.1:{self._port}", 2, False
        if is_on:
            self.on()

    @staticmethod
    def _bound(port):
        server = socket.socket()
        server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        server.bind(("127.0.0.1", port))
        return server

    def _start(self, work, *arguments):
        self._threads.append(thread := threading.Thread(target=work, args=arguments, daemon=True))
        thread.start()

    def on(self):
        self._server = self._bound(self._port)
        self._server.listen()
        self._start(self._accept, self._server)

    def _accept(self, server):
        with suppress(OSError):
            while True:
                self._start(self._send, server, server.accept()[0])

    def _send(self, server, connection):
        with connection:
            wire = _Wire(self, connection)
            send_scenes(wire, "mpegts", lambda: self._server is not server or wire.is_cut, self.scale)

    def off(self):
        if server := self._server:
            self._server = None
            server.shutdown(socket.SHUT_RDWR)
            server.close()
        for thread in self._threads:
            thread.join(10)

    def close(self):
        self.off()
        self._reserved.close()


def until(watch, condition, patience_s=60):
    """Its results up to the one after which the condition holds. Some source must be giving them."""
    got, giving_up = [], threading.Timer(patience_s, watch.close)
    giving_up.start()
    try:
        while not (got and condition(watch.stats())):
            got.append(next(watch, None))
            assert got[-1], watch.stats()
    finally:
        giving_up.cancel()
    return got


def assert_shows_a_scene(frame, found):
    """Whichever its own pixels show."""
    pixels = frame.array().astype(int)
    scale = len(pixels) // 96
    seed = min(range(SCENES), key=lambda seed: np.abs(pixels - large(seed, scale)).mean())
    assert_finds(found, scene(seed), scale, 0.8)
