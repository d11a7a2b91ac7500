import contextlib
import functools
import gc
import http.server
import logging
import os
import shutil
import threading
import time

import numpy as np
import pytest

import toolkit
from tests.runtime.cameras import FPS, Camera, assert_shows_a_scene, until
from tests.runtime.media import large, write_clip
from tests.support import assert_finds, scene
from toolkit.runtime.cameras import board
from toolkit.runtime.cameras.feed import Feed
from toolkit.runtime.cameras.watch import THREAD_NAME


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def detector(request, tiny):
    with toolkit.load(tiny, "ort", precision="fp32", device=request.param, max_batch=4) as loaded:
        yield loaded


@pytest.fixture
def camera():
    made = []

    def make(is_on=True):
        made.append(Camera(is_on))
        return made[-1]

    yield make
    for each in made:
        each.close()


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """Of different lengths and sizes. The n-th begins at scene n."""
    folder = tmp_path_factory.mktemp("clips")
    return [
        write_clip(folder / f"{at}.mp4", [large(at + index, 2 + at) for index in range(20 + 10 * at)])
        for at in range(3)
    ]


def assert_threads_end():
    deadline = time.monotonic() + 10
    while left := [each for each in threading.enumerate() if each.name.startswith(THREAD_NAME)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.01)


def test_files_lose_no_frame_however_slow_the_loop(detector, clips):
    watch, seen = detector.watch(clips), {0: [], 1: [], 2: []}
    for frame, found in watch:
        if not frame.index:
            time.sleep(0.3)
        assert_finds(found, scene(frame.source + frame.index), 2 + frame.source, 0.8)
        assert frame.time == pytest.approx(frame.index / 10) and abs(frame.received - time.time()) < 60
        seen[frame.source].append(frame.index)
    assert seen == {at: list(range(20 + 10 * at)) for at in range(3)}
    assert [(each.state, each.done, each.dropped) for each in watch.stats().values()] == [
        ("ended", count, 0) for count in (20, 30, 40)
    ]
    assert_threads_end()


def test_the_options_of_a_call_apply(detector, clips):
    results = [found for _, found in detector.watch({"a": clips[0]}, classes="red")]
    assert {detector.labels[label] for found in results for label in found.labels} == {"red"}
    assert not any(len(found) for _, found in detector.watch(clips[0], threshold=1))


def test_each_cameras_frames_come_in_order_with_their_own_boxes(detector, camera):
    with detector.watch({"gate": camera().url, "yard": camera().url}) as watch:
        got = until(watch, lambda stats: all(each.done > 15 for each in stats.values()))
        assert {each.state for each in watch.stats().values()} == {"live"}
    for name in "gate", "yard":
        frames = [frame for frame, _ in got if frame.source == name]
        assert (np.diff([each.index for each in frames]) > 0).all()
        assert (np.diff([each.received for each in frames]) >= 0).all()
    for frame, found in got:
        assert_shows_a_scene(frame, found)
    assert isinstance(frame.content, np.ndarray) == (detector.device == "cpu")
    assert {each.state for each in watch.stats().values()} == {"stopped"}


def test_a_camera_is_live_once_it_has_given_a_frame(tiny, camera, monkeypatch):
    """Also if its reader has had no packet since."""
    source, begin = camera(), Feed.begin

    def after_the_last_packet(*arguments):
        if not source.is_stalled:
            source.is_stalled = True
            time.sleep(0.5)
        return begin(*arguments)

    monkeypatch.setattr(Feed, "begin", after_the_last_packet)
    with toolkit.load(tiny, "ort", device="cpu", max_batch=1) as detector:
        watch = detector.watch([source.url], timeout=60)
        next(watch)
        assert watch.stats()[0].state == "live"


def test_a_slow_loop_gets_new_frames_from_each_camera_in_turn(detector, camera):
    with detector.watch([camera().url for _ in range(3)]) as watch:
        until(watch, lambda stats: all(each.done for each in stats.values()))
        frames = []
        for _ in range(9):
            time.sleep(0.3)
            frames.append(next(watch)[0])
        stats = watch.stats()
    for at in range(3):
        own = [each for each in frames if each.source == at]
        assert len(own) == 3
        # A queue would give the next frame, and 22 have come since.
        assert own[2].index - own[1].index > 8
        assert stats[at].dropped > 30 and stats[at].latency_ms > 0


