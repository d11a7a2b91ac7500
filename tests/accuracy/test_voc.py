"""Pascal VOC, and annotations that would give a wrong mAP without a word."""

import json

import numpy as np
import pytest
from PIL import Image

from toolkit import BadInput, Detections
from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.package.folder import open_package

BOXES = {"red": (21, 33, 31, 43), "green": (61, 77, 71, 87), "blue": (97, 45, 107, 55)}


@pytest.fixture
def images(tmp_path):
    Image.new("RGB", (128, 128)).save(tmp_path / "a.png")
    (tmp_path / "labels").mkdir()
    return [tmp_path / "a.png"]


def voc(name, corners, more=""):
    box = "".join(
        f"<{tag}>{n}</{tag}>" for tag, n in zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True)
    )
    return f"<object>{more}<name> {name} </name><bndbox>{box}</bndbox></object>"


def from_one(name, more=""):
    return voc(name, np.add(BOXES[name], (1, 1, 0, 0)), more)


def read(images, text, name="a.xml", encoding="utf-8"):
    (images[0].parent / "labels" / name).write_text(text, encoding)
    return read_annotations(images[0].parent / "labels", images)


def score(tiny, annotations, boxes, labels):
    found = Detections(
        np.float32(boxes), np.linspace(0.9, 0.6, len(boxes), dtype=np.float32), np.int32(labels)
    )
    return GroundTruth(annotations, open_package(tiny).manifest).mean_ap([found])


@pytest.mark.parametrize(
    ("name", "encoding"), [("a.xml", "utf-8-sig"), ("A.XML", "utf-16"), ("a.png.xml", "cp1252")]
)
def test_vocs_pixels_from_1_score_100(tiny, images, name, encoding):
    part = "<part><name>hand</name><bndbox><xmin>1</xmin></bndbox></part>"
    objects = "".join(from_one(each, part) for each in BOXES)
    text = f'\n<?xml version="1.0"?><annotation><folder>caf\xe9</folder>{objects}</annotation>'
    assert score(tiny, read(images, text, name, encoding), list(BOXES.values()), [0, 1, 2]) == 100


def test_a_zero_or_a_fraction_means_edges(tiny, images):
    annotations = read(images, f"<annotation>{voc('red', (0, 33, 10.5, 43))}</annotation>")
    assert score(tiny, annotations, [(0, 33, 10.5, 43)], [0]) == 100


def test_a_difficult_object_counts_neither_way_and_excuses_no_other_box(tiny, images):
    hard = voc("red", (61, 61, 120, 120), "<difficult>1</difficult>")
    annotations = read(images, f"<annotation>{from_one('red')}{hard}</annotation>")
    assert score(tiny, annotations, [BOXES["red"]], [0]) == 100
    assert score(tiny, annotations, [(60, 60, 120, 120), BOXES["red"]], [0, 0]) == 100
    assert score(tiny, annotations, [(70, 70, 80, 80), BOXES["red"]], [0, 0]) == 50


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<annotation><object>", "not well-formed"),
        ("<annotations><image/></annotations>", "where Pascal VOC has"),
        (f"<annotation>{voc('red', (30, 5, 20, 9))}</annotation>", "object 1, lacks"),
        (f"<annotation>{voc('red', (0.1, 0.1, 0.5, 0.5))}</annotation>", "not in the pixels"),
        ("<annotation><size><width>64</width><height>128</height></size></annotation>", "image of 64x128"),
        (f"<annotation>{from_one('red', '<difficult>1</difficult>')}</annotation>", "marked difficult"),
    ],
)
def test_what_is_wrong_in_voc_is_named(images, text, complaint):
    with pytest.raises(BadInput, match=complaint):
        read(images, text)


def test_yolo_lines_of_corners_are_refused_and_large_boxes_are_not(images):
    for scale in 128, 1:
        lines = (" ".join(map(str, [0, *np.divide(box, scale)])) for box in BOXES.values())
        with pytest.raises(BadInput, match="two corners"):
            read(images, "\n".join(lines), "a.txt")
    assert len(read(images, "0 0.5 0.5 0.9 0.8\n0 0.4 0.45 0.8 0.9", "a.txt").objects) == 2


def test_lines_that_could_be_either_are_not_read_in_silence(images, caplog):
    read(images, "0 0.5 0.5 0.2 0.2\n0 0.5 0.5 0.9 0.8", "a.txt")
    assert not caplog.text
    read(images, "0 0.164 0.258 0.242 0.336\n0 0.477 0.602 0.555 0.68", "a.txt")
    assert "could be two corners" in caplog.text


@pytest.mark.parametrize("crowds", [0, 6])
def test_a_large_share_of_crowds_is_explained(images, caplog, crowds):
    entries = [
        {"image_id": 1, "category_id": 1, "bbox": [9 * at, 9, 8, 8], "iscrowd": int(at < crowds)}
        for at in range(7)
    ]
    known = {
        "images": [{"id": 1, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "red"}],
        "annotations": entries,
    }
    (path := images[0].with_suffix(".json")).write_text(json.dumps(known))
    read_annotations(path, images)
    assert ("6 of the 7 objects" in caplog.text and "brush" in caplog.text) == bool(crowds)


def test_objects_count_in_a_wrapper_and_in_any_letter_case(tiny, images):
    objects = "".join(map(from_one, BOXES)).replace("object>", "Object>", 2)
    annotations = read(images, f"<annotation><objects>{objects}</objects></annotation>")
    assert len(annotations.boxes[0]) == len(BOXES)
    assert score(tiny, annotations, list(BOXES.values()), [0, 1, 2]) == 100
