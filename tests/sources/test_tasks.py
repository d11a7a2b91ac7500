"""Ultralytics' masks, keypoints and rotated boxes, against its own predict on frames of mixed shapes."""

import numpy as np
import pytest
import torch

import toolkit
from tests.engine.interfaces import build_and_check
from tests.families import TASKS, save_frames
from tests.sources.test_families import assert_agrees_on_the_gpu
from tests.support import export_model
from toolkit.runtime.backends import trt_library
from toolkit.runtime.tasks.rotated import corners


def export_task(name, folder):
    family = TASKS[name](folder)
    images = save_frames(folder / "frames", [(family.side,) * 2])
    return family, export_model(family.model, folder / "package", images, size=None, **family.options)


@pytest.mark.slow
@pytest.mark.no_gpu
@pytest.mark.parametrize("name", TASKS)
def test_a_task_gives_what_predict_gives_and_builds(name, tmp_path, monkeypatch, caplog):
    family, package = export_task(name, tmp_path)
    assert package.manifest.format == 3 and package.manifest.labels == family.labels
    assert package.manifest.head.startswith("boxes") == ("26" in name and "nms" not in name)
    assert "not checked" not in caplog.text
    with toolkit.load(package.folder, "ort", device="cpu", max_batch=3) as detector:
        pairs = [pair for pair in zip(*family.results(detector), strict=True) if any(map(len, pair))]
    assert sum(len(theirs) for theirs, _ in pairs) >= 10
    fills = []
    for theirs, ours in pairs:
        assert len(ours) == len(theirs)
        # Near ties may come in either order.
        keys = (np.c_[each.boxes, 1e3 * each.scores, 1e3 * each.labels] for each in (theirs, ours))
        ours = ours[np.abs(next(keys)[:, None] - next(keys)).sum(2).argmin(1)]
        np.testing.assert_allclose(ours.boxes, theirs.boxes, atol=0.1)
        if "seg" in name:
            one, other = np.asarray(ours.masks), np.asarray(theirs.masks)
            union = (one | other).sum((1, 2))
            assert ((one ^ other).sum((1, 2)) <= 0.05 * union).all()
            fills += (union / (ours.boxes[:, 2:] - ours.boxes[:, :2]).prod(1)).tolist()
        elif "pose" in name:
            np.testing.assert_allclose(ours.keypoints, theirs.keypoints, atol=0.05)
        else:
            np.testing.assert_allclose(corners(ours.rotated), corners(theirs.rotated), atol=0.1)
    assert "seg" not in name or sum(0.1 < fill < 0.9 for fill in fills) >= 3
    if "tensorrt-rtx" in trt_library.installed():
        build_and_check(package, [1, 3], monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", TASKS)
def test_a_task_agrees_with_predict_on_the_gpu(name, tmp_path, record_property, monkeypatch):
    assert_agrees_on_the_gpu(*export_task(name, tmp_path), record_property, monkeypatch)


def test_semantic_masks_are_refused_by_name(tmp_path):
    model = pytest.importorskip("ultralytics").YOLO("yolo26n-sem.yaml").model
    torch.save({"model": model}, tmp_path / "model.pt")
    with pytest.raises(toolkit.BadInput, match="predicts semantic masks"):
        export_model(tmp_path / "model.pt", tmp_path / "out", trust_pickle=True)
