"""Reading a model of one's own with masks, keypoints or rotated boxes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import toolkit
from tests.support import export_model, scene, wtk, zoo
from toolkit.export.layouts import every_layout
from toolkit.export.layouts.layout import Reading
from toolkit.export.reading import choose_reading
from toolkit.export.trials import Trials
from toolkit.package.folder import open_package
from toolkit.package.manifest import Arrangement, Canvas, Recipe
from toolkit.sources.source import Source

SOURCE = Source(torch.nn.Identity(), b"")


@pytest.mark.parametrize(
    ("model", "flags", "complaint"),
    [
        ("Segmenter", [], "looks like masks. Give --head yolov8-seg"),
        ("Poser", [], "looks like keypoints. Give --head yolov8-pose"),
        ("Turner", [], "looks like rotated boxes. Give --head yolov8-obb"),
        ("Poser", ["--head", "yolov8-seg"], "and prototypes [batch, M, height, width]"),
        ("Yolov8", ["--head", "yolov8-pose"], "kpt_shape attribute"),
        ("Turner", ["--head", "yolov8-obb", "--resize", "stretch"], "Drop --resize stretch"),
    ],
)
def test_a_task_is_never_taken_for_another(tmp_path, scenes, model, flags, complaint):
    result = wtk("export", zoo(model), "-o", tmp_path / "out", "--size", 96, "--images", scenes, *flags)
    assert result.exit_code == 2 and complaint in " ".join(result.stderr.split())


def test_keypoints_without_confidences_in_rows_are_read_and_said(tmp_path, scenes):
    flags = "--size", 96, "--images", scenes, "--head", "yolov8-pose", "--precision", "fp32"
    result = wtk("export", zoo("FlatPoser"), "-o", tmp_path / "out", *flags)
    assert "3 classes, 2 keypoints without confidences" in " ".join(result.output.split())
    assert open_package(tmp_path / "out").manifest.format == 3
    with toolkit.load(tmp_path / "out", "ort", device="cpu", max_batch=1) as detector:
        (found,) = detector(scene(0).pixels)
    np.testing.assert_allclose(found.keypoints[:, 0], np.c_[found.boxes[:, :2], [1, 1]], atol=1e-3)


def test_a_task_has_several_input_sizes(tmp_path, shaped_scenes):
    options = {"sizes": ((96, 160), (160, 96)), "head": "yolov8-seg"}
    package = export_model(zoo("Segmenter"), tmp_path / "out", shaped_scenes, ["fp32"], **options)
    with toolkit.load(package.folder, "ort", device="cpu", max_batch=2) as detector:
        wide, tall = detector([shaped_scenes / "0.png", shaped_scenes / "1.png"])
    assert (wide.masks.shape, tall.masks.shape) == ((2, 192, 320), (2, 320, 192))
    for found in wide, tall:
        areas = (found.boxes[:, 2:] - found.boxes[:, :2]).prod(1)
        np.testing.assert_allclose(np.asarray(found.masks).sum((1, 2)), areas, rtol=0.1)


def rows(*columns):
    """Boxes as corners, and then these columns, each repeated down the table."""
    boxes = torch.tensor([10.0, 10, 30, 40]).repeat(60, 1)
    return {"out": torch.cat([boxes, *(torch.tensor(each).repeat(30)[:, None] for each in columns)], 1)[None]}


class Giving(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs

    def forward(self, pixels):
        return self.outputs


def reading_of(outputs, head=None, /, **stated):
    source = replace(SOURCE, module=Giving(outputs), **stated)
    return choose_reading(Trials(source, None, (64, 64)), Recipe(model="", head=head)).reading


def test_finished_boxes_with_an_odd_last_column_are_still_boxes():
    assert reading_of(rows([0.0, 1], [0.7, -1])).head == "boxes"


@pytest.mark.parametrize(
    ("outputs", "head", "stated", "complaint"),
    [
        (rows([0.7, 0.1], [0.0, 1], [-0.5, 2]), None, {}, "Give --head boxes-obb"),
        (rows([0.7, 0.1], [0.3, 0.4], [0.5, 0.6]), None, {"keypoints": (1, 2)}, "Give --head yolov8-pose"),
        (rows([0.7, 0.1], [-80.5, 45]), "yolov8-obb", {}, "seems to be in degrees"),
        (rows([0.7, 0.1], [0.5, 0.2]), "yolov8", {"head": "yolov8-obb"}, "Drop --head"),
    ],
)
def test_a_doubtful_reading_is_refused_with_the_right_remedy(outputs, head, stated, complaint):
    with pytest.raises(toolkit.BadInput, match=complaint):
        reading_of(outputs, head, **stated)


@pytest.mark.parametrize("head", [None, "yolov8-seg"])
def test_yolov5s_masks_are_refused(head):
    table = torch.cat([torch.rand(1, 252, 4) * 64, torch.rand(1, 252, 4), torch.randn(1, 252, 32)], 2)
    with pytest.raises(toolkit.BadInput, match="YOLOv5 model predicts masks"):
        reading_of({"a": table, "b": torch.randn(1, 32, 16, 16)}, head)


@pytest.mark.parametrize("iou", [0.1, 0.45, 0.7, 1.0])
def test_rotated_nms_keeps_what_ultralytics_keeps(iou):
    nms = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    draw = torch.Generator().manual_seed(0)
    extent = torch.tensor([120, 120, 60, 25, 1, 1, 1, 3.14]).view(1, 8, 1)
    table = torch.rand(3, 8, 700, generator=draw) * extent + (extent > 9) * 2
    reading = Reading(
        every_layout()["yolov8-obb"], ("table",), Arrangement(further=(1,)), iou, wants_final_boxes=True
    )
    decoder = reading.decoder([(8, 700)], Canvas(height=128, width=128, resize="letterbox"), SOURCE)
    _, scores, labels, rotated = decoder(table)
    for at, theirs in enumerate(nms(table.clone(), 0.001, iou, max_det=1000, nc=3, rotated=True)):
        kept = scores[at] > 0
        assert len(theirs) > 10 and (len(theirs) < 700) == (iou < 1)
        ours = torch.cat(
            [rotated[at, :, :4], scores[at, :, None], labels[at, :, None], rotated[at, :, 4:]], 1
        )
        torch.testing.assert_close(ours[kept], theirs, atol=1e-4, rtol=0)
