import json

import pytest

from tests.runtime.media import large, write_clip
from tests.support import wtk


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip") / "gate.mp4", [large(seed, 2) for seed in range(12)])


def test_cameras_are_played_judged_and_priced(package, scenes, clip):
    flags = "--quick", "--batch", "1-2", "--images", scenes, "--device", "cpu", "--price", "2"
    result = wtk("compare", package, "--cameras", 3, "--clip", clip, "--fps", 20, "--p99", "2s", *flags)
    assert result.exit_code == 0, result.output
    text, said = (package / "report.json").read_text(), " ".join(result.stdout.split())
    report = json.loads(text)
    (row,) = [row for row in report["rows"] if row["load"]]
    (load,) = row["load"]
    assert (load["rate"], load["cameras"]["count"], report["verdict"]["cameras"]) == (60, 3, 3)
    assert load["requests"] == 2 * 60
    assert row["dollars_per_camera_month"] == pytest.approx(2 * 730 / 3, abs=0.01)
    assert "holds 3 cameras of 192x192 h264 at 20 frames a second" in said
    assert "would be the limit" in said and "$486.67 a camera for a month" in said
    # Its B-frames are in the latency, since that counts from when a frame was due.
    assert load["p99_ms"] >= 1000 * report["settings"]["arrivals"]["input"]["held_frames"] / 20 > 0
    assert str(clip.parent) not in text and "Least" in (package / "report.html").read_text()
    again = wtk("report", package, "--p99", "1ms")
    assert again.exit_code == 1 and "With 3 cameras its" in " ".join(again.stdout.split())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--cameras", "4"], "needs a video"),
        (["--clip", "CLIP"], "are for --cameras"),
        (["--cameras", "0", "--clip", "CLIP"], "no number of cameras"),
        (["--cameras", "4", "--clip", "gone.mp4"], "is not a file"),
        (["--cameras", "4", "--clip", "rtsp://me:secret@127.0.0.1:1/a"], "rtsp://127.0.0.1:1 is not a file"),
        (["--cameras", "4", "--clip", __file__], "as a video"),
        (["--cameras", "4", "--clip", "CLIP", "--fps", "0"], "out of range"),
        (["--cameras", "4", "--clip", "CLIP", "--rate", "5"], "with a rate"),
        (["--cameras", "4", "--clip", "CLIP", "--price", "no such GPU=1"], "names no machine"),
    ],
)
def test_bad_flags_are_refused(tiny, clip, flags, words):
    result = wtk("compare", tiny, *(clip if each == "CLIP" else each for each in flags))
    assert result.exit_code == 2 and words in result.stderr
