"""Each layout gives the boxes that are really in the picture, or a question that names the flag to give."""

import numpy as np
import pytest
import torch
from PIL import Image

import toolkit
from tests.export import layouts
from tests.support import TINY, assert_finds, export_model, found_in, scene, wtk, zoo
from toolkit.export.assembly import assemble
from toolkit.export.freshness import is_exported_model
from toolkit.images.fitting import fit
from toolkit.package.manifest import Recipe
from toolkit.package.origins import located
from toolkit.runtime.detections import Detections
from toolkit.sources.loading import load_source


def model(name):
    return f"tests.export.layouts:{name.replace('-', '_')}"


def read(name, scenes, **flags):
    recipe = Recipe(model=model(name), sizes=((96, 96),), **flags)
    return assemble(load_source(recipe), recipe, scenes)[0]


def assert_right(assembly, first_label=0):
    for seed in (7, 8, 9):
        with torch.no_grad():
            outputs = assembly.pipeline(torch.from_numpy(fit(scene(seed).pixels, assembly.canvas)[0][None]))
        (found,) = found_in([each.numpy() for each in outputs], 0.5, assembly.reading.rule)
        assert_finds(Detections(found.boxes, found.scores, found.labels - first_label), scene(seed))


@pytest.mark.parametrize(
    ("name", "head"),
    [
        *(
            (f"yolov8-{form}", "yolov8")
            for form in ("transposed", "normalised", "corners", "logits", "floor")
        ),
        ("rows-padded", "boxes"),
        *((name, "yolov5") for name in ("yolov5", "yolov5-normalised", "yolov5-transposed")),
        ("yolox", "yolox"),
        *((name, "boxes") for name in ("before-nms", "label-before-score", "label-first", "rows-normalised")),
        *((name, "boxes") for name in ("three-unnamed", "three-with-a-count", "mmdeploy", "scores-first")),
        *((name, "detr-sigmoid") for name in ("four-wide-logits", "four-wide-logits-first", "detr-corners")),
        *((name, "detr") for name in ("detr-boxes-first", "detr-probabilities")),
        ("detr-pixels", None),
    ],
)
def test_a_layout_is_read_right_with_its_head_or_with_none(scenes, name, head):
    found = read(name, scenes)
    assert found.reading.head == (head or "boxes")
    assert_right(found)
    assert_right(read(name, scenes, head=head or "detr-sigmoid"))


def test_boxes_with_only_a_score_are_of_one_class(scenes):
    assembly, truth = read("one-class", scenes), scene(7)
    with torch.no_grad():
        (found,) = found_in([assembly.pipeline(torch.from_numpy(truth.pixels[None]))[0].numpy()])
    assert assembly.labels == ("0",) and not found.labels.any()
    np.testing.assert_allclose(sorted(found.boxes.tolist()), sorted(truth.boxes.tolist()), atol=4)


def test_a_background_that_comes_first_is_no_class(scenes):
    assert_right(read("ssd", scenes), first_label=1)


@pytest.mark.parametrize(
    ("name", "flags", "complaint", "remedy"),
    [
        ("yolox-decoded", {}, "which layout it is. Give --head yolox:", {"head": "yolox"}),
        ("yolox", {"head": "yolov5"}, "offsets from grid cells. Give --head yolox", None),
        ("yolov8-transposed", {"head": "yolov5"}, "not objectness. Give --head yolov8", None),
        ("yolov5", {"head": "yolov8"}, "as with objectness. Give --head yolov5", None),
        ("before-nms", {"head": "yolov5"}, "a label. Give --head boxes", None),
        ("four-wide-logits", {"head": "detr"}, "Give --head detr-sigmoid", None),
        ("detr-boxes-first", {"head": "detr-sigmoid"}, "a background. Give --head detr", None),
        ("objectness-apart", {}, "objectness beside class scores.*--model-output", None),
        (
            "two-tables",
            {},
            "same form.*--model-output aux or --model-output main",
            {"model_output": ("main",)},
        ),
        ("thin", {}, "under a pixel wide.*--box-format", None),
        ("huddled", {}, "top left corner.*--box-format", None),
        ("outside", {}, "outside the 96x96 input", None),
        (
            "two-tables",
            {"model_output": ("mian",)},
            r"mian is not an output.*main \[",
            {"model_output": ("main",)},
        ),
        ("yolov5", {"head": "raw", "iou": 0.5}, "--head raw has none", None),
    ],
)
def test_doubt_or_contradiction_is_refused_with_the_flag_to_give(scenes, name, flags, complaint, remedy):
    with pytest.raises(toolkit.BadInput, match=complaint):
        read(name, scenes, **flags)
    if remedy:
        assert_right(read(name, scenes, **remedy))


