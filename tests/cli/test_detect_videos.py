import json
import shutil

import pytest

import toolkit
from tests.runtime.media import large, write_clip
from tests.support import scene, wtk

FIRST_SCENES = {"a.mp4": 0, "a.mkv": 1, "day 2/b.MP4": 2}


@pytest.fixture
def videos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "videos/day 2").mkdir(parents=True)
    for name, first in FIRST_SCENES.items():
        write_clip(tmp_path / "videos" / name, [large(first + at, 2) for at in range(8)])
    (tmp_path / "videos/._a.mp4").write_bytes(b"junk")
    return tmp_path / "videos"


def labels_in(text):
    found = {}
    for row in map(json.loads, text.splitlines()):
        found.setdefault(row["source"], {}).setdefault(row["frame"], set()).add(row["category_id"])
    return found


def expected(first):
    return {at: set(scene(first + at).labels) for at in range(8)}


def test_a_folder_of_videos_gives_each_ones_results_and_copy(tiny, videos):
    for _ in range(2):  # the copies are not taken for input
        result = wtk("detect", tiny, videos, "--pictures", videos / "drawn")
        assert result.exit_code == 0, result.stderr
        found = labels_in((videos.parent / "detections.jsonl").read_text())
        assert found == {name: expected(first) for name, first in FIRST_SCENES.items()}
    assert result.stderr.count("ended") == 3 and "in 24 frames" in result.stdout
    for name in "a.mp4.mp4", "a.mkv.mp4", "day 2/b.mp4":
        assert len(list(toolkit.frames(videos / "drawn" / name, decode="cpu"))) == 8


def test_sources_get_names_that_tell_them_apart(tiny, videos):
    shutil.copy(videos / "a.mkv", videos / "day 2")
    given = [videos / "a.mkv", videos / "day 2/a.mkv", f"gate={videos / 'a.mp4'}"]
    found = labels_in(wtk("detect", tiny, *given, "--json").stdout)
    assert found == {"a.mkv#1": expected(1), "a.mkv#2": expected(1), "gate": expected(0)}


def test_a_file_that_is_no_video_costs_the_others_nothing(tiny, videos):
    (videos / "bad.mp4").write_bytes(b"junk")
    (videos / "empty.mp4").touch()
    result = wtk("detect", tiny, videos, "-o", "out.jsonl")
    assert "empty.mp4 is empty" in result.stderr
    assert result.exit_code == 1 and "'bad.mp4' has failed" in result.stderr
    assert set(labels_in((videos.parent / "out.jsonl").read_text())) == set(FIRST_SCENES)


def test_videos_beside_images_are_named_as_left_out(tiny, videos, scenes):
    shutil.copy(scenes / "0.png", videos)
    result = wtk("detect", tiny, videos)
    assert "leaves out its 3 videos" in result.stderr and "in 1 image" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["videos", "--resume"], "--resume needs"),
        (["videos", "gone.mp4"], "does not exist"),
        (["n=videos/a.mp4", "n.mp4=videos/a.mkv", "--pictures", "drawn"], "both be drawn"),
        (["cam:1=rtsp://me:secret@127.0.0.1:1/secret", "videos"], "does not exist"),
        (["me:secret@127.0.0.1:1/a"], "does not exist"),
        (["videos", "--fps", "0"], "above 0"),
        (["0.png", "--fps", "5"], "needs videos or cameras"),
        (["videos", "0.png"], "not a video"),
        (["videos", "--annotations", "0.png"], "these are videos"),
    ],
)
def test_bad_input_is_refused(tiny, videos, scenes, arguments, words):
    shutil.copy(scenes / "0.png", videos.parent)
    result = wtk("detect", tiny, *arguments)
    assert result.exit_code == 2 and words in result.stderr and "secret" not in result.stderr
