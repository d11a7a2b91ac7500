"""Ctrl-C is how a run on a camera or a URL ends, wherever it falls."""

import functools
import http.server
import json
import os
import signal
import threading

import pytest

import toolkit
from tests.runtime.cameras import Camera
from tests.runtime.media import large, write_clip
from tests.support import wtk
from toolkit.detect import drawn_video
from toolkit.runtime.cameras.watch import Watch


@pytest.fixture(params=["camera", "recording"])
def url(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if request.param == "camera":
        yield (camera := Camera()).url
        camera.close()
        return
    write_clip(tmp_path / "a.mkv", [large(seed, 2) for seed in range(8)])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.mkv"
        server.shutdown()


def interrupt_after(monkeypatch, owner, name, times=1):
    original, left = getattr(owner, name), [times]

    def interrupted(*arguments):
        result = original(*arguments)
        while left[0]:
            left[0] -= 1
            signal.raise_signal(signal.SIGINT)
        return result

    monkeypatch.setattr(owner, name, interrupted)


@pytest.mark.parametrize(("owner", "name"), [(drawn_video, "draw_detections"), (os, "pwrite")])
def test_the_frame_in_hand_is_written_and_drawn_whole(tiny, url, tmp_path, monkeypatch, owner, name):
    interrupt_after(monkeypatch, owner, name)
    result = wtk("detect", tiny, url, "-o", "out.json", "--pictures", "drawn")
    assert result.exit_code == 0, result.stderr
    rows = json.loads((tmp_path / "out.json").read_text())
    assert len({row["frame"] for row in rows}) == 1 and f"{len(rows)} box" in result.stdout
    [copy] = (tmp_path / "drawn").iterdir()
    assert len(list(toolkit.frames(copy, decode="cpu"))) == 1
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_does_not_wait_and_leaves_no_broken_copy(tiny, url, tmp_path, monkeypatch):
    interrupt_after(monkeypatch, drawn_video, "draw_detections", times=2)
    assert wtk("detect", tiny, url, "-o", "out.json", "--pictures", "drawn").exit_code == 130
    assert json.loads((tmp_path / "out.json").read_text()) and not list(tmp_path.glob("drawn/*"))


def test_a_run_that_got_no_frame_leaves_earlier_results_alone(tiny, scenes, tmp_path, monkeypatch, request):
    request.addfinalizer((absent := Camera(is_on=False)).close)
    path = tmp_path / "out.jsonl"
    assert wtk("detect", tiny, scenes, "-o", path).exit_code == 0
    before = path.read_bytes()
    monkeypatch.setattr(Watch, "_next", lambda _: signal.raise_signal(signal.SIGINT))
    assert wtk("detect", tiny, absent.url, "-o", path).exit_code == 130
    assert before and path.read_bytes() == before
