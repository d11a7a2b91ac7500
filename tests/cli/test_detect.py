import json
import shutil

import numpy as np
import pytest
from PIL import Image

from tests.support import scene, wtk
from toolkit.runtime.detections import box_iou


@pytest.fixture
def photos(scenes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(scenes, tmp_path / "my photos")


def detect(package, *arguments):
    return wtk("detect", package, *arguments, "--device", "cpu", "--batch", 2)


def test_results_are_coco_boxes_and_a_corrupt_image_is_reported(tiny, photos, tmp_path):
    (photos / "2.png").write_bytes(b"not a picture")
    result = detect(tiny, photos, "--pictures", "drawn")
    assert result.exit_code == 0 and "2.png cannot be read" in result.stderr
    rows = json.loads((tmp_path / "detections.json").read_text())
    assert [row["image_id"] for row in rows] == [0, 0, 1, 1, 3, 3, 4, 4, 5, 5]
    for row in rows:
        truth, (x, y, width, height) = scene(row["image_id"]), row["bbox"]
        box = truth.boxes[truth.labels.index(row["category_id"])]
        assert box_iou(box[None], np.float32([[x, y, x + width, y + height]]))[0, 0] > 0.9
    assert sorted(path.stem for path in (tmp_path / "drawn").iterdir()) == list("01345")
    assert np.abs(np.asarray(Image.open("drawn/0.jpg")) - scene(0).pixels.astype(int)).mean() > 5
    assert detect(tiny, photos, "--pictures", "drawn", "--strict").exit_code == 1


def test_annotations_lend_their_ids(tiny, photos, tmp_path):
    known = {
        "images": [{"id": 100 + seed, "file_name": f"{seed}.png"} for seed in range(6)],
        "categories": [{"id": 7, "name": "blue"}, {"id": 8, "name": "red"}, {"id": 9, "name": "green"}],
        "annotations": [],
    }
    (tmp_path / "known.json").write_text(json.dumps(known))
    rows = json.loads(detect(tiny, photos, "--annotations", "known.json", "--json").stdout)
    assert {(row["category_name"], row["category_id"]) for row in rows} == {
        ("blue", 7),
        ("red", 8),
        ("green", 9),
    }
    assert {row["image_id"] for row in rows} == set(range(100, 106))


def test_nothing_that_wtk_did_not_make_is_replaced(tiny, photos, tmp_path):
    (tmp_path / "mine.json").write_text("[]")
    assert detect(tiny, photos, "-o", "mine.json").exit_code == 2
    Image.fromarray(scene(9).pixels).save(photos / "9.jpg")
    before = (photos / "9.jpg").read_bytes()
    assert detect(tiny, photos, "--pictures", photos).exit_code == 2
    assert ((tmp_path / "mine.json").read_text(), (photos / "9.jpg").read_bytes()) == ("[]", before)


def test_pictures_inside_the_folder_are_not_taken_for_images_and_namesakes_both_get_one(tiny, photos):
    Image.fromarray(scene(9).pixels).save(photos / "0.bmp")
    for _ in range(2):
        assert "in 7 images" in detect(tiny, photos, "--pictures", photos / "drawn").stdout
    assert {"0.bmp.jpg", "0.png.jpg", "1.jpg"} < {path.name for path in (photos / "drawn").iterdir()}


def test_earlier_results_stay_when_no_image_can_be_read(tiny, photos, tmp_path):
    detect(tiny, photos / "0.png")
    (photos / "0.png").write_bytes(b"")
    assert detect(tiny, photos / "0.png").exit_code == 2
    assert len(json.loads((tmp_path / "detections.json").read_text())) == 2