@pytest.mark.parametrize(("name", "form"), [("rows-top-left", "xywh"), ("rows-centred", "cxcywh")])
def test_boxes_that_cannot_be_corners_are_never_taken_for_them(scenes, name, form):
    assert_right(read(name, scenes, box_format=form))
    try:
        assert_right(read(name, scenes))
    except toolkit.BadInput as error:
        assert f"--box-format {form}" in str(error)


def test_iou_is_applied_to_any_head_and_1_keeps_every_box(scenes, caplog):
    assert read("detr-corners", scenes, iou=0.3).reading.rule.iou == 0.3
    assert read("before-nms", scenes, iou=1).reading.nms_iou == 1 and "Adding NMS" not in caplog.text
    assert read("label-first", scenes).reading.nms_iou is None


def test_an_unused_output_is_named(scenes, caplog):
    assert_right(read("with-features", scenes))
    assert "Not using the model's features [batch, 189, 16]. --model-output" in caplog.text


def save_onnx(network, path, inputs, outputs, width=96, batch=None):
    examples = torch.rand(1, 3, 96, width), torch.tensor([[width, 96]])
    axes = None if batch else {name: {0: "batch"} for name in inputs}
    names = {"input_names": inputs, "output_names": outputs, "dynamic_axes": axes}
    torch.onnx.export(network, examples[: len(inputs)], path, dynamo=False, **names)
    return path


def export_and_detect(path, folder, scenes, *flags):
    """On a picture twice as wide as it is high, where fitting it wrongly moves the boxes."""
    result = wtk("export", path, "-o", folder, "--images", scenes, *flags)
    assert result.exit_code == 0, result.stderr
    pixels = np.full((128, 256, 3), 114, np.uint8)
    pixels[30:76, 150:210] = (255, 0, 0)
    with toolkit.load(folder, device="cpu", max_batch=2) as detector:
        for found in detector([pixels, pixels]):
            assert found.labels.tolist() == [0]
            np.testing.assert_allclose(found.boxes, [[150, 30, 210, 76]], atol=4)
    return result.stdout


@pytest.mark.parametrize("batch", [None, 1])
def test_the_official_onnx_of_rt_detr_gets_its_sizes_width_first(tmp_path, scenes, batch):
    names = ["images", "orig_target_sizes"], ["labels", "boxes", "scores"]
    path = save_onnx(layouts.Finder(layouts.rt_detr), tmp_path / "net.onnx", *names, width=128, batch=batch)
    said = export_and_detect(path, tmp_path / "out", scenes)
    assert "stretched" in said


def test_the_official_onnx_of_rf_detr_gets_normalised_pixels(tmp_path, scenes):
    network = layouts.Finder(layouts.rf_detr, layouts.from_imagenet)
    path = save_onnx(network, tmp_path / "net.onnx", ["input"], ["dets", "labels"])
    said = export_and_detect(path, tmp_path / "out", scenes)
    assert "as detr-sigmoid" in said and "mean 0.485,0.456,0.406" in said


def test_yolox_gets_bgr_bytes_at_the_top_left(tmp_path, scenes):
    path = save_onnx(layouts.MODELS["yolox"], tmp_path / "net.onnx", ["images"], ["output"])
    said = export_and_detect(path, tmp_path / "out", scenes)
    assert "BGR in 0..255, letterboxed at the top left" in said


def test_a_corrected_reading_is_kept_for_the_pytorch_rows(tmp_path, scenes):
    package = export_model(model("yolov8-normalised"), tmp_path, scenes, ["fp32"])
    recipe = located(package.manifest)
    assert is_exported_model(load_source(recipe), recipe, package)


def test_the_preview_shows_the_boxes_and_never_replaces_a_users_file(tiny, tmp_path, scenes, caplog):
    preview = np.asarray(Image.open(f"{tiny}.preview.jpg")).astype(int)
    x1, y1, _, y2 = (scene(0).boxes[0] * 5).astype(int)
    outline = preview[(y1 + y2) // 2, x1 - 6 : x1 + 6]
    assert np.abs(outline - (255, 89, 89)).max(axis=1).min() < 45  # label 0's colour, not grey or pure red
    (tmp_path / "out.preview.jpg").write_text("mine")
    export_model(TINY, tmp_path / "out", scenes, ["fp32"])
    assert (tmp_path / "out.preview.jpg").read_text() == "mine" and "preview.jpg exists" in caplog.text


def test_a_size_that_is_no_multiple_of_the_stride_is_named(tmp_path):
    with pytest.raises(toolkit.BadInput, match=r"multiple of 32.*--size 128x96"):
        export_model(zoo("Strided"), tmp_path, size=(100, 96))


def test_a_model_that_amplifies_rounding_is_not_told_that_its_batch_is_frozen(tmp_path, scenes):
    with pytest.raises(toolkit.CheckFailed, match=r"batch axis is dynamic.*amplifies rounding") as caught:
        export_model(zoo("Chaotic"), tmp_path, scenes, head="raw")
    assert "frozen" not in str(caught.value)