def test_a_slow_model_is_shared_fairly_and_a_file_still_loses_nothing(detector, camera, clips, monkeypatch):
    run = detector._scheduler._run
    lock = threading.Lock()

    def slowly(lane, jobs, *rest):
        with lock:
            time.sleep(0.04 * len(jobs))
            return run(lane, jobs, *rest)

    monkeypatch.setattr(detector._scheduler, "_run", slowly)
    with detector.watch([*(camera().url for _ in range(3)), clips[0]]) as watch:
        # The first camera to connect has the model to itself, and those results come first.
        until(watch, lambda stats: all(each.done > 4 for each in stats.values()))
        sources = [next(watch)[0].source for _ in range(45)]
        until(watch, lambda stats: stats[3].state == "ended")
        stats = watch.stats()
    counts = np.bincount(sources)[:3]
    assert counts.min() >= 0.8 * counts.mean()
    assert all(stats[at].dropped_at["model"] > 10 for at in range(3))
    assert (stats[3].done, stats[3].dropped) == (20, 0)
    assert sum(each.dropped_at.get("loop", 0) for each in stats.values()) < 5


def test_results_that_an_earlier_frame_held_up_are_not_dropped_as_stale(detector, camera, monkeypatch):
    settle, held, overtaking, lock = board.Board.settle, [], [], threading.Lock()

    def out_of_order(self, ticket, outcome):
        with lock:
            if self.stop.is_set():  # an earlier test's last frames
                return
            if not held:
                held.append((ticket, outcome))
                return
            settle(self, ticket, outcome)
            overtaking.append(ticket.shot.index)
            if len(overtaking) == FPS:
                settle(self, *held[0])

    monkeypatch.setattr(board.Board, "settle", out_of_order)
    monkeypatch.setattr(board, "STALE_S", 0.5)  # so that a busy machine drops nothing
    with detector.watch([camera().url]) as watch:
        given = [next(watch)[0].index for _ in range(FPS)]
        assert "loop" not in watch.stats()[0].dropped_at
    assert given == sorted([held[0][0].shot.index, *overtaking])[:FPS]


def test_fps_leaves_out_a_cameras_frames_and_slows_a_file(detector, camera, clips):
    with detector.watch([camera().url], fps=5) as watch:
        frames = [frame for frame, _ in until(watch, lambda stats: stats[0].done >= 8)]
        assert watch.stats()[0].dropped < 3
    assert frames[-1].received - frames[1].received > 5.4 / 5
    assert frames[-1].index - frames[1].index > 0.6 * 6 * FPS / 5
    frames = [frame for frame, _ in detector.watch([clips[0]], fps=40)]
    assert len(frames) == 20 and frames[-1].received - frames[0].received > 18 / 40


def test_a_camera_that_is_absent_fails_stalls_or_changes_its_size_comes_back(detector, camera, caplog):
    steady, flaky = camera(), camera(is_on=False)
    with detector.watch({"steady": steady.url, "flaky": flaky.url}, timeout=3) as watch:

        def wait_for(state, reconnections):
            until(
                watch,
                lambda stats: (stats["flaky"].state, stats["flaky"].reconnections) == (state, reconnections),
            )

        wait_for("reconnecting", 0)
        assert "refused" in watch.stats()["flaky"].error
        flaky.on()
        wait_for("live", 1)
        flaky.off()
        wait_for("reconnecting", 1)
        flaky.scale = 3
        flaky.on()
        wait_for("live", 2)
        flaky.is_stalled, before = True, watch.stats()["steady"].done
        wait_for("reconnecting", 2)
        assert "sent nothing for 3 s" in watch.stats()["flaky"].error
        assert watch.stats()["steady"].done - before > FPS
        flaky.is_stalled = False
        wait_for("live", 3)
        done = watch.stats()["flaky"].done
        got = until(watch, lambda stats: stats["flaky"].done > done + 8)
        stats = watch.stats()
    frame, found = [pair for pair in got if pair[0].source == "flaky"][-1]
    assert frame.array().shape == (288, 288, 3)
    assert_shows_a_scene(frame, found)
    assert (stats["steady"].reconnections, stats["flaky"].error) == (0, None)
    assert sum("'flaky' will be connected again" in each.message for each in caplog.records) == 3


@pytest.fixture
def locked():
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(401)

        def log_message(self, *_):
            pass

    asked = []
    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://admin:secret@127.0.0.1:{server.server_port}/live", asked
        server.shutdown()


