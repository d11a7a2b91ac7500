"""mAP with values worked out by hand."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from toolkit import BadInput, Detections
from toolkit.accuracy import pairing
from toolkit.accuracy.annotations import annotated_images, read_annotations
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


def with_boxes(*boxes):
    return COCO | {
        "annotations": [a | {"bbox": box} for a, box in zip(COCO["annotations"], boxes, strict=False)]
    }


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
    annotations = read_annotations(data / name, find_images(data / "images"))
    truth = GroundTruth(annotations, SimpleNamespace(head="yolov8", labels=labels))
    return truth.mean_ap(results or [found([*CAT, 0.9, cat]), found(), found([*DOG, 0.9, dog])])


@pytest.mark.parametrize("name", ["coco.json", "labels", "data.yaml"])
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
        (
            COCO | {"images": [*COCO["images"], {"id": "7", "file_name": "b.png"}]},
            "b.png.*'a.png' has id 7 too",
        ),
        (COCO | {"categories": [*COCO["categories"], {"id": 17, "name": "ox"}]}, "ox.*'Cat' has id 17 too"),
        (COCO | {"categories": [{"id": 17, "name": "cat"}, {"id": 18, "name": "cat"}]}, "ids 17 and 18"),
        (COCO | {"categories": [{"id": 17.5, "name": "cat"}]}, "17.5 is not a whole number"),
        (COCO | {"annotations": [*COCO["annotations"], COCO["annotations"][0] | {"image_id": 55}]}, "55"),
        (with_boxes([0.05, 0.1, 0.2, 0.2], [0.5, 0.4, 0.4, 0.5]), r"0.05, 0.1.*fractions"),
        (with_boxes(CAT, DOG), r"100, 40, 180, 90.*two corners"),
        (with_boxes([30, 20, 40, 20], [140, 65, 80, 50]), r"140, 65.*a centre"),
        (with_boxes([100, 100, 400, 200], [1000, 400, 800, 500]), "leaves its image"),
        (with_boxes([50, 30, -40, -20], DOG), "not x, y, width and height"),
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
        boxes = read_annotations(tmp_path / "labels", find_images(folder)).boxes
        assert [len(each) for each in boxes.values()] == [1, 0]


def test_names_that_differ_only_in_case_stay_apart(data):
    (data / "data.yaml").write_text("names: [a, A]")
    assert score(data, "labels", labels=("x", "A", "a")) == 100


def test_an_unnamed_background_label_is_not_guessed_at(data):
    with pytest.raises(BadInput, match="no names to match them by"):
        score(data, "labels", labels=("0", "1", "2"))


@pytest.mark.parametrize("typed", [float, str, lambda number: f"{number}.0"])
@pytest.mark.parametrize("keys", ["image_id category_id", "id width height"])
def test_ids_and_sizes_may_be_floats_or_strings(data, typed, keys):
    def retype(entry):
        return {key: typed(value) if key in keys.split() else value for key, value in entry.items()}

    (data / "coco.json").write_text(json.dumps({key: list(map(retype, each)) for key, each in COCO.items()}))
    assert score(data, "coco.json") == 100


@pytest.mark.parametrize(
    ("shape", "seen"), [("", " 2"), *(("\nkpt_shape: [2, {}]", s) for s in ("", " 2", " .9"))]
)
def test_a_pose_is_its_box(data, shape, seen):
    (data / "data.yaml").write_text("names: [hot dog, cat]" + shape.format(3 if seen else 2))
    (data / "labels" / "a.txt").write_text(f"1 0.15 0.2 0.2 0.2 0.1 0.15{seen} 0.2 0.25{seen}")
    (data / "labels" / "sub" / "é.txt").write_text(f"0 0.7 0.65 0.4 0.5 0.6 0.5{seen} 0 0{seen}")
    assert score(data, "labels") == score(data, "data.yaml") == 100


def test_labels_that_could_be_poses_or_outlines_are_outlines_by_a_yaml_and_else_refused(data, caplog):
    (data / "labels" / "a.txt").write_text("1 .45 .45 .55 .45 .55 .55 .45 .55")
    (data / "labels" / "sub" / "é.txt").unlink()
    images = find_images(data / "images")
    assert read_annotations(data / "labels", images).boxes[0][0].xywh == pytest.approx((90, 45, 20, 10))
    assert "read as an outline" in caplog.text
    (data / "data.yaml").unlink()
    with pytest.raises(BadInput, match=r"a.txt, line 1 could be an outline.*kpt_shape: \[2, 2\]"):
        read_annotations(data / "labels", images)


def test_a_data_yaml_does_not_borrow_labels_from_another_split(data):
    (data / "labels").rename(data / "train")
    with pytest.raises(BadInput, match=r"no label file for any image, such as .*labels/sub"):
        score(data, "data.yaml")


def test_one_odd_box_among_many_is_a_warning(data, caplog):
    first = COCO["annotations"][0]
    entries = [first | {"bbox": [150, 10, 40, 20]}] * 20 + [first | {"bbox": [0, 0, 0.5, 0.8]}]
    (data / "coco.json").write_text(json.dumps(COCO | {"annotations": entries}))
    assert len(read_annotations(data / "coco.json", find_images(data / "images")).boxes[0]) == 21
    assert "in fractions" in caplog.text


@pytest.mark.parametrize(
    "lines",
    ["val: images", "path: /elsewhere\nval: images", "val: ../images", "val: [images]", "val: val.txt"],
)
def test_a_data_yaml_finds_its_validation_images(data, lines):
    (data / "val.txt").write_text("./images/a.png\r\n./images/empty.png\r\n./images/sub/é.png\r\n")
    (data / "data.yaml").write_text(f"{lines}\ntrain: absent\nnames: {{0: hot dog, 1: cat}}")
    images = annotated_images(data / "data.yaml")
    assert images == find_images(data / "images")
    assert [len(each) for each in read_annotations(data / "data.yaml", images).boxes.values()] == [1, 0, 1]


@pytest.mark.parametrize("name", ["coco.json", "data.yaml"])
def test_deep_nesting_is_named(data, name):
    (data / name).write_text("names: " * (name == "data.yaml") + "[" * 20_000)
    with pytest.raises(BadInput, match=f"{name}.*nested too deeply"):
        score(data, name)


def test_pairing_does_work_in_proportion_to_the_names_even_if_they_all_repeat(monkeypatch):
    calls, parts = [], pairing._parts
    monkeypatch.setattr(pairing, "_parts", lambda name: calls.append(name) or parts(name))
    names = [f"clip{index}/0001.jpg" for index in range(5000)]
    pairs = pairing.pair_up([Path("/data", name) for name in names], names[::-1], Path("coco.json"))
    assert pairs == {index: 4999 - index for index in range(5000)} and len(calls) == 10_000
