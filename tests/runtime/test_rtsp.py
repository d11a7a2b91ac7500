"""Against MediaMTX, a real RTSP server, on loopback."""

import json
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from itertools import dropwhile, islice

import av
import pytest

import toolkit
from tests.runtime.cameras import FPS, Camera, assert_shows_a_scene, send_scenes, until
from tests.support import python
from toolkit.runtime.video.bitstream import StartCodes
from toolkit.runtime.video.opening import open_video

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs mediamtx, which conda-forge has"),
]


class Server:
    """It speaks only TCP, and its two cameras publish again whenever it is back."""

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        users = [{"user": "me", "pass": "secret", "permissions": [{"action": "publish"}, {"action": "read"}]}]
        settings = {"rtspAddress": self._address, "rtspTransports": ["tcp"], "authInternalUsers": users}
        settings |= dict.fromkeys(["rtmp", "hls", "webrtc", "srt"], False) | {"paths": {"all_others": {}}}
        self._settings, self.is_over = folder / "mediamtx.yml", False
        self._settings.write_text(json.dumps(settings))
        self.start()
        self._publishers = [threading.Thread(target=self._publish, args=[name]) for name in ("gate", "yard")]
        for thread in self._publishers:
            thread.start()

    def url(self, name, password="secret"):
        return f"rtsp://me:{password}@{self._address}/{name}"

    def _publish(self, name):
        while not self.is_over:
            with suppress(av.FFmpegError):
                send_scenes(self.url(name), "rtsp", lambda: self.is_over, options={"rtsp_transport": "tcp"})
            time.sleep(0.1)

    def start(self):
        self._process = subprocess.Popen(["mediamtx", self._settings], cwd=self._settings.parent)

    def stop(self):
        self._process.terminate()
        self._process.wait()

    @contextmanager
    def stalled(self):
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self):
        self.is_over = True
        self.stop()
        for thread in self._publishers:
            thread.join()


@pytest.fixture
def server(tmp_path):
    yield (started := Server(tmp_path))
    started.close()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def detector(request, tiny):
    with toolkit.load(tiny, "ort", device=request.param, max_batch=4) as loaded:
        yield loaded


def test_cameras_outlast_a_restart_of_their_server(server, detector, request):
    request.addfinalizer((other := Camera()).close)
    names = "gate", "yard"
    with detector.watch({name: server.url(name) for name in names} | {"other": other.url}) as watch:
        got = until(watch, lambda stats: all(each.done > FPS for each in stats.values()))
        before, plain = watch.stats(), toolkit.frames(server.url("gate"), decode="cpu")
        server.stop()
        with pytest.raises(toolkit.Unavailable, match=r"^rtsp://127.0.0.1:\d+ was lost"):
            list(plain)
        until(watch, lambda stats: all(stats[name].state == "reconnecting" for name in names))
        down = watch.stats()
        until(watch, lambda stats: stats["other"].done > down["other"].done + 2 * FPS)
        server.start()
        got += until(watch, lambda stats: all(stats[name].done > down[name].done + FPS for name in names))
        after = watch.stats()
    for name in names:
        assert (after[name].state, after[name].reconnections) == ("live", before[name].reconnections + 1)
        times = [frame.time for frame, _ in got if frame.source == name]
        assert times == sorted(times)
    assert after["other"].reconnections == 0
    for frame, found in got:
        assert_shows_a_scene(frame, found)


def test_a_stall_is_noticed_after_one_timeout(server, detector, request):
    request.addfinalizer((clock := Camera()).close)
    with detector.watch([server.url("gate"), clock.url], timeout=3) as watch:
        until(watch, lambda stats: all(each.done > FPS for each in stats.values()))
        with server.stalled():
            meanwhile = until(watch, lambda stats: stats[0].state == "reconnecting")
        assert len(meanwhile) < 5.5 * FPS
        until(watch, lambda stats: stats[0].state == "live")


def test_what_nvdec_is_given_needs_nothing_from_the_session_description(server, tiny):
    with toolkit.load(tiny, "ort", device="cpu", max_batch=1) as detector:
        until(detector.watch([server.url("gate")]), lambda stats: stats[0].done)  # it is being published
    with open_video(server.url("gate")) as stream:
        start_codes, bare = StartCodes(stream), av.CodecContext.create("h264", "r")
        packets = dropwhile(lambda each: not each.is_keyframe, stream.container.demux(stream))
        frames = [bare.decode(av.Packet(start_codes.of(each))) for each in islice(packets, 20)]
    assert sum(map(len, frames)) == 20


def test_a_wrong_password_is_an_error(server, detector):
    with pytest.raises(toolkit.BadInput, match="refuses the user name or the password") as caught:
        list(detector.watch([server.url("gate", "wrong")]))
    assert "wrong" not in str(caught.value)


def test_detect_writes_each_cameras_lines_as_it_goes_and_ends_well_on_ctrl_c(server, tiny, tmp_path):
    sources, path = [f"gate={server.url('gate')}", server.url("yard")], tmp_path / "detections.jsonl"
    process = python("-m", "toolkit", "detect", tiny, *sources, "--pictures", "drawn", cwd=tmp_path)
    deadline, rows = time.monotonic() + 60, []
    while len({row["source"] for row in rows}) < 2 and time.monotonic() < deadline:
        time.sleep(0.2)
        rows = list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=30)
    assert process.returncode == 0, err
    gate, yard = sorted({row["source"] for row in rows}, reverse=True)
    assert gate == "gate" and yard.startswith("127.0.0.1:")
    assert all(abs(row["received"] - time.time()) < 120 for row in rows)
    assert "Reconnections" in err and "secret" not in out + err + path.read_text()
    assert [next(toolkit.frames(each)).index for each in (tmp_path / "drawn").iterdir()] == [0, 0]