def test_a_wrong_password_is_an_error_that_holds_up_no_other_source(detector, clips, locked, caplog):
    (url, asked), done = locked, []
    watch = detector.watch({"door": url, "file": clips[0]})
    with pytest.raises(toolkit.BadInput, match="refuses the user name or the password") as caught:
        done.extend(watch)
    assert len(done) == 20 and len(asked) <= 2
    assert watch.stats()["door"].state == "failed"
    assert any(each.levelno == logging.ERROR and "'door'" in each.message for each in caplog.records)
    assert "secret" not in caplog.text + str(caught.value) + str(watch.stats())


@pytest.fixture
def served(tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_recordings_url_is_a_file(detector, clips, served, tmp_path):
    shutil.copy(clips[0], tmp_path / "a.mp4")
    watch, done = detector.watch([f"{served}/a.mp4", f"{served}/gone.mp4"]), []
    with pytest.raises(toolkit.BadInput, match="404"):
        done.extend(watch)
    assert [frame.index for frame, _ in done] == list(range(20))


def test_live_hls_is_a_camera_whose_segments_are_played_at_their_own_pace(detector, clips, served, tmp_path):
    write_clip(tmp_path / "0.ts", [large(seed, 2) for seed in range(100)])
    (tmp_path / "live.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:10\n#EXTINF:10,\n0.ts\n")
    with detector.watch(f"{served}/live.m3u8") as watch:
        frames = [frame for frame, _ in until(watch, lambda stats: stats[0].done > 10)]
        assert watch.stats()[0].state == "live"
    assert frames[-1].received - frames[0].received > 0.7


@pytest.mark.parametrize("way", ["break", "raise", "drop"])
def test_leaving_the_loop_stops_every_thread(detector, camera, clips, way):
    sources = [camera().url, camera(is_on=False).url, clips[2]]
    if way == "drop":
        next(detector.watch(sources))
        gc.collect()
    else:
        watch = detector.watch(sources)
        with pytest.raises(KeyError) if way == "raise" else contextlib.nullcontext():
            for frame, _ in watch:
                if frame.source == 0 and way == "raise":
                    raise KeyError
                if frame.source == 0:
                    break
        assert list(watch) == []
    assert_threads_end()
    assert_finds(detector(scene(1).pixels)[0], scene(1))


def test_many_cameras_freeze_the_heap_only_while_they_are_watched(detector, camera, monkeypatch):
    monkeypatch.setattr("toolkit.runtime.cameras.watch._MANY_CAMERAS", 2)
    monkeypatch.setattr(detector, "device", "cuda")  # without a GPU, the CPU still decodes
    before, cores = gc.get_freeze_count(), os.sched_getaffinity(0)
    with detector.watch([camera().url, camera().url]) as watch:
        got = until(watch, lambda stats: all(each.done > 3 for each in stats.values()))
        assert gc.get_freeze_count() > before + 10_000 and os.sched_getaffinity(0) == cores
    assert gc.get_freeze_count() <= before
    for frame, found in got:
        assert_shows_a_scene(frame, found)


def test_closing_the_detector_ends_a_watch_that_has_nothing_to_give(tiny, camera):
    detector = toolkit.load(tiny, "ort", device="cpu", max_batch=1)
    watch = detector.watch([camera(is_on=False).url])
    threading.Timer(0.2, detector.close).start()
    with pytest.raises(toolkit.BadInput, match="closed"):
        list(watch)
    assert_threads_end()


@pytest.mark.parametrize(
    ("sources", "options", "words"),
    [
        ([], {}, "no sources"),
        (["gone.mp4"], {}, "does not exist"),
        (["."], {}, "is a folder"),
        ([b"rtsp://127.0.0.1"], {}, "is a bytes"),
        (["rtps://127.0.0.1:1/a"], {}, "scheme"),
        (["tcp://127.0.0.1:1"] * 1025, {}, "over the limit"),
        (["tcp://127.0.0.1:1"], {"fps": 0}, "fps is 0"),
        (["tcp://127.0.0.1:1"], {"timeout": None}, "timeout is None"),
    ],
)
def test_bad_input_says_why(detector, sources, options, words):
    with pytest.raises(toolkit.BadInput, match=words):
        list(detector.watch(sources, **options))


def test_plain_frames_raise_when_their_camera_is_lost(camera):
    source = camera()
    frames = toolkit.frames(source.url, decode="cpu")
    next(frames)
    source.off()
    with pytest.raises(toolkit.Unavailable, match=r"was lost.*detector\.watch"):
        list(frames)
