"""Masks, keypoints and rotated boxes, through every way of calling a detector."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import toolkit
from tests.support import (
    ECHO_IOU,
    assert_finds,
    chain,
    crowd,
    echo_image,
    export_model,
    greedy_nms,
    scene,
    zoo,
)
from tests.zoo import EchoTurner
from toolkit.engine.run import build_engine
from toolkit.runtime.tasks.rotated import corners

FIELDS = {"seg": "masks", "pose": "keypoints", "obb": "rotated"}
WAYS = [("ort", "cpu"), ("torch", "cpu")]
WAYS += [pytest.param(backend, "cuda", marks=pytest.mark.gpu) for backend in ("trt", "ort", "torch")]


def load(folder, backend, device, scratch, precision=None):
    if backend == "trt":
        folder = shutil.copytree(folder, scratch / "package")
        build_engine(folder, precision or "fp16", [1, 3])
    return toolkit.load(folder, backend, precision=precision, device=device, max_batch=3)


def framed(seed):
    """A scene at three times its size. Some are in a wider or a taller frame, whose canvas has padding."""
    pixels = scene(seed).pixels.repeat(3, 0).repeat(3, 1)
    return np.pad(pixels, [(0, 24 * (seed % 3 == 1)), (0, 24 * (seed % 3 == 2)), (0, 0)], "edge")


def assert_right(task, found, seed):
    image, truth = framed(seed), scene(seed)
    assert_finds(found, truth, 3, 0.8)
    assert [name for name in FIELDS.values() if getattr(found, name) is not None] == [FIELDS[task]]
    if task == "seg":
        assert np.asarray(found.masks).shape == (2, *image.shape[:2]) and found.masks[0].dtype == bool
        for mask, label in zip(found.masks, found.labels, strict=True):
            wanted = (image == np.eye(3)[label] * 255).all(2)
            assert (mask & wanted).sum() / (mask | wanted).sum() > 0.85
    elif task == "pose":
        assert found.keypoints.dtype == np.float32
        centres = (found.boxes[:, :2] + found.boxes[:, 2:]) / 2
        wanted = np.stack([np.c_[found.boxes[:, :2], [0.9] * 2], np.c_[centres, [0.2] * 2]], 1)
        np.testing.assert_allclose(found.keypoints, wanted, atol=0.01)
    else:
        assert found.rotated.dtype == np.float32 and found.rotated[:, 4] == pytest.approx(np.pi / 2, abs=1e-3)
        points = corners(found.rotated)
        np.testing.assert_allclose(found.boxes, np.c_[points.min(1), points.max(1)], atol=0.01)


@pytest.mark.parametrize(("backend", "device"), WAYS)
@pytest.mark.parametrize("task", FIELDS)
def test_calls_streams_and_requests_get_their_own_images_objects(
    task_package, task, backend, device, tmp_path
):
    seeds = list(range(7))
    images = list(map(framed, seeds))

    def client(way):
        if way == 0:
            return detector(images)
        if way == 1:
            return list(detector.stream(images))
        # Options that differ take a batch apart.
        return [each.result(30) for each in [detector.submit(images[at], 0.5 - at / 100) for at in seeds]]

    with load(task_package(task), backend, device, tmp_path) as detector, ThreadPoolExecutor(3) as pool:
        assert not detector.notes
        answers = list(pool.map(client, [0, 1, 2] * (1 if device == "cpu" else 10)))
    for results in answers:  # after closing, so that nothing can be the detector's memory
        for seed, found in zip(seeds, results, strict=True):
            assert_right(task, found, seed)


@pytest.mark.parametrize("task", FIELDS)
def test_indices_classes_pickles_and_empty_results_keep_the_field(task_package, task):
    def column(found):
        return np.asarray(getattr(found, FIELDS[task]))

    with toolkit.load(task_package(task), "ort", device="cpu", max_batch=2) as detector:
        (found,), (nothing,) = detector(framed(1)), detector(framed(1), 1)
        (chosen,) = detector(framed(1), classes=int(found.labels[1]))
        (bad,) = detector.stream([b"no image"])
    every = column(found)
    assert not np.array_equal(every[0], every[1])
    for key in 1, -1, slice(1, None), [1], [False, True], np.int64(1):
        np.testing.assert_array_equal(column(found[key]), every[1:])
    np.testing.assert_array_equal(column(chosen), every[1:])
    np.testing.assert_array_equal(column(pickle.loads(pickle.dumps(found[::-1]))), every[::-1])
    assert column(nothing).shape == column(found[[]]).shape == (0, *every.shape[1:])
    assert bad[:1].error and len(column(bad)) == 0


def test_masks_stay_compact_until_they_are_asked_for(task_package):
    image = scene(0).pixels.repeat(30, 0).repeat(30, 1)
    with toolkit.load(task_package("seg"), "ort", device="cpu", max_batch=1) as detector:
        (found,) = detector(image)
    assert found.masks.shape == (2, 2880, 2880) and len(pickle.dumps(found)) < 10_000
    left, top, pixels = found.masks.region(1)
    whole = found.masks[1]
    assert whole.sum() == pixels.sum() > 100_000
    np.testing.assert_array_equal(whole[top : top + pixels.shape[0], left : left + pixels.shape[1]], pixels)


@pytest.mark.parametrize(("backend", "device"), WAYS)
def test_keypoints_follow_their_boxes_through_nms_that_has_to_be_finished(backend, device, tmp_path):
    options = {"size": (256, 256), "head": "yolov8-pose", "iou": ECHO_IOU}
    package = export_model(zoo("EchoPoser"), tmp_path / "echo", None, ["fp32"], **options).folder
    with load(package, backend, device, tmp_path, "fp32") as detector:
        results = detector([echo_image(chain(length)) for length in (3, 150, 61)], 0.01)
    for length, found in zip((3, 150, 61), results, strict=True):
        boxes = greedy_nms(chain(length))[0]
        assert len(boxes) == (length + 1) // 2
        wanted = np.c_[(boxes[:, :2] + boxes[:, 2:]) / 2, np.ones(len(boxes))]
        np.testing.assert_allclose(found.keypoints[:, 0], wanted, atol=1e-4)


@pytest.mark.parametrize(("backend", "device"), WAYS)
def test_rotated_nms_keeps_what_ultralytics_keeps_of_a_crowd(backend, device, tmp_path):
    nms = pytest.importorskip("ultralytics.utils.nms").non_max_suppression
    options = {"size": (256, 256), "head": "yolov8-obb", "iou": ECHO_IOU}
    package = export_model(zoo("EchoTurner"), tmp_path / "echo", None, ["fp32"], **options).folder
    images = np.stack([echo_image(crowd(seed)) for seed in range(4)])  # a batch of 3, and one of 1
    with load(package, backend, device, tmp_path, "fp32") as detector:
        results = detector(images, 0.01)
    table = EchoTurner()(torch.from_numpy(images).permute(0, 3, 1, 2) / 255)
    # On a busy machine, its default time limit leaves later images with nothing.
    expected = nms(table, 0.01, ECHO_IOU, nc=3, rotated=True, max_time_img=600)
    for found, wanted in zip(results, expected, strict=True):
        assert 10 < len(wanted) < 150
        ours = np.c_[found.rotated[:, :4], found.scores, found.labels, found.rotated[:, 4]]
        np.testing.assert_allclose(ours, wanted, atol=1e-4)
