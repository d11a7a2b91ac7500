"""mAP with values worked out by hand."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from toolkit import BadInput, Detections
from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.images.finding import find_images

CAT, DOG = [10, 10, 50, 30], [100, 40, 180, 90]
COCO = {
    "images": [
        {"id": 7, "file_name": "a.png", "width": 200, "height": 100},
        {"id": 3, "file_name": "C:\\data\\sub\\é.PNG"},
        {"id": 5, "file_name": "empty.png"},
        {"id": 9, "file_name": "not-here.png"},
    ],
    "categories": [{"id": 17, "name": "Cat"}, {"id": 18, "name": "hot_dog"}],
    "annotations": [
        {"image_id": 7, "category_id": 17, "bbox": [10, 10, 40, 20]},
        {"image_id": 3, "category_id": 18, "bbox": [100, 40, 80, 50]},
        {"image_id": 9, "category_id": 18, "bbox": [1, 1, 5, 5]},
    ],
}
CAT_LINE = "1 0.15 0.2 0.2 0.2\n"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "images" / "sub").mkdir(parents=True)
    (tmp_path / "labels" / "sub").mkdir(parents=True)
    for name in ("a.png", "empty.png", "sub/é.png"):
        Image.new("RGB", (200, 100)).save(tmp_path / "images" / name)
    (tmp_path / "coco.json").write_text(json.dumps(COCO))
    (tmp_path / "labels" / "a.txt").write_text(CAT_LINE)
    (tmp_path / "labels" / "sub" / "é.txt").write_text("0 0.7 0.65 0.4 0.5")
    (tmp_path / "data.yaml").write_text("names: [hot dog, cat]")
    return tmp_path


def found(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.int32))


def score(data, name, results=None, labels=("bird", "cat", "hot dog"), cat=1, dog=2):
    annotations = read_annotations(data / name, data / "images", find_images(data / "images"))
    truth = GroundTruth(annotations, SimpleNamespace(head="yolov8", labels=labels))
    return truth.mean_ap(results or [found([*CAT, 0.9, cat]), found(), found([*DOG, 0.9, dog])])


@pytest.mark.parametrize("name", ["coco.json", "labels"])
class TestBothFormats:
    def test_classes_are_matched_by_name(self, data, name):
        assert score(data, name) == 100
        assert score(data, name, cat=2, dog=1) == 0

    def test_a_false_box_on_an_image_without_boxes_counts(self, data, name):
        # It outranks the true cat, which halves the cat's precision.
        results = [found([*CAT, 0.8, 1]), found([*CAT, 0.9, 1]), found([*DOG, 0.9, 2])]
        assert score(data, name, results) == 75

    def test_a_loose_box_passes_only_some_thresholds(self, data, name):
        # An IoU of 0.725 passes five of the ten.
        assert score(data, name, [found([10, 10, 39, 30, 0.9, 1]), found(), found([*DOG, 0.9, 2])]) == 75

    def test_a_model_that_finds_nothing_scores_0(self, data, name):
        assert score(data, name, [found()] * 3) == 0

    def test_a_class_that_the_model_lacks_scores_0_with_a_warning(self, data, name, caplog):
        assert score(data, name, labels=("bird", "cat", "fox")) == 50
        assert "no class named hot" in caplog.text
        with pytest.raises(BadInput, match="none of the model's"):
            score(data, name, labels=("x", "y", "z"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_line_ends(data, encoding):
    text = json.dumps(COCO, indent=1, ensure_ascii=False)
    (data / "coco.json").write_text(text, encoding, newline="\r\n")
    (data / "labels" / "a.txt").write_text(f"\n{CAT_LINE}\n", encoding, newline="\r")
    (data / "labels" / "classes.txt").write_text("hot dog \ncat\n\n", encoding, newline="\r\n")
    assert score(data, "coco.json") == score(data, "labels") == 100


@pytest.mark.parametrize(
    "line",
    [
        "1\t0.15\t0.2\t0.2\t0.2 ",
        "1.0, 1.5e-1, .2, .2, .2",
        "1 0,15 0,2 0,2 0,2",
        "1;0,15;0,2;0,2;0,2",
        "1 0.05 0.1 0.25 0.1 0.25 0.3 0.05 0.3",
    ],
)
def test_ways_of_writing_a_yolo_line(data, line):
    (data / "labels" / "a.txt").write_text(line)
    assert score(data, "labels") == 100


@pytest.mark.parametrize(
    "line", ["1 30 20 40 20", "cat .1 .1 .1 .1", "1 .1 .1 .1", "1 .1 .1 .1 .1 .9", "5 .1 .1 .1 .1"]
)
def test_a_bad_yolo_line_is_named(data, line):
    (data / "labels" / "a.txt").write_text(CAT_LINE + line)
    with pytest.raises(BadInput, match=r"a.txt, line 2"):
        score(data, "labels")


def test_cocos_80_and_91_ids_are_bridged_when_one_side_has_no_names(data):
    numbers = tuple(map(str, range(91)))
    assert score(data, "coco.json", labels=numbers, cat=17, dog=18) == 100
    (data / "data.yaml").unlink()
    (data / "labels" / "a.txt").write_text(CAT_LINE.replace("1 ", "15 ", 1))
    assert score(data, "labels", labels=("N/A", "person", *numbers[2:]), cat=17, dog=1) == 100
    ids = [index for index in range(1, 91) if index not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
    (data / "coco.json").write_text(
        json.dumps(COCO | {"categories": [{"id": i, "name": f"c{i}"} for i in ids]})
    )
    assert score(data, "coco.json", labels=numbers[:80], cat=15, dog=16) == 100


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ([{"image_id": 7, "score": 1}], "not results"),
        (COCO | {"annotations": [{"image_id": 7, "category_id": 17}]}, "bad entry.*bbox"),
        (COCO | {"images": [{"id": 7, "file_name": "other.png"}]}, "no box for any image"),
        (COCO | {"images": [COCO["images"][0] | {"width": 100, "height": 200}]}, "200x100 when upright"),
    ],
)
def test_coco_that_cannot_be_right_is_refused(data, content, complaint):
    (data / "coco.json").write_text(json.dumps(content))
    with pytest.raises(BadInput, match=complaint):
        score(data, "coco.json")


def test_a_namesake_in_another_split_lends_no_boxes(tmp_path):
    for name in (
        "images/val/1.png",
        "images/val/2.png",
        "labels/val/1.txt",
        "labels/train/1.txt",
        "labels/train/2.txt",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("png"):
            Image.new("RGB", (8, 8)).save(tmp_path / name)
        else:
            (tmp_path / name).write_text(CAT_LINE * (1 if "val" in name else 3))
    for folder in (tmp_path / "images", tmp_path / "images" / "val"):
        boxes = read_annotations(tmp_path / "labels", folder, find_images(folder)).boxes
        assert [len(each) for each in boxes.values()] == [1, 0]


def test_names_that_differ_only_in_case_stay_apart(data):
    (data / "data.yaml").write_text("names: [a, A]")
    assert score(data, "labels", labels=("x", "A", "a")) == 100


def test_an_unnamed_background_label_is_not_guessed_at(data):
    with pytest.raises(BadInput, match="no names to match them by"):
        score(data, "labels", labels=("0", "1", "2"))
