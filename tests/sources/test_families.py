"""Every family against its own library's post-processing."""

import runpy

import pytest
import torch

import toolkit
from tests.engine.interfaces import build_and_check
from tests.families import FAMILIES, detections, floats, photographs, save_frames
from tests.support import export_model
from toolkit.accuracy.matching import Agreement, pair_boxes
from toolkit.export.layouts import class_scores
from toolkit.runtime.backends import trt_library


def export_family(name, folder):
    family = FAMILIES[name](folder)
    # On padding, an untrained Faster R-CNN's proposals nearly tie, and FP16 keeps other ones.
    images = save_frames(folder / "frames", [(family.side,) * 2]) if "rcnn" in name else None
    return family, export_model(family.model, folder / "package", images, size=None, **family.options)


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_exports_agrees_with_its_own_library_and_builds(name, tmp_path, monkeypatch):
    family, package = export_family(name, tmp_path)
    assert package.manifest.variants[0].canvas.width == family.side
    is_end_to_end = any(word in name for word in ("v10", "26", "detr", "hf-")) and "nms" not in name
    assert (package.manifest.nms_iou is None) == is_end_to_end
    assert not family.labels or package.manifest.labels == family.labels
    with toolkit.load(package.folder, "ort", device="cpu", max_batch=3) as detector:
        agreement = family.agreement(detector)
    assert agreement.paired >= 4 and agreement.matched == 1
    if "tensorrt-rtx" in trt_library.installed():
        build_and_check(package, [1, 3], monkeypatch)


@pytest.mark.slow
def test_a_model_with_too_many_pairs_keeps_its_best(tmp_path, monkeypatch):
    monkeypatch.setattr(class_scores, "MOST_CANDIDATES", 1000)
    family, package = export_family("ssd", tmp_path)
    assert package.manifest.variants[0].is_cut and package.manifest.outputs[0].shape == (3840, 6)
    with toolkit.load(package.folder, "ort", device="cpu", max_batch=1) as detector:
        assert family.agreement(detector).matched == 1


@pytest.mark.slow
@torch.no_grad()
def test_no_box_of_the_square_faster_rcnn_hangs_on_a_near_tie_of_proposals(tmp_path):
    """The noise is twice what FP16 gives the proposals' logits."""
    family, images = FAMILIES["faster-rcnn"](tmp_path), photographs(160)
    model = runpy.run_path(tmp_path / "net.py")["build"]().eval()
    model.load_state_dict(torch.load(family.options["weights"]))
    model.rpn.head.cls_logits.register_forward_hook(
        lambda _, __, exact: exact + torch.randn_like(exact) / 100
    )
    expected = family.answer(images)
    for _ in range(3):
        noisy = [detections(**found, images=images) for found in model(list(floats(images)))]
        total = sum((pair_boxes(*pair).agreement for pair in zip(expected, noisy, strict=True)), Agreement())
        assert total.paired >= 10 and total.matched == 1


@pytest.mark.gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_agrees_with_its_own_library_on_the_gpu(name, tmp_path, record_property, monkeypatch):
    assert_agrees_on_the_gpu(*export_family(name, tmp_path), record_property, monkeypatch)


def assert_agrees_on_the_gpu(family, package, record_property, monkeypatch):
    build_and_check(package, [3], monkeypatch)
    wrong = []
    for backend in ["trt", "ort", "torch"] if package.manifest.variants[0].torch else ["trt", "ort"]:
        with toolkit.load(package.folder, backend, max_batch=3) as detector:
            agreement = family.agreement(detector)
        record_property(backend, f"{detector.precision}: {agreement} {detector.notes}")
        if agreement.paired < 4 or agreement.contradicts(detector.precision):
            wrong.append(f"{backend}: {agreement}")
    assert not wrong


@pytest.mark.parametrize(("builder", "kind"), [("maskrcnn", "masks"), ("keypointrcnn", "keypoints")])
def test_torchvisions_masks_and_keypoints_are_refused_by_name(tmp_path, builder, kind):
    (tmp_path / "net.py").write_text(
        "from torchvision.models import get_model\n"
        f"def build(): return get_model('{builder}_resnet50_fpn', weights_backbone=None)"
    )
    with pytest.raises(toolkit.BadInput, match=f"predicts {kind}"):
        export_model(f"{tmp_path / 'net.py'}:build", tmp_path / "out")


def test_a_torchvision_model_with_its_own_post_processing_is_not_exported_wrongly(tmp_path):
    family = FAMILIES["ssdlite"](tmp_path)
    (tmp_path / "net.py").write_text(
        (tmp_path / "net.py").read_text()
        + """
def shifted():
    model = build()
    own = model.postprocess_detections
    model.postprocess_detections = lambda *given: [{**d, "boxes": d["boxes"] + 30} for d in own(*given)]
    return model
"""
    )
    with pytest.raises(toolkit.CheckFailed, match="disagrees with the model's own forward"):
        export_model(f"{tmp_path / 'net.py'}:shifted", tmp_path / "out", size=None, **family.options)
