"""AP by class and size, the thresholds and the bootstrap, against faster-coco-eval on the same boxes."""

from pathlib import Path

import numpy as np
import pytest
from faster_coco_eval import COCO, COCOeval_faster

from toolkit.accuracy.ground_truth import Annotations, Box
from toolkit.accuracy.hits import resamplings, weighted_maps
from toolkit.accuracy.mean_ap import GroundTruth
from toolkit.compare.scoring import scores_of
from toolkit.package.folder import open_package
from toolkit.runtime.detections import Detections

NAMES = {0: "red", 1: "green", 2: "blue"}
SIZES = dict.fromkeys(range(25), (800, 800))


def picture(random):
    """Objects of every size, some of them crowds, with boxes that are near them, double or false."""
    count = random.integers(0, 9)
    objects = np.c_[random.uniform(0, 200, (count, 2)), random.uniform(8, 160, (count, 1)).repeat(2, 1)]
    labels = random.integers(0, 3, count)
    truths = [
        Box(int(label), tuple(box), bool(random.random() < 0.15), {"area": 0.6 * box[2] * box[3]})
        for label, box in zip(labels, objects.tolist(), strict=True)
    ]
    picks = random.integers(0, max(count, 1), 2 * count)
    boxes = np.r_[objects[picks] * random.normal(1, 0.05, (len(picks), 4)), random.uniform(5, 200, (3, 4))]
    scores = np.sort(random.random(len(boxes)))[::-1].astype(np.float32)
    corners = np.c_[boxes[:, :2], boxes[:, :2] + boxes[:, 2:]].astype(np.float32)
    return truths, Detections(
        corners, scores, np.r_[labels[picks], random.integers(0, 3, 3)].astype(np.int32)
    )


def theirs(pictures, least=0.0):
    objects = [
        {
            "image_id": at,
            "category_id": box.category,
            "bbox": list(box.xywh),
            "iscrowd": int(box.crowd),
            **box.further,
        }
        for at, (truths, _) in enumerate(pictures)
        for box in truths
    ]
    coco = COCO(
        {
            "images": [{"id": at} for at in range(len(pictures))],
            "categories": [{"id": at, "name": name} for at, name in NAMES.items()],
            "annotations": [{"id": at, **each} for at, each in enumerate(objects, 1)],
        }
    )
    results = [
        {"image_id": at, "category_id": label, "bbox": [x, y, x2 - x, y2 - y], "score": score}
        for at, (_, found) in enumerate(pictures)
        for (x, y, x2, y2), score, label in zip(
            found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True
        )
        if score >= least
    ]
    evaluation = COCOeval_faster(coco, coco.loadRes(results), "bbox", print_function=lambda *_: None)
    evaluation.run()
    return evaluation


@pytest.fixture(params=range(3))
def case(request, tiny):
    random = np.random.default_rng(request.param)
    pictures = [picture(random) for _ in range(25)]
    annotations = Annotations(
        Path("a.json"), {at: each[0] for at, each in enumerate(pictures)}, NAMES, sizes=SIZES
    )
    truth = GroundTruth(annotations, open_package(tiny).manifest)
    return pictures, truth.evaluate(each[1] for each in pictures)


def test_ap_by_class_and_by_size_is_faster_coco_evals(case):
    pictures, evaluated = case
    scores, evaluation = scores_of(evaluated), theirs(pictures)
    by_size = [scores.object_sizes[name].ap for name in ("small", "medium", "large")]
    np.testing.assert_allclose([scores.map, *by_size], 100 * evaluation.stats[[0, 3, 4, 5]], atol=1e-3)
    by_class = evaluation.eval["precision"][..., 0, -1].mean((0, 1))
    np.testing.assert_allclose(
        [scores.classes[name].ap for name in NAMES.values()], 100 * by_class, atol=1e-3
    )


def test_a_resampled_map_is_that_of_the_images_drawn(case):
    pictures, evaluated = case
    weights = resamplings(len(pictures))[:2]
    for row, ours in zip(weights, weighted_maps(evaluated.hits, weights), strict=True):
        drawn = [pictures[at] for at in np.repeat(range(len(pictures)), row.astype(int))]
        assert ours == pytest.approx(100 * theirs(drawn).stats[0], abs=1e-3)


def test_recall_at_a_threshold_is_that_of_the_boxes_above_it(case):
    pictures, evaluated = case
    scores = scores_of(evaluated)
    best, counts = scores.thresholds.best_f1, [scores.classes[name].objects for name in NAMES.values()]
    recalls = theirs(pictures, best.threshold).eval["recall"][0, :, 0, -1]
    assert best.recall == pytest.approx(100 * np.average(recalls, weights=counts), abs=0.01)
    assert best.f1 == max(each.f1 for each in scores.thresholds.curve)


def test_the_thresholds_of_boxes_that_are_known(tiny):
    """Nine true boxes from 0.9 down to 0.5, a false one at 0.62, and false ones under 0.3."""
    truths = [Box(0, (30.0 * at, 0, 20, 20)) for at in range(9)]
    rows = [(30 * at, 0.9 - 0.05 * at) for at in range(9)] + [(500, 0.62), (600, 0.295), (700, 0.2)]
    xs, scores = np.array(sorted(rows, key=lambda row: -row[1]), np.float32).T
    found = Detections(np.c_[xs, xs * 0, xs + 20, xs * 0 + 20], scores, np.zeros(len(xs), np.int32))
    truth = GroundTruth(
        Annotations(Path("a.json"), {0: truths}, NAMES, sizes=SIZES), open_package(tiny).manifest
    )
    thresholds = scores_of(truth.evaluate([found])).thresholds
    assert (thresholds.best_f1.threshold, thresholds.best_f1.precision, thresholds.best_f1.recall) == (
        0.4,
        90,
        100,
    )
    assert (thresholds.precision_90.threshold, thresholds.precision_95.threshold) == (0.3, 0.63)
