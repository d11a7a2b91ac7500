"""`wtk detect`, stopped in each way, keeps its results and goes on."""

import errno
import json
import os
import resource
import signal
import time

import pytest

from tests.runtime.media import large, write_clip
from tests.support import python, wtk
from toolkit.detect import drawn_video, pictures, results

COUNT = 600


@pytest.fixture(scope="module")
def photos(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("many")
    for index in range(COUNT):
        (folder / f"{index:04}.png").symlink_to(scenes / f"{index % 6}.png")
    (folder / "0003.png").unlink()
    (folder / "0003.png").write_text("no picture")
    return folder


def command(tiny, source, path):
    return "detect", tiny, source, "-o", path, "--device", "cpu", "--backend", "ort", "--batch", 1


def read(path):
    text = path.read_text()
    return list(map(json.loads, text.splitlines())) if path.suffix == ".jsonl" else json.loads(text)


@pytest.fixture(scope="module")
def whole(tiny, photos, tmp_path_factory):
    wtk(*command(tiny, photos, path := tmp_path_factory.mktemp("whole") / "a.json"))
    assert [each.name for each in path.parent.iterdir()] == ["a.json"]
    return read(path)


def stop_at(patch, place):
    real = results.entries

    def entries(found, at, *rest):
        if at == place:
            raise KeyboardInterrupt
        return real(found, at, *rest)

    patch.setattr(results, "entries", entries)


def assert_resumes(arguments, path, whole):
    kept = read(path)
    assert 0 < len(kept) < len(whole) and kept == whole[: len(kept)]
    result = wtk(*arguments, "--resume", "--strict")
    assert "Going on after" in result.stderr and "1 of 600 images could not be read" in result.stderr
    assert result.exit_code == 1 and read(path) == whole
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("name", "stop"), [("a.json", signal.SIGINT), ("a.jsonl", signal.SIGHUP), ("a.json", signal.SIGKILL)]
)
def test_a_signal_loses_nothing(tiny, photos, whole, tmp_path, name, stop):
    # Under nohup, or in a background job, the child would inherit that these are ignored.
    before = {
        each: signal.signal(each, signal.default_int_handler) for each in (signal.SIGINT, signal.SIGHUP)
    }
    process = python("-m", "toolkit", *(arguments := command(tiny, photos, path := tmp_path / name)))
    for each, handler in before.items():
        signal.signal(each, handler)
    while not (path.exists() and path.stat().st_size > 3000):
        assert process.poll() is None
        time.sleep(0.001)
    process.send_signal(stop)
    process.communicate()
    assert_resumes(arguments, path, whole)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_full_disk_loses_nothing(tiny, photos, whole, tmp_path, name):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    arguments = command(tiny, photos, path := tmp_path / name)
    process = python("-B", "-m", "toolkit", *arguments, preexec_fn=limit)
    assert "Add --resume" in process.communicate()[1] and process.returncode == 2
    assert_resumes(arguments, path, whole)


def test_a_run_in_tiles_goes_on_only_in_the_same_tiles(tiny, photos, tmp_path, monkeypatch):
    arguments = command(tiny, photos, tmp_path / "a.json")
    stop_at(monkeypatch, 10)
    assert wtk(*arguments, "--tile", 64).exit_code == 130
    for flags in (), ("--tile", 80), ("--tile", 64, "--overlap", 0.3):
        assert "differs in its tiles" in wtk(*arguments, "--resume", *flags).stderr


def test_earlier_results_are_kept_and_another_run_is_not_mixed_in(tiny, photos, whole, tmp_path, monkeypatch):
    wtk(*command(tiny, photos / "0000.png", path := tmp_path / "a.json"))
    with monkeypatch.context() as patch:
        stop_at(patch, 10)
        arguments = command(tiny, photos, path)
        assert wtk(*arguments).exit_code == 130
    assert len(json.loads((tmp_path / "a.json.previous").read_text())) == 2
    assert "differs in its threshold" in wtk(*arguments, "--resume", "--threshold", 0.4).stderr
    assert "differs in its images" in wtk(*command(tiny, photos / "0000.png", path), "--resume").stderr
    path.write_bytes((content := path.read_bytes()).replace(b"red", b"RED"))
    assert "has changed" in wtk(*arguments, "--resume").stderr
    path.write_bytes(content)
    assert_resumes(arguments, path, whole)


@pytest.mark.parametrize("draws", [False, True])
def test_a_video_is_resumed(tiny, tmp_path, monkeypatch, draws):
    video = write_clip(tmp_path / "a.mp4", [large(seed, 2) for seed in range(12)])
    wtk(*command(tiny, video, tmp_path / "whole.json"))
    arguments = *command(tiny, video, tmp_path / "a.jsonl"), *["--pictures", tmp_path / "drawn"] * draws
    with monkeypatch.context() as patch:
        stop_at(patch, 5)
        wtk(*arguments)
    assert {row["frame"] for row in read(tmp_path / "a.jsonl")} == set(range(5))
    assert wtk(*arguments, "--resume").exit_code == 0
    assert read(tmp_path / "a.jsonl") == read(tmp_path / "whole.json")


@pytest.mark.parametrize("is_video", [False, True])
def test_a_disk_that_is_full_for_pictures_gives_one_message(tiny, scenes, tmp_path, monkeypatch, is_video):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(pictures, "save_drawn", full)
    monkeypatch.setattr(drawn_video, "draw_detections", full)
    source = write_clip(tmp_path / "a.mp4", [large(seed, 2) for seed in range(6)]) if is_video else scenes
    result = wtk(*command(tiny, source, tmp_path / "a.json"), "--pictures", tmp_path / "drawn")
    assert result.exit_code == 1 and result.stderr.count("No space left") == 1
    assert len(read(tmp_path / "a.json")) == 12 and not list(tmp_path.glob("drawn/*"))
