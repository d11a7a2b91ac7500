"""Agreement on a few images, where one box decides.

A trained detector has boxes that any rounding moves: near-ties in NMS, and DETR's rival queries. TF32 rounds
as FP16 does, so an FP32 engine moves them too. Reruns of the model itself, on pixels that differ by one
level, show which boxes those are. They say nothing about an engine. All others are held to the usual floors.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from toolkit.accuracy.matching import (
    MIN_IOU,
    SAME_OBJECT_IOU,
    SCORE_TOLERANCE,
    THRESHOLD,
    Agreement,
    match_results,
    pair_boxes,
)
from toolkit.runtime.detections import Detections, box_iou
from toolkit.runtime.tasks import Result

_ENOUGH_BOXES = 20  # in all the images
_LEAST_SCORE = 1e-4  # FP16 runs out of digits below this
_REACH = 0.6  # of the threshold: the weakest box that could rise above it
_MOST_IN_REACH = 200  # in an image. With more, the scores are all alike, and their order is chance.


class Yardstick:
    def __init__(self, expected: Sequence[Result], reruns: Sequence[Sequence[Result]] = ()) -> None:
        """`expected` and each of `reruns` have a result for each image."""
        self._expected, self._threshold = expected, THRESHOLD
        self._unsteady: list[np.ndarray] = []
        if reruns:
            self._threshold = _threshold_for(_detections(expected))
            by_image = zip(*map(_detections, (expected, *reruns)), strict=True)
            self._unsteady = [self._unsteady_boxes(own, others) for own, *others in by_image]

    @property
    def weakest(self) -> float:
        """Results must hold the boxes from this score up."""
        return _REACH * self._threshold

    def agreement(self, results: Sequence[Result]) -> Agreement:
        if not self._unsteady:
            return match_results(self._expected, results)
        total = Agreement()
        sides = _detections(self._expected), _detections(results)
        for expected, found, unsteady in zip(*sides, self._unsteady, strict=True):
            pairing = pair_boxes(_rescaled(expected), _rescaled(found), _scale(self._threshold))
            missed = pairing.reference.boxes[pairing.reference_iou == 0]
            extra = pairing.found.boxes[pairing.found_iou == 0]
            total += Agreement(
                paired=pairing.agreement.paired,
                missed=sum(not (unsteady == box).all(1).any() for box in missed),
                extra=int((box_iou(extra, unsteady).max(1, initial=0) < SAME_OBJECT_IOU).sum()),
            )
        return total

    def _unsteady_boxes(self, expected: Detections, reruns: Sequence[Detections]) -> np.ndarray:
        """Those of either side that use up half of a tolerance."""
        boxes, halves = [], ((1 + MIN_IOU) / 2, SCORE_TOLERANCE / 2)
        for rerun in reruns:
            pairing = pair_boxes(_rescaled(expected), _rescaled(rerun), _scale(self.weakest), *halves)
            boxes.append(pairing.reference.boxes[pairing.reference_iou == 0])
            boxes.append(pairing.found.boxes[pairing.found_iou == 0])
        return np.concatenate(boxes)


def _detections(results: Sequence[Result]) -> list[Detections]:
    return [each for each in results if isinstance(each, Detections)]


def _threshold_for(expected: Sequence[Detections]) -> float:
    """A model for other things is sure of nothing in these images, so its best guesses are compared."""
    scores = np.sort(np.concatenate([each.scores for each in expected]))[::-1][:_ENOUGH_BOXES]
    for score in np.clip(scores[::-1], _LEAST_SCORE, THRESHOLD):
        if max(np.count_nonzero(each.scores >= _REACH * score) for each in expected) <= _MOST_IN_REACH:
            return float(score)
    return THRESHOLD


def _scale(scores: Any) -> Any:
    """Logarithmic under 0.5, so that a weak box's tolerance is a fifth of its score and not all of it."""
    weak = THRESHOLD * (1 + np.log(np.maximum(scores, 1e-30) / THRESHOLD))
    return np.where(scores < THRESHOLD, weak, scores).astype(np.float32)


def _rescaled(found: Detections) -> Detections:
    return replace(found, scores=_scale(found.scores))
