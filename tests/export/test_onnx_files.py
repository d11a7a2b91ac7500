"""ONNX files that users already have: other inputs, NMS inside, a fixed batch size."""

import json

import numpy as np
import onnx
import pytest
import torch
from PIL import Image

import toolkit
from tests.export.layouts import SIDE, from_bgr_bytes, join
from tests.export.onnx_files import (
    NanoDet,
    Wrapped,
    by_class,
    flat_rows,
    image_by_image,
    labelled_after,
    save,
    with_efficient_nms,
)
from tests.support import assert_finds, scene, wtk
from toolkit.package.folder import open_package

BACKENDS = ["cpu", pytest.param("ort", marks=pytest.mark.gpu), pytest.param("trt", marks=pytest.mark.gpu)]


def export(path, scenes, *flags, status=0):
    result = wtk("export", path, "-o", path.with_suffix(""), "--images", scenes, *flags)
    assert result.exit_code == status, result.stderr
    return " ".join(result.output.split())


def assert_right(path, backend="cpu", **options):
    options |= {"device": "cpu"} if backend == "cpu" else {"backend": backend}
    with toolkit.load(path.with_suffix(""), **options) as detector:
        for seed, found in zip((7, 8, 9), detector([scene(seed).pixels for seed in (7, 8, 9)]), strict=True):
            assert_finds(found, scene(seed))


@pytest.mark.parametrize(
    ("undo", "shape", "dtype", "flags"),
    [
        (lambda x: x / 255, (1, 3, SIDE, SIDE), torch.uint8, ()),
        (lambda x: x.float().permute(0, 3, 1, 2) / 255, (1, SIDE, SIDE, 3), torch.uint8, ()),
        (lambda x: x.permute(0, 3, 1, 2), (1, SIDE, SIDE, 3), torch.float32, ()),
        (lambda x: x.float(), (1, 3, SIDE, SIDE), torch.float16, ()),
        (from_bgr_bytes, (1, 3, SIDE, SIDE), torch.float32, ("--bgr", "--pixel-range", 255)),
    ],
    ids=["uint8", "uint8-channels-last", "channels-last", "fp16", "bgr-255"],
)
def test_each_form_of_input_is_fed_rightly(tmp_path, scenes, undo, shape, dtype, flags):
    path = save(Wrapped(undo=undo), tmp_path / "net.onnx", shape, dtype)
    assert "100% matched" in export(path, scenes, *flags)
    assert_right(path, max_batch=3)


def test_a_model_with_one_channel_gets_grey(tmp_path):
    def as_red(grey):
        return torch.cat([(grey - 0.5).relu() * 2, grey * 0, grey * 0], 1)

    path = save(Wrapped(undo=as_red), tmp_path / "net.onnx", (1, 1, SIDE, SIDE))
    pixels = np.full((SIDE, SIDE), 114, np.uint8)
    pixels[30:54, 20:44] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    assert "gets grey in 0..1" in export(path, tmp_path)
    with toolkit.load(tmp_path / "net", device="cpu", max_batch=1) as detector:
        np.testing.assert_allclose(detector(tmp_path / "a.png")[0].boxes, [[20, 30, 44, 54]], atol=1)


def test_a_model_that_is_fed_wrongly_is_not_verified_and_is_told_what_works(tmp_path, scenes):
    said = export(save(Wrapped(undo=from_bgr_bytes), tmp_path / "net.onnx"), scenes)
    assert "matched" not in said and "It does find boxes with --pixel-range 255" in said
    assert said.index("normalisation") < said.index("--head") < said.index("--images")


def test_a_box_in_every_cell_is_not_matched(tmp_path, scenes):
    network = Wrapped(lambda b, s: join(b.clamp(min=8), 0.9 + s / 10).transpose(1, 2))
    said = export(save(network, tmp_path / "net.onnx"), scenes, "--precision", "fp32", "--head", "yolov8")
    assert "matched" not in said and "a box in nearly every cell" in said
    flags = "--images", scenes, "--device", "cpu", "--batch", 1, "--quick", "--modes", "tuned", "--json"
    report = json.loads(wtk("compare", tmp_path / "net", *flags).stdout)
    assert report["verdict"]["recommended"] is None and "normalisation" in report["verdict"]["reason"]


def test_yolov7s_nms_is_cut_off_and_the_rest_is_held_against_the_file(tmp_path, scenes):
    path = save(Wrapped(flat_rows), tmp_path / "net.onnx")
    said = export(path, scenes)
    assert "NMS inside, at IoU 0.3" in said and "matches 100% of the 10 boxes of the file as it came" in said
    manifest = open_package(tmp_path / "net").manifest
    assert (manifest.nms_iou, manifest.agnostic) == (0.3, False)
    assert_right(path, max_batch=3)


