"""`--tile` in `wtk detect`, `wtk compare` and `wtk triton`."""

import json

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.runtime.media import write_clip
from tests.support import SIZE, TINY, patchwork, save_annotations, wtk
from toolkit.runtime.detections import box_iou

PICTURES = 3
FLAGS = "--device", "cpu", "--quick", "--batch", "1-2"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    for seed in range(PICTURES):
        Image.fromarray(patchwork(seed).pixels).save(folder / f"{seed}.png")
    return folder


@pytest.fixture(scope="module")
def annotated(tmp_path_factory, large):
    path = tmp_path_factory.mktemp("labels") / "large.json"
    save_annotations(path, [patchwork(seed) for seed in range(PICTURES)])
    return "--images", large, "--annotations", path


def test_detect_names_tile_for_shrunk_pictures_and_then_finds_their_objects(tiny, large, scenes):
    def detect(*arguments):
        return wtk("detect", tiny, *arguments, "--device", "cpu", "--json")

    said = " ".join(detect(large).stderr.split())
    assert said.count("700 by 420 pixels is shrunk 7.3 times") == 1 and "--tile 96x96" in said
    tiled = detect(large, "--tile", SIZE, "--overlap", 0.3)
    assert "shrunk" not in tiled.stderr + detect(scenes).stderr
    boxes = np.array([each["bbox"] for each in json.loads(tiled.stdout) if each["file_name"] == "1.png"])
    boxes[:, 2:] += boxes[:, :2]
    assert len(boxes) == 15 and box_iou(patchwork(1).boxes, boxes).max(1).min() > 0.85


@pytest.mark.parametrize("copies", [1, 2])
def test_detect_tiles_videos(tiny, tmp_path, copies):
    clips = [write_clip(tmp_path / f"{at}.mp4", [patchwork(0).pixels] * 2) for at in range(copies)]
    flags = "--device", "cpu", "-o", tmp_path / "found.jsonl"
    assert wtk("detect", tiny, *clips, *flags).stderr.count("shrunk") == 1
    assert "shrunk" not in wtk("detect", tiny, *clips, *flags, "--tile", SIZE).stderr
    lines = (tmp_path / "found.jsonl").read_text().splitlines()
    assert sum('"bbox"' in each for each in lines) == copies * 2 * 15


def test_compare_names_tile_for_shrunk_pictures(package, large):
    result = wtk("compare", package, "--images", large, *FLAGS, "--backends", "ort", "--modes", "tuned")
    said = " ".join(result.stdout.split())
    assert "Pictures are shrunk 7.3 times" in said and "3 of 3 images" in said and "try --tile" in said


def test_compare_times_and_scores_pictures_in_tiles(package, annotated, tmp_path):
    result = wtk("compare", package, *annotated, *FLAGS, "--tile", SIZE, "--p99", "10s", "--rate", 2)
    report = json.loads((package / "report.json").read_text())
    (row,) = report["rows"]
    assert result.exit_code == 0 and "Pass tile=(96, 96), overlap=0.2" in " ".join(result.stdout.split())
    assert row["accuracy"]["map"] > 80 and row["accuracy"]["matched"] == 1
    assert report["settings"]["tiles"] == {"size": [96, 96], "overlap": 0.2, "batch": 2}
    (load,) = row["load"]
    assert sum(int(size) * count for size, count in load["batches"].items()) == 55 * load["requests"]
    assert "in tiles of 96x96" in (package / "report.html").read_text()
    with toolkit.load(package, device="cpu") as detector:
        assert detector.max_batch == 2
    served = wtk("triton", package, "-o", tmp_path / "repo")
    assert "add --tile 96x96" in " ".join(served.stderr.split()) and "Batches of up to 2" in served.stdout


def test_auto_chooses_among_the_whole_picture_and_tile_sizes(annotated, tmp_path):
    flags = "--size", SIZE, "--tile", "auto", "-o", tmp_path
    result = wtk("compare", TINY, *flags, *annotated, *FLAGS)
    saved = json.loads((tmp_path / "report.json").read_text())
    found = {each["name"]: each for each in saved["candidates"]}
    assert result.exit_code == 0
    assert [each["tile"] for each in found.values()] == [None, [48, 48], [96, 96], [192, 192]]
    assert found["whole-picture"]["map"] < 10 and found[saved["chosen"]]["map"] > 70
    assert found["tile-48"]["p50_ms"] > found["tile-96"]["p50_ms"] > found["whole-picture"]["p50_ms"]
    names = {"toolkit": toolkit}
    exec(result.stdout.splitlines()[-1], names)
    with names["detector"] as detector:
        assert len(detector(patchwork(9).pixels, tile=tuple(found[saved["chosen"]]["tile"]))[0]) == 15
    again = wtk("report", tmp_path / "whole-picture", tmp_path / "tile-96", "--json")
    assert json.loads(again.stdout)["chosen"] == "tile-96"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("detect --overlap 0.3", "Add --tile"),
        ("detect --tile auto", "not one size"),
        ("detect --tile 8", "too small"),
        ("detect --tile 480,640", "480x640 for height x width"),
        ("detect --tile 96 --overlap 20", "from 0 to 0.75"),
        ("compare --tile auto", "Add --annotations"),
        ("compare --tile auto --sweep 96,128", "one input size"),
        ("triton --tile 96 --backend ort -o repo", "--backend wtk"),
    ],
)
def test_flags_that_cannot_work_are_refused(tiny, arguments, message):
    command, *flags = arguments.split()
    result = wtk(command, tiny, *flags)
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())
