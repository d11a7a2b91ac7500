"""Frames of other shapes than the canvas, against each family's own preprocessing."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import toolkit
from tests.families import FAMILIES, FITS, photographs, save_frames
from tests.sources.test_families import assert_agrees_on_the_gpu
from tests.support import export_model, wtk
from toolkit.accuracy.matching import match_results, pair_boxes
from toolkit.export.feeding import canvas_for
from toolkit.export.library_check import library_results
from toolkit.images.finding import find_images
from toolkit.images.fitting import fit, normalise
from toolkit.package.manifest import Recipe
from toolkit.sources.huggingface_processor import DETR, with_processing
from toolkit.sources.loading import load_source
from toolkit.sources.source import Source
from toolkit.system.progress import silent


def export_fit(name, folder, precisions):
    family = FITS[name](folder)
    images = save_frames(folder / "frames", family.frames)
    return family, export_model(
        family.model, folder / "package", images, precisions, size=None, **family.options
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_frames_get_the_boxes_of_the_familys_own_library(name, tmp_path, caplog):
    family, package = export_fit(name, tmp_path, ["fp32", "fp16"] if name.startswith("hf") else ["fp32"])
    # Export holds a YOLO against predict's default, which pads less than a square does.
    assert ("the model finds" in caplog.text) == (name == "yolo11") and "not checked" not in caplog.text
    assert package.manifest.format == 3
    for backend in "ort", "torch":
        with toolkit.load(package.folder, backend, device="cpu", max_batch=3) as detector:
            expected, found = family.results(detector)
        agreement = match_results(expected, found)
        assert agreement.paired >= 4 and not agreement.contradicts("fp32")
        pairings = [pair_boxes(*pair) for pair in zip(expected, found, strict=True)]
        overlaps = np.concatenate([each.reference_iou for each in pairings])
        assert np.median(overlaps) > 0.99
        if name == "yolo11":
            for theirs, ours in zip(expected, found, strict=True):
                np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["faster-rcnn", "yolo11", "hf-detr-padded"])
def test_frames_get_those_boxes_on_the_gpu(name, tmp_path, record_property, monkeypatch):
    family = FITS[name](tmp_path)
    family.frames, size = family.frames[:1], (96, 160) if name == "faster-rcnn" else None
    images = save_frames(tmp_path / "frames", family.frames)
    package = export_model(family.model, tmp_path / "package", images, size=size, **family.options)
    assert_agrees_on_the_gpu(family, package, record_property, monkeypatch)
    with toolkit.load(package.folder, "ort", max_batch=1) as detector:
        assert not any("CUDA graphs" in note for note in detector.notes)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", ["retinanet", "yolo11", "hf-detr-padded", "hf-rt-detr-padded"])
def test_a_models_own_library_is_run_as_its_users_run_it(name, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    family = FITS[name](tmp_path)
    shape = (320, 320) if name == "yolo11" else family.frames[0]  # where rect=True changes nothing
    recipe, paths = (
        Recipe(model=family.model, **family.options),
        find_images(save_frames(tmp_path / "frames", [shape])),
    )
    found = library_results(load_source(recipe, device), recipe, paths, device, silent)
    clipped = (replace(each, boxes=each.boxes.clip(0, shape[::-1] * 2)) for each in found)
    agreement = match_results(family.answer(photographs(*shape)), clipped)
    assert agreement.paired >= 4 and not agreement.contradicts("fp32")


def test_ultralytics_leaves_pytorch_its_number_of_threads(tmp_path, monkeypatch):
    family, threads = FITS["yolo11"](tmp_path), torch.get_num_threads()
    monkeypatch.setattr("ultralytics.utils.torch_utils.NUM_THREADS", threads + 1)
    load_source(Recipe(model=family.model, **family.options)).library.start("cpu", None)
    assert torch.get_num_threads() == threads


@pytest.mark.parametrize(
    ("saved", "size", "resize", "bounds"),
    [
        ({}, (800, 1120), None, ((800, 1333), (1333, 800))),
        ({"size": 600, "max_size": 1000}, (608, 832), None, ((600, 1000), (1000, 600))),
        ({"size": 800, "max_size": 800}, (576, 800), None, ((800, 800), (800, 800))),
        ({"size": {"height": 480, "width": 640}}, (480, 640), None, ()),
        ({"size": {"max_height": 480, "max_width": 640}}, (480, 640), "letterbox", ((480, 640),)),
        (
            {"size": {"shortest_edge": 400, "longest_edge": 600}, "pad_size": {"height": 608, "width": 608}},
            (608, 608),
            "letterbox",
            ((400, 600), (600, 400)),
        ),
    ],
)
def test_a_processors_size_is_read_in_each_of_its_forms(saved, size, resize, bounds):
    source = with_processing(Source(None, b""), saved, DETR)
    assert (source.size, source.resize, source.bounds) == (size, resize, bounds)


def test_an_unknown_filter_is_refused():
    with pytest.raises(toolkit.BadInput, match="resample is 9"):
        with_processing(Source(None, b""), {"resample": 9}, DETR)


@pytest.mark.slow
def test_a_traced_yolo_keeps_its_size(tmp_path):
    family, frames = FAMILIES["yolov8-torchscript"](tmp_path), save_frames(tmp_path / "frames", [(90, 160)])
    result = wtk("export", family.model, "-o", tmp_path / "out", "--size", "32x800")
    assert result.exit_code == 2 and "anchors do not suit 32x800" in result.stderr
    result = wtk("export", family.model, "-o", tmp_path / "out", "--size", "auto", "--images", frames)
    assert result.exit_code == 0 and "suit the input size 160x160" in result.stderr


@pytest.mark.slow
def test_a_canvas_that_costs_accuracy_is_reported_with_the_size_that_mends_it(tmp_path):
    family = FITS["yolo11"](tmp_path)
    frames, out = save_frames(tmp_path / "frames", [(270, 480)]), tmp_path / "out"
    # Labels from the model itself, as Ultralytics runs it by default.
    from ultralytics import YOLO

    (labels := tmp_path / "labels").mkdir()
    for path in frames.iterdir():
        YOLO(family.model).predict(path, conf=0.3, device="cpu")[0].save_txt(labels / f"{path.stem}.txt")

    def compare(size, *more):
        flags = "--trust-pickle --quick --backends ort --modes tuned --precision fp32 --batch 1 --device cpu"
        result = wtk(
            "compare", family.model, "-o", out, "--images", frames, "--size", size, *flags.split(), *more
        )
        report = json.loads((out / "report.json").read_text())
        return result, report["inputs"], [each for each in report["findings"] if each["kind"] == "canvas"]

    result, inputs, (finding,) = compare("64", "--annotations", labels)
    assert "that it finds in Ultralytics" in result.stderr and "Export with --size 96x160" in result.stderr
    assert inputs["source_map"] > 95 > inputs["reference_map"]
    assert finding["remedy"] == "Export with --size 96x160." and "mAP" in finding["title"]
    both = f"mAP is {inputs['source_map']:.2f} in Ultralytics, and {inputs['reference_map']:.2f} at 64x64"
    assert both in result.stdout
    assert "Ultralytics, with its own preprocessing" in (out / "report.html").read_text()

    _, inputs, (finding,) = compare("64")
    assert inputs["source_map"] is None and inputs["source"]["matched"] < inputs["source"]["boxes"]
    assert "of its boxes" in finding["title"] and "--tile" in finding["remedy"]
    assert finding["remedy"].startswith("Export with --size 96x160.")

    result, inputs, findings = compare("auto", "--annotations", labels)
    assert "suit the input size 96x160" in result.stderr and "that it finds in" not in result.stderr
    assert not findings and inputs["source_map"] == pytest.approx(inputs["reference_map"], abs=0.1)
    assert inputs["source"]["matched"] == inputs["source"]["boxes"] > 0


def test_rf_detrs_pixels_are_its_processors_to_within_rounding(tmp_path):
    """It resizes in floats, and rounding to bytes reorders an untrained model's queries."""
    family = FAMILIES["hf-rf-detr"](tmp_path)
    source, (image, *_) = load_source(recipe := Recipe(model=family.model)), photographs(270, 480)
    canvas = canvas_for(source.head, source.size, source, recipe)
    processor = pytest.importorskip("transformers").AutoImageProcessor.from_pretrained(family.model)
    theirs = processor(image, return_tensors="pt").pixel_values[0].numpy()
    assert np.abs(normalise(fit(image, canvas)[0], canvas) - theirs).max() < 1 / 255 / min(canvas.std)
