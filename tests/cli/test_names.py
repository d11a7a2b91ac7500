"""`--names`, for a model that holds no class names."""

import json

import pytest

import toolkit
from tests.export.onnx_files import save
from tests.support import SIZE, TINY, scene, wtk
from tests.zoo import Packed, Yolov8
from toolkit.package.folder import open_package

COLOURS = "red", "green", "blue"
CATEGORIES = [{"id": 9, "name": "blue"}, {"id": 1, "name": "red"}, {"id": 2, "name": "green"}]


@pytest.fixture(scope="module")
def nameless(tmp_path_factory):
    return save(Yolov8(), tmp_path_factory.mktemp("nameless") / "model.onnx", (1, 3, SIZE, SIZE))


def export(model, folder, scenes, *flags):
    return wtk("export", model, "-o", folder, "--images", scenes, "--precision", "fp32", *flags)


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("classes.txt", "red\r\ngreen \r\nblue\r\n\r\n".encode("utf-16")),
        ("data.yaml", b"names: {2: blue, 0: red, 1: green}"),
        ("instances.json", json.dumps({"images": [], "annotations": [], "categories": CATEGORIES}).encode()),
    ],
)
def test_results_carry_the_names(nameless, scenes, tmp_path, file, content):
    (tmp_path / file).write_bytes(content)
    assert "numbered" not in export(nameless, tmp_path / "out", scenes, "--names", tmp_path / file).stderr
    with toolkit.load(tmp_path / "out", device="cpu", max_batch=1) as detector:
        assert detector.labels == COLOURS
        assert sorted(detector(scene(1).pixels)[0].labels) == sorted(scene(1).labels)


def test_export_says_that_a_model_has_none(nameless, scenes, tmp_path):
    result = export(nameless, tmp_path, scenes)
    assert "--names FILE gives them" in " ".join(result.stderr.split())
    assert "".join(result.stdout.split()).endswith(f"Next:wtkcompare{tmp_path}--images{scenes}")


def test_they_replace_a_models_own_and_it_stays_the_reference(scenes, tmp_path):
    (names := tmp_path / "names.txt").write_text("rot\ngrün\nblau", "utf-8")
    flags = f"--size {SIZE} --precision fp32 --backends ort --modes tuned --batch 1 --quick --json".split()
    result = wtk("compare", TINY, "-o", tmp_path / "out", "--images", scenes, "--names", names, *flags)
    assert open_package(tmp_path / "out").manifest.labels == ("rot", "grün", "blau")
    report = json.loads(result.stdout)
    assert "has changed" not in result.stderr and report["rows"][0]["accuracy"]["matched"] == 1
    assert "--names names.txt" in report["command"] and str(tmp_path) not in report["command"]


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("a.txt", "red\ngreen", "lists 2 classes, and the model has 3"),
        ("a.txt", "\n", "no list of classes"),
        ("a.json", '[\n"red"\n]', "lacks a list of images, annotations or categories"),
        ("a.yaml", "names: {1: red, 2: green, 3: blue}", "from label 0 on"),
    ],
)
def test_a_list_that_does_not_fit_is_refused(nameless, scenes, tmp_path, file, content, words):
    (tmp_path / file).write_text(content)
    result = export(nameless, tmp_path / "out", scenes, "--names", tmp_path / file)
    assert result.exit_code == 2 and words in " ".join(result.stderr.split())


@pytest.mark.parametrize("first", [0, 1])
def test_coco_ids_must_be_the_labels_of_a_model_that_does_not_count_its_classes(first, scenes, tmp_path):
    model = save(Packed(), tmp_path / "model.onnx", (1, 3, SIZE, SIZE))
    categories = [{"id": number, "name": name} for number, name in enumerate(COLOURS, first)]
    (file := tmp_path / "coco.json").write_text(
        json.dumps({"images": [], "annotations": [], "categories": categories})
    )
    result = export(model, tmp_path / "out", scenes, "--names", file)
    if first:
        assert result.exit_code == 2 and "may be the ids in --names" in " ".join(result.stderr.split())
    else:
        assert open_package(tmp_path / "out").manifest.labels == COLOURS
