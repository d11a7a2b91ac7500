"""Agreement and mAP for masks, keypoints and rotated boxes."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from faster_coco_eval.core import mask as coco_mask
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

import toolkit
from tests.support import SIZE, scene, wtk
from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.matching import Agreement, match_results
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.images.finding import find_images
from toolkit.images.masks import Masks, Region, mask_iou, trimmed
from toolkit.measure.inputs import read_results, write_results
from toolkit.package.folder import open_package
from toolkit.runtime.tasks import task_of
from toolkit.runtime.tasks.rotated import corners, rotated_iou

TASKS = ["seg", "pose", "obb"]
bitmaps = arrays(bool, (5, 7))


@pytest.fixture(scope="module")
def results(task_package, scenes):
    def run(task):
        with toolkit.load(task_package(task), "ort", device="cpu", max_batch=1) as detector:
            return detector(find_images(scenes), 0.3)

    return {task: run(task) for task in TASKS}


def spoilt(found):
    """With the same boxes."""
    if found.masks is not None:
        halves = [
            Region(x, y, pixels[: len(pixels) // 2]) for x, y, pixels in map(found.masks.region, (0, 1))
        ]
        return replace(found, masks=Masks(SIZE, SIZE, halves))
    if found.keypoints is not None:
        return replace(found, keypoints=found.keypoints + np.float32([25, 0, 0]))
    return replace(found, rotated=found.rotated + np.float32([0, 0, 0, 0, np.pi / 4]))


@pytest.mark.parametrize("task", TASKS)
def test_agreement_sees_what_boxes_do_not_even_through_a_file(results, task_package, task, tmp_path):
    write_results(tmp_path / "saved", [*results[task], results[task][0][:0]])
    *read, empty = read_results(tmp_path / "saved", open_package(task_package(task)).manifest)
    assert match_results(results[task], read) == Agreement(12) and len(empty) == 0
    assert match_results(read, map(spoilt, results[task])) == Agreement(0, 12, 12)


def test_an_unseen_keypoint_may_move_but_not_become_seen(results):
    found = results["pose"][0]
    moved, seen = (found.keypoints + np.float32([[0] * 3, step]) for step in ([40, 0, 0], [0, 0, 0.7]))
    assert match_results([found], [replace(found, keypoints=moved)]).matched == 1
    assert match_results([found], [replace(found, keypoints=seen)]).matched == 0


@settings(deadline=None, derandomize=True)
@given(bitmaps, bitmaps)
def test_run_lengths_and_mask_iou_are_cocos(one, other):
    found = toolkit.Detections(*np.zeros((3, 1)), masks=Masks(5, 7, [trimmed(one)]))
    written = task_of("yolov8-seg").entry(found, 0)["segmentation"]
    assert written["counts"].encode() == coco_mask.encode(np.asfortranarray(one, np.uint8))["counts"]
    union = (one | other).sum()
    assert mask_iou(trimmed(one), trimmed(other)) == ((one & other).sum() / union if union else 1)


@settings(deadline=None, derandomize=True)
@given(arrays(np.float32, (2, 5), elements=st.integers(1, 12)), st.sampled_from([1, np.pi / 4]))
def test_rotated_iou_is_opencvs(boxes, turn):
    cv2 = pytest.importorskip("cv2")
    boxes[:, 4] *= turn
    # OpenCV is unreliable where edges coincide, so its second box is a little off.
    one, other = (corners(boxes) + np.array([[[0, 0]], [[0.0013, 0.0007]]])).astype(np.float32)
    shared = cv2.intersectConvexConvex(one, other)[0]
    wanted = shared / (boxes[:, 2:4].prod(1).sum() - shared)
    assert rotated_iou(boxes[0], corners(boxes[1])) == pytest.approx(wanted, abs=0.01)
    assert rotated_iou(boxes, corners(boxes)) == pytest.approx([1, 1], abs=1e-4)


def objects(task):
    """For each scene: the label, the box, and the outline or the keypoints."""
    for seed in range(6):
        for (x1, y1, x2, y2), label in zip(scene(seed).boxes.tolist(), scene(seed).labels, strict=True):
            points = (
                [x1, y1, 2, (x1 + x2) / 2, (y1 + y2) / 2, 1]
                if task == "pose"
                else [x1, y1, x2, y1, x2, y2, x1, y2]
            )
            yield seed, label, [x1, y1, x2 - x1, y2 - y1], points


def as_coco(task, folder, change=dict):
    entries = [
        {"id": number, "image_id": seed, "category_id": label + 1, "bbox": box}
        | ({"keypoints": points} if task == "pose" else {"segmentation": [points]})
        for number, (seed, label, box, points) in enumerate(objects(task))
    ]
    content = {
        "images": [{"id": seed, "file_name": f"{seed}.png"} for seed in range(6)],
        "categories": [{"id": at, "name": name} for at, name in enumerate(["red", "green", "blue"], 1)],
        "annotations": list(map(change, entries)),
    }
    (folder / "truth.json").write_text(json.dumps(content))
    return folder / "truth.json"


def as_yolo(task, folder, more=""):
    (folder / "labels").mkdir()
    for seed, label, (x, y, width, height), points in objects(task):
        values = np.array(points) / SIZE
        if task == "pose":
            values = np.r_[
                np.array([x + width / 2, y + height / 2, width, height]) / SIZE, values * ([1, 1, SIZE] * 2)
            ]
        with (folder / "labels" / f"{seed}.txt").open("a") as file:
            print(label, *values, file=file)
    shape = "kpt_shape: [2, 3]\n" * (task == "pose")
    (folder / "data.yaml").write_text(f"names: [red, green, blue]\n{shape}{more}")
    return folder / "labels"


def truth_of(path, package, scenes):
    return GroundTruth(read_annotations(path, find_images(scenes)), open_package(package).manifest)


@pytest.mark.parametrize("task", TASKS)
def test_map_is_the_tasks_own_and_the_same_from_both_formats(results, task_package, scenes, task, tmp_path):
    coco, yolo = (truth_of(write(task, tmp_path), task_package(task), scenes) for write in (as_coco, as_yolo))
    assert coco.mean_ap(results[task]) == yolo.mean_ap(results[task]) > 85
    assert coco.mean_ap(map(spoilt, results[task])) < 55


@pytest.mark.parametrize("task", TASKS)
def test_a_crowd_needs_only_its_box(results, task_package, scenes, task, tmp_path):
    def crowded(entry):
        return entry if entry["id"] else entry | {"iscrowd": 1, "segmentation": [], "keypoints": []}

    assert truth_of(as_coco(task, tmp_path, crowded), task_package(task), scenes).mean_ap(results[task]) > 85


def test_masks_may_be_given_as_run_lengths(results, task_package, scenes, tmp_path):
    def encoded(entry):
        (runs,) = coco_mask.frPyObjects(entry["segmentation"], SIZE, SIZE)
        return entry | {"segmentation": {"size": runs["size"], "counts": runs["counts"].decode()}}

    assert (
        truth_of(as_coco("seg", tmp_path, encoded), task_package("seg"), scenes).mean_ap(results["seg"]) > 85
    )


def test_a_data_sets_own_sigmas_are_used(results, task_package, scenes, tmp_path):
    labels = as_yolo("pose", tmp_path, "kpt_oks_sigmas: [0.0001, 0.0001]")
    assert truth_of(labels, task_package("pose"), scenes).mean_ap(results["pose"]) < 60


@pytest.mark.parametrize(
    ("task", "change", "complaint"),
    [
        ("seg", {"segmentation": []}, "annotation 0 has no outline"),
        ("seg", {"segmentation": [[1, 2, 3, 4, "x", 6]]}, "not all numbers"),
        ("seg", {"segmentation": {"size": [9, 9], "counts": [81]}}, "size is not [96, 96]"),
        ("seg", {"segmentation": {"size": [96, 96], "counts": [81]}}, "do not add up"),
        ("seg", {"segmentation": {"size": [96, 96], "counts": "52"}}, "do not add up"),
        ("seg", {"segmentation": {"size": [96, 96], "counts": "b'52'"}}, "not COCO's code"),
        ("seg", {"segmentation": [[0.1, 0.1, 0.5, 0.1, 0.5, 0.5]]}, "in fractions of the image"),
        ("pose", {"keypoints": []}, "No keypoint in the annotations"),
        ("pose", {"keypoints": None}, "has no keypoints"),
        ("pose", {"keypoints": [1, 1, 2] * 17}, "has 17 keypoints, where the model has 2"),
        ("obb", {"segmentation": [[1, 1, 5, 1, 5, 5]]}, "no outline of four corners"),
    ],
)
def test_annotations_without_the_task_are_refused(task_package, scenes, tmp_path, task, change, complaint):
    with pytest.raises(toolkit.BadInput, match=re.escape(complaint)):
        truth_of(as_coco(task, tmp_path, lambda entry: entry | change), task_package(task), scenes)


@pytest.mark.parametrize("task", TASKS)
def test_detect_writes_and_draws_it(results, task_package, scenes, task, tmp_path):
    flags = (
        "-o",
        tmp_path / "found.json",
        "--pictures",
        tmp_path / "drawn",
        "--backend",
        "ort",
        "--device",
        "cpu",
    )
    assert wtk("detect", task_package(task), scenes / "0.png", *flags).exit_code == 0
    entries, found = json.loads((tmp_path / "found.json").read_text()), results[task][0]
    drawn, (x, y) = np.asarray(Image.open(tmp_path / "drawn" / "0.jpg")), found.boxes[0, :2].astype(int)
    assert len(entries) == 2
    if task == "seg":
        np.testing.assert_array_equal([coco_mask.decode(e["segmentation"]) for e in entries], found.masks)
        assert np.abs(drawn[y + 10, x + 10].astype(int) - scene(0).pixels[y + 10, x + 10]).max() > 25
    elif task == "pose":
        np.testing.assert_allclose(
            [e["keypoints"] for e in entries], found.keypoints.reshape(2, 6), atol=1e-3
        )
    else:
        np.testing.assert_allclose(
            [e["corners"] for e in entries], corners(found.rotated).reshape(2, 8), atol=0.01
        )


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_compare_scores_and_draws_it(task_package, scenes, task, tmp_path):
    flags = (
        "--batch",
        "1-2",
        "--quick",
        "--pictures=4",
        "--device",
        "cpu",
        "--backends",
        "ort",
        "--annotations",
        as_coco(task, tmp_path),
    )
    result = wtk("compare", task_package(task), "-o", tmp_path / "out", "--images", scenes, *flags)
    assert result.exit_code == 0
    report, page = (
        json.loads((tmp_path / "out/report.json").read_text()),
        (tmp_path / "out/report.html").read_text(),
    )
    scored = [row["accuracy"] for row in report["rows"] if row.get("accuracy")]
    assert len(scored) == 2 and all(each["matched"] == 1 and each["map"] > 85 for each in scored)
    assert f"mAP of {task_of(f'yolov8-{task}').name}" in page and "<polyline" in page
