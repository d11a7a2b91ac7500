"""Which boxes found an object, by COCO's rule. From that follow the thresholds, and the mAP's own noise."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.runtime.tasks.task import CocoEntry

IOUS = np.linspace(0.5, 0.95, 10)
RESAMPLES = 400
_RECALLS = np.linspace(0, 1, 101)
_MOST_NUMBERS = 1 << 22  # in one table of resamplings by boxes

Key = tuple[int, int]  # an image and a category


@dataclass(frozen=True)
class Hits:
    """One class's boxes, best first."""

    scores: np.ndarray
    images: np.ndarray  # of each box, as an index among the annotated ones
    is_true: np.ndarray  # [IoUs, boxes]
    is_excused: np.ndarray  # the same: it lies on a crowd, and so is neither true nor false
    objects: np.ndarray  # how many each image has


def is_counted(truth: CocoEntry) -> bool:
    return not truth["iscrowd"] and truth["area"] <= 1e10 and truth.get("num_keypoints") != 0


def find_hits(
    truths: Sequence[CocoEntry],
    found: Sequence[CocoEntry],
    ious: Mapping[Key, np.ndarray],
    images: Sequence[int],
    most: int,
) -> list[Hits]:
    """`ious` are faster-coco-eval's: of each image's `most` best boxes of a category, with its objects."""
    objects, scores = defaultdict[Key, list[CocoEntry]](list), defaultdict[Key, list[float]](list)
    for each in truths:
        objects[each["image_id"], each["category_id"]].append(each)
    for each in found:
        scores[each["image_id"], each["category_id"]].append(each["score"])
    index, by_class = {image: at for at, image in enumerate(images)}, defaultdict[int, list[int]](list)
    for image, category in sorted({*objects, *scores}):
        by_class[category].append(image)
    hits = []
    for category, own in by_class.items():
        keys, counts = [(image, category) for image in own], np.zeros(len(images))
        counts[[index[image] for image in own]] = [sum(map(is_counted, objects[key])) for key in keys]
        best = [sorted(scores[key], reverse=True)[:most] for key in keys]
        outcomes = np.hstack(
            [_greedy(ious.get(key), len(each), objects[key]) for key, each in zip(keys, best, strict=True)]
        )
        order = np.argsort(-(flat := np.concatenate(best)), kind="stable")
        places = np.repeat([index[image] for image in own], list(map(len, best)))
        hits.append(Hits(flat[order], places[order], outcomes[:, order] > 0, outcomes[:, order] < 0, counts))
    return hits


def _greedy(ious: np.ndarray | None, boxes: int, objects: Sequence[CocoEntry]) -> np.ndarray:
    """For each of IOUS and each box: 1 if it is true, 0 if false, and -1 if excused."""
    outcomes = np.zeros((len(IOUS), boxes), np.int8)
    if not (boxes and objects):
        return outcomes
    # Backwards, since COCO gives the last of equal overlaps.
    overlaps, objects = np.asarray(ious)[:, ::-1], objects[::-1]
    counts, is_crowd = np.array([(is_counted(each), each["iscrowd"]) for each in objects], bool).T
    is_free, levels = np.ones((len(IOUS), len(objects)), bool), np.arange(len(IOUS))
    for box in np.flatnonzero(overlaps.max(1) >= IOUS[0]):
        merits = np.where(is_free & (overlaps[box] >= IOUS[:, None]), overlaps[box] + 2 * counts, 0)
        best = merits.argmax(1)
        met = levels[merits[levels, best] > 0]
        outcomes[met, box] = np.where(counts[best[met]], 1, -1)
        is_free[met, best[met]] = is_crowd[best[met]]
    return outcomes


def precision_and_recall(hits: Sequence[Hits], thresholds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Over all classes, at an IoU of 0.5. Where no box is left, the precision is NaN."""
    true, counted = np.zeros((2, len(thresholds)))
    for each in hits:
        kept = np.searchsorted(-each.scores, -thresholds.astype(np.float32), "right")
        true += np.r_[0, each.is_true[0].cumsum()][kept]
        counted += np.r_[0, (~each.is_excused[0]).cumsum()][kept]
    with np.errstate(invalid="ignore"):
        return true / counted, true / sum(each.objects.sum() for each in hits)


def resamplings(images: int) -> np.ndarray:
    """`[RESAMPLES, images]`: how often each is drawn. The same number of images always gives the same."""
    drawn = np.random.RandomState(0).randint(images, size=(RESAMPLES, images))  # whose stream is frozen
    return np.array([np.bincount(each, minlength=images) for each in drawn], np.float32)


def weighted_maps(hits: Sequence[Hits], weights: np.ndarray) -> np.ndarray:
    """0..100, for each row of `weights`, as if each image came so many times."""
    total, classes = np.zeros((2, len(weights)))
    for each in (each for each in hits if each.objects.any()):
        objects, step = weights @ each.objects, max(1, _MOST_NUMBERS // max(1, len(each.scores)))
        classes += objects > 0
        for part in (slice(start, start + step) for start in range(0, len(weights), step)):
            total[part] += _aps(each, weights[part][:, each.images], objects[part])
    return 100 * total / np.maximum(classes, 1)


def _aps(hits: Hits, weights: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Precision matters only at the true boxes, which are few."""
    so_far, total = weights.cumsum(1), np.zeros(len(weights))
    for true, excused in zip(
        map(np.flatnonzero, hits.is_true), map(np.flatnonzero, hits.is_excused), strict=True
    ):
        found = weights[:, true].cumsum(1, np.float64)
        left_out = np.pad(weights[:, excused].cumsum(1), [(0, 0), (1, 0)])[:, np.searchsorted(excused, true)]
        precision = found / np.maximum(so_far[:, true] - left_out, 1)
        best_ahead = np.maximum.accumulate(precision[:, ::-1], 1)[:, ::-1]
        reached = np.searchsorted(_RECALLS, found / np.maximum(objects, 1)[:, None], "right")
        total += (best_ahead * np.diff(reached, prepend=0)).sum(1)
    return total / len(_RECALLS) / len(IOUS)