@pytest.mark.parametrize(
    ("arrange", "reading"),
    [
        (by_class, "corners in"),
        (lambda b, s: by_class(b, s, (1, 0, 3, 2)), "y first"),
        (labelled_after, "across classes"),
    ],
)
def test_other_ways_to_write_nms(tmp_path, scenes, arrange, reading):
    said = export(path := save(Wrapped(arrange), tmp_path / "net.onnx", dynamic=False), scenes)
    assert reading in said and "cut graph matches 100%" in said
    assert_right(path)


def test_nms_in_fp16_has_its_class_offsets_taken_off(tmp_path, scenes):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    path = save(Wrapped(flat_rows), tmp_path / "net.onnx")
    onnx.save(convert_float_to_float16(onnx.load(path)), path)
    assert "across classes" not in export(path, scenes)
    assert_right(path, max_batch=3)


def test_an_iou_that_is_an_input_is_asked_for(tmp_path, scenes):
    model = onnx.load(path := save(Wrapped(flat_rows), tmp_path / "net.onnx"))
    next(node for node in model.graph.node if node.op_type == "NonMaxSuppression").input[3] = "iou"
    model.graph.input.append(onnx.helper.make_tensor_value_info("iou", onnx.TensorProto.FLOAT, [1]))
    onnx.save(model, path)
    assert "Give --iou" in export(path, scenes, status=2)
    assert "out boxes" in export(path, scenes, "--head", "raw")
    export(path, scenes, "--iou", 0.5)
    assert_right(path, max_batch=3)


def test_a_file_that_changes_its_boxes_after_nms_is_refused(tmp_path, scenes):
    path = save(Wrapped(lambda b, s: flat_rows(b, s, relabel=1)), tmp_path / "net.onnx")
    for flags in (), ("--iou", 0.6):
        assert "disagrees with the file as it came" in export(path, scenes, *flags, status=1)


def test_efficient_nms_is_cut_off(tmp_path, scenes):
    said = export(path := with_efficient_nms(tmp_path / "net.onnx"), scenes)
    assert "NMS inside, at IoU 0.35" in said and "ONNX Runtime has no EfficientNMS_TRT" in said
    assert_right(path, max_batch=3)


def test_further_columns_after_objectness_get_no_advice_that_is_wrong(tmp_path, scenes):
    network = Wrapped(lambda b, s: join(b, s.amax(2), s.amax(2) * 0 + 1, *[b[..., :2], s.amax(2)] * 5))
    said = export(save(network, tmp_path / "net.onnx"), scenes, status=2)
    assert "none gives sound boxes" in said and "Give --head" not in said


def test_the_untrained_column_of_one_class_is_left_out(tmp_path, scenes):
    network = Wrapped(lambda b, s: join(b, s[..., 0], s[..., 0] * 0 + 0.5))
    assert "objectness alone" in export(save(network, tmp_path / "net.onnx"), scenes)
    with toolkit.load(tmp_path / "net", device="cpu", max_batch=1) as detector:
        (found,) = detector(scene(0).pixels)
    assert len(found) == 1 and found.scores[0] > 0.75


@pytest.mark.parametrize(("head", "outputs"), [("nanodet", "abcdef"), ("nanodet-plus", "a")])
def test_distributions_of_distances_are_read(tmp_path, scenes, head, outputs):
    path = save(NanoDet(head != "nanodet"), tmp_path / "net.onnx", outputs=tuple(outputs))
    assert f"as {head}:" in export(path, scenes)
    assert_right(path, max_batch=3)


@pytest.fixture(scope="module")
def fixed(tmp_path_factory, scenes):
    path = tmp_path_factory.mktemp("fixed") / "net.onnx"
    save(Wrapped(image_by_image), path, (2, 3, SIDE, SIDE), dynamic=False)
    assert "takes only batch 2" in export(path, scenes)
    return path


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_fixed_batch_size_takes_any_number_of_images(fixed, backend):
    if backend == "trt":
        assert wtk("build-engine", fixed.with_suffix("")).exit_code == 0
    assert_right(fixed, backend)
    with pytest.raises(toolkit.BadInput, match="fixed batch size of 2"):
        assert_right(fixed, backend, max_batch=3)


def test_a_fixed_batch_size_is_measured_at_that_size_and_the_report_says_so(fixed, scenes, tmp_path):
    flags = "--images", scenes, "--device", "cpu", "--batch", "1-8", "--quick", "--json", "-o", tmp_path
    result = wtk("compare", fixed.with_suffix(""), *flags)
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and "used in place of 1-8" in " ".join(result.stderr.split())
    assert report["settings"]["batches"] == [2] and report["verdict"]["batch"] == 2
    assert any("only batch 2 was measured" in each for each in report["verdict"]["caveats"])
    assert wtk("triton", fixed.with_suffix(""), "-o", tmp_path / "a", "--backend", "ort").exit_code == 2
    assert "up to 2" in wtk("triton", fixed.with_suffix(""), "-o", tmp_path / "a").stdout
