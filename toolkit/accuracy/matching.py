"""Agreement between a backend and the reference, an object at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from toolkit.package.literals import Head, Precision
from toolkit.package.precisions import DEFAULTS, floor_of, widest_first
from toolkit.runtime.detections import Detections, paired_iou, touching
from toolkit.runtime.tasks import Result, task_behind

THRESHOLD = 0.5
WEAKEST = 0.001  # results for mAP keep boxes down to this score
MIN_IOU = 0.8
SCORE_TOLERANCE = 0.1
MAX_MAP_DROP = 0.5
LEAST_MAP = 1  # under this, the model is not being fed, read or scored as it was trained
RAW_TOLERANCE = 0.02  # relative error of a raw output
SAME_OBJECT_IOU = 0.5
_TWINS = 0.01  # pixels


def floors(
    min_matched: float, precisions: Iterable[Precision] = (), head: Head | None = None
) -> dict[Precision, float]:
    """A budget can raise the floors, and never lower them. Any but the default ones must be named."""
    return {each: max(floor_of(each, head), min_matched) for each in widest_first([*DEFAULTS, *precisions])}


def weakest_compared(threshold: float) -> float:
    """The lowest score that any matching at `threshold` looks at."""
    return max(WEAKEST, min(threshold - SCORE_TOLERANCE, threshold / 2))


@dataclass(frozen=True)
class Agreement:
    """Counts of boxes, or of images for raw outputs."""

    paired: int = 0
    missed: int = 0  # only the reference has it
    extra: int = 0  # only the backend has it

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(self.paired + other.paired, self.missed + other.missed, self.extra + other.extra)

    @property
    def total(self) -> int:
        return self.paired + self.missed + self.extra

    @property
    def matched(self) -> float | None:
        """None when neither side found anything, which verifies nothing."""
        return self.paired / self.total if self.total else None

    def contradicts(self, precision: Precision, head: Head | None = None) -> bool:
        """For checks on a few images. With at least ten boxes, one missed and one extra are allowed."""
        is_allowed = self.total >= 10 and self.missed <= 1 and self.extra <= 1
        return self.matched is not None and self.matched < floor_of(precision, head) and not is_allowed

    def __str__(self) -> str:
        return f"{self.paired} matched, {self.missed} missed, {self.extra} extra"


@dataclass(frozen=True)
class Pairing:
    """Each side's boxes that count, and the IoU of each with its partner: 0 where it has none."""

    reference: Detections
    found: Detections
    reference_iou: np.ndarray
    found_iou: np.ndarray

    @property
    def agreement(self) -> Agreement:
        missed, extra = (int((iou == 0).sum()) for iou in (self.reference_iou, self.found_iou))
        return Agreement(len(self.reference) - missed, missed, extra)

    @property
    def distance(self) -> float:
        """The boxes without a partner, plus a fraction for the worst of the pairs."""
        paired = self.reference_iou[self.reference_iou > 0]
        return self.agreement.missed + self.agreement.extra + 1 - float(paired.min(initial=1))


def match_boxes(
    reference: Detections,
    found: Detections,
    threshold: float = THRESHOLD,
    min_iou: float = MIN_IOU,
    score_tolerance: float = SCORE_TOLERANCE,
) -> Agreement:
    return pair_boxes(reference, found, threshold, min_iou, score_tolerance).agreement


def found_again(
    library: Detections, found: Detections, width: int, height: int, threshold: float = THRESHOLD
) -> Agreement:
    """How many of a library's boxes are in `found`.

    The two saw different pixels, so this asks only for the same object, at half the threshold or more.
    """
    wanted, found = library.take(library.scores >= threshold), found.take(found.scores >= threshold / 2)
    clipped = Detections(wanted.boxes.clip(0, (width, height) * 2), wanted.scores, wanted.labels)
    clipped = clipped.take(
        (clipped.boxes[:, 2:] - clipped.boxes[:, :2]).min(1) > 0
    )  # not those on the padding
    return replace(match_boxes(clipped, found, 0, SAME_OBJECT_IOU, 1), extra=0)


def loses_too_many(lost: int, boxes: int, head: Head, has_remedy: bool) -> bool:
    """Of a library's boxes. DETR swaps about a tenth at any change of pixels, with no loss in mAP."""
    is_evidence = lost > 1 or boxes < 5
    return is_evidence and lost > boxes * (0.2 if head.startswith("detr") and not has_remedy else 0.05)


def pair_boxes(
    reference: Detections,
    found: Detections,
    threshold: float = THRESHOLD,
    min_iou: float = MIN_IOU,
    score_tolerance: float = SCORE_TOLERANCE,
) -> Pairing:
    """Pair boxes one to one. Pass in weaker boxes too: a partner may score just under `threshold`.

    Whatever else the reference has of an object, such as its mask, must be as alike as its box.
    """
    reference, found = (side.take(side.scores >= threshold - score_tolerance) for side in (reference, found))
    counts_a, counts_b = reference.scores >= threshold, found.scores >= threshold
    # Boxes clipped to nothing overlap nothing, not even their twins.
    rows, columns = touching(_widened(reference.boxes), reference.labels, _widened(found.boxes), found.labels)
    one, other = reference.boxes[rows], found.boxes[columns]
    overlap = np.where(np.abs(one - other).max(1, initial=0) < _TWINS, 1, paired_iou(one, other))
    allowed = (
        (overlap >= min_iou)
        & (np.abs(reference.scores[rows] - found.scores[columns]) <= score_tolerance)
        & (counts_a[rows] | counts_b[columns])
    )
    rows, columns = pairs = rows[allowed], columns[allowed]
    overlap = np.minimum(overlap[allowed], task_behind(reference).likeness(reference, found, pairs))
    iou_a, iou_b = np.zeros(len(reference)), np.zeros(len(found))
    for index in np.argsort(-overlap, kind="stable"):
        row, column = rows[index], columns[index]
        if overlap[index] >= min_iou and not (iou_a[row] or iou_b[column]):
            iou_a[row] = iou_b[column] = max(overlap[index], 1e-9)
    counts_a, counts_b = counts_a | (iou_a > 0), counts_b | (iou_b > 0)
    return Pairing(reference.take(counts_a), found.take(counts_b), iou_a[counts_a], iou_b[counts_b])


def _widened(boxes: np.ndarray) -> np.ndarray:
    first, second = boxes[:, :2], boxes[:, 2:]
    return np.hstack([np.minimum(first, second) - _TWINS, np.maximum(first, second) + _TWINS])


def relative_error(reference: np.ndarray, found: np.ndarray) -> float:
    if reference.shape != found.shape:
        return np.inf
    compared = ~(np.isinf(reference) & (reference == found))  # a masked value that stayed masked
    exact = reference[compared].astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.linalg.norm(found[compared] - exact) / max(float(np.linalg.norm(exact)), 1e-9)
    return float(error) if np.isfinite(error) else np.inf


def match_results(
    references: Iterable[Result], results: Iterable[Result], threshold: float = THRESHOLD
) -> Agreement:
    total = Agreement()
    for reference, found in zip(references, results, strict=True):
        if isinstance(reference, Detections):
            assert isinstance(found, Detections)
            total += match_boxes(reference, found, threshold)
        else:
            assert not isinstance(found, Detections)
            same = all(relative_error(reference[name], found[name]) <= RAW_TOLERANCE for name in reference)
            total += Agreement(paired=int(same), missed=int(not same))
    return total
