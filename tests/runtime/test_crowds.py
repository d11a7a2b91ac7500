"""Pictures with thousands of objects, from export to mAP."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import toolkit
from tests.support import export_model, wtk, zoo
from toolkit.engine.run import build_engine

SIDE, STEP = 400, 6
WAYS = [("ort", "cpu"), ("torch", "cpu")]
WAYS += [pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("trt", "ort", "torch")]
OPTIONS = {"size": (SIDE, SIDE), "head": "yolov8"}


def centres(count):
    across = SIDE // STEP - 1
    return STEP * (1 + np.c_[np.arange(count) % across, np.arange(count) // across])


def spots(count):
    """Each object has its best candidate, and four weaker ones beside it. Those of odd places score 0.8."""
    pixels, (x, y) = np.zeros((SIDE, SIDE, 3), np.uint8), centres(count).T
    for dx, dy in (0, 1), (1, 0), (0, -1), (-1, 0):
        pixels[y + dy, x + dx, 0] = 210
    pixels[y, x, 0] = 255 - 25 * (np.arange(count) % 2)
    return pixels


def assert_found(found, places):
    middles = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2 - 0.5
    assert sorted(middles.tolist()) == sorted(places.tolist())


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    Image.fromarray(spots(450)).save((folder := tmp_path_factory.mktemp("crowd")) / "0.png")
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory, images):
    return export_model(zoo("Spots"), tmp_path_factory.mktemp("spots"), images, ["fp32"], **OPTIONS).folder


@pytest.mark.parametrize(("backend", "device"), WAYS)
def test_every_object_is_found_and_each_request_has_its_own_threshold(
    exported, backend, device, tmp_path, caplog
):
    folder = shutil.copytree(exported, tmp_path / "package")
    if backend == "trt":
        build_engine(folder, "fp32", [1, 4])
    counts = [4200, 0, 1000]
    with toolkit.load(
        folder, backend, precision="fp32", device=device, max_batch=4, decode="cpu"
    ) as detector:
        for way in detector, detector.stream:
            for found, count in zip(way(list(map(spots, counts * 3))), counts * 3, strict=True):
                assert_found(found, centres(count))
        futures = [detector.submit(spots(500), [0.5, 0.9][turn % 2]) for turn in range(24)]
        for turn, future in enumerate(futures):
            assert_found(future.result(), centres(500)[:: 1 + turn % 2])
        assert not detector.notes and not caplog.text

        flooded = np.zeros((SIDE, SIDE, 3), np.uint8)
        flooded[:100, :, 0] = 255
        assert all(map(len, detector([flooded]) + detector([flooded])))
        assert (
            caplog.text.count("An image has 40,000 candidates above the threshold")
            == len(detector.notes)
            == 1
        )


def test_a_reference_holds_only_what_nms_keeps(exported):
    with np.load(exported / "reference.npz") as reference:
        assert reference["arr_1"].shape[1] < SIDE * SIDE / 10


@pytest.mark.parametrize("nms", [False, True])
def test_agnostic_suppresses_across_classes(exported, tmp_path, nms):
    pixels = np.zeros((SIDE, SIDE, 3), np.uint8)
    pixels[50, 50, 0], pixels[50, 51, 1] = 255, 240
    Image.fromarray(pixels).save(tmp_path / "pair.png")
    flags = "--size", SIDE, "--head", "yolov8", "--precision", "fp32", "--images", tmp_path
    result = wtk("export", zoo("Spots"), "-o", tmp_path / "out", *flags, "--agnostic", *["--nms"] * nms)
    assert "NMS at IoU 0.45 across classes" in result.stdout
    assert ("NMS in the graph takes at most 1,024 candidates" in result.stdout) == nms
    for folder, labels in (exported, [0, 1]), (tmp_path / "out", [0]):
        with toolkit.load(folder, "ort", device="cpu", max_batch=1) as detector:
            assert detector(pixels)[0].labels.tolist() == labels


def test_nms_in_the_graph_is_refused_for_a_crowd(images, tmp_path):
    flags = "--size", SIDE, "--head", "yolov8", "--images", images, "--nms"
    result = wtk("export", zoo("Spots"), "-o", tmp_path / "out", *flags)
    assert result.exit_code == 1 and "best 1,024 candidates" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("model", "flags", "complaint"),
    [
        ("Spots", ["--head", "raw", "--nms"], "need boxes"),
        ("FinalSpots", ["--head", "detr-sigmoid", "--agnostic"], "Add --iou"),
    ],
)
def test_a_flag_for_nms_is_not_ignored(scenes, tmp_path, model, flags, complaint):
    result = wtk("export", zoo(model), "-o", tmp_path / "out", "--size", 96, "--images", scenes, *flags)
    assert result.exit_code == 2 and complaint in result.stderr


def test_a_models_own_limit_says_when_it_binds(exported, tmp_path, caplog):
    path = shutil.copytree(exported, tmp_path / "package") / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_detections": 100}))
    with toolkit.load(path.parent, "ort", device="cpu", max_batch=1) as detector:
        assert len(detector(spots(100))[0]) == 100 and not caplog.text
        assert len(detector(spots(450))[0]) == 100
    assert "has 450 boxes, and the model's own limit keeps 100" in caplog.text


def test_a_graph_that_keeps_only_its_best_rows_says_when_all_of_them_pass(images, tmp_path, caplog):
    package = export_model(
        zoo("FinalSpots"), tmp_path, images, ["fp32"], size=(SIDE, SIDE), head="detr-sigmoid"
    )
    with toolkit.load(package.folder, "ort", device="cpu", max_batch=1) as detector:
        assert len(detector(spots(4200), 0.9)[0]) == 2100
        caplog.clear()
        assert len(detector(spots(4200), 0.75)[0]) == 3840 and "best 3,840 candidates" in caplog.text


def test_a_perfect_model_scores_100_on_a_crowd(exported, images, tmp_path):
    boxes = [[x - 3.5, y - 3.5, 8, 8] for x, y in centres(450).tolist()]
    annotations = {
        "images": [{"id": 1, "file_name": "0.png", "width": SIDE, "height": SIDE}],
        "categories": [{"id": 0, "name": "0"}, {"id": 1, "name": "1"}],
        "annotations": [
            {"id": at, "image_id": 1, "category_id": 0, "bbox": box} for at, box in enumerate(boxes)
        ],
    }
    (path := tmp_path / "instances.json").write_text(json.dumps(annotations))
    flags = "--backends", "ort", "--modes", "tuned", "--device", "cpu", "--batch", 1, "--quick"
    result = wtk("compare", exported, "-o", tmp_path, "--images", images, "--annotations", path, *flags)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["inputs"]["reference_map"] == report["rows"][0]["accuracy"]["map"] == 100
    assert "counts up to 1,350 boxes of a class" in " ".join(result.stdout.split())
