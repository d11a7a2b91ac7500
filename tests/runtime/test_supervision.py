import pickle

import numpy as np
import pytest

import toolkit
from tests.support import scene

sv = pytest.importorskip("supervision")


def found_by(package, threshold=0.5):
    with toolkit.load(package, "ort", device="cpu", max_batch=1) as detector:
        return detector(scene(1).pixels, threshold)[0], detector.labels


def test_boxes_go_over_with_their_names_also_after_a_pickle(tiny):
    found, labels = found_by(tiny)
    converted = pickle.loads(pickle.dumps(found)).to_supervision()
    assert np.array_equal(converted.xyxy, found.boxes) and np.array_equal(converted.confidence, found.scores)
    assert list(converted["class_name"]) == [labels[each] for each in converted.class_id]
    assert sorted(converted["class_name"]) == ["blue", "green"]
    assert len(found_by(tiny, 1)[0].to_supervision()) == 0


def test_masks_cover_their_objects(task_package):
    converted = found_by(task_package("seg"))[0].to_supervision()
    assert converted.mask.shape == (2, 96, 96)
    assert sv.box_iou_batch(sv.mask_to_xyxy(converted.mask), converted.xyxy).diagonal().min() > 0.7
    assert found_by(task_package("seg"), 1)[0].to_supervision().mask.shape == (0, 96, 96)


def test_rotated_boxes_give_their_corners(task_package):
    found, _ = found_by(task_package("obb"))
    corners = found.to_supervision()["xyxyxyxy"]
    assert len(found) and corners.mean(1) == pytest.approx(found.rotated[:, :2], abs=0.01)
