"""Hold INT8 against FP32, and find the layers that do the harm."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count, islice

import numpy as np

from toolkit.accuracy.matching import THRESHOLD, Agreement, match_results, relative_error
from toolkit.package.literals import Head
from toolkit.package.precisions import floor_of
from toolkit.runtime.detections import Detections, box_iou
from toolkit.runtime.tasks import Result, task_behind

MAX_SCORE_SHIFT = 0.03  # in the mean. INT8 can lower every score and leave mAP as it was.
WEAKEST = 0.1  # of the boxes that can be a partner
_COUNTED = 0.3  # the boxes whose changes are harm
# Over the floor, so that other images do not fall under it by chance. A few crowds can decide DETR's share.
_MARGIN, _DETR_MARGIN = 0.04, 0.14
_PROBES = 6  # images, for ranking layers

LayerNames = tuple[str, ...]


@dataclass(frozen=True)
class Int8Trial:
    agreement: Agreement
    score_shift: float
    harms: list[float]  # of each image

    def holds(self, head: Head) -> bool:
        matched = self.agreement.matched or 0
        return matched >= least_matched(head) and abs(self.score_shift) <= MAX_SCORE_SHIFT

    def __str__(self) -> str:
        return f"{self.agreement}, and a mean change in score of {self.score_shift:+.3f}"


def least_matched(head: Head) -> float:
    return floor_of("int8", head) + (_DETR_MARGIN if head.startswith("detr") else _MARGIN)


def judge(expected: Sequence[Result], results: Sequence[Result]) -> Int8Trial:
    harms, shifts = [], []
    for reference, found in zip(expected, results, strict=True):
        if isinstance(reference, Detections) and isinstance(found, Detections):
            (lost, shift), (added, _) = _nearest(reference, found), _nearest(found, reference)
            harms.append(lost + added)
            shifts += shift
        else:
            assert not isinstance(reference, Detections) and not isinstance(found, Detections)
            harms.append(sum(min(1, relative_error(reference[name], found[name])) for name in reference))
    return Int8Trial(match_results(expected, results), float(np.mean(shifts)) if shifts else 0, harms)


def _nearest(own: Detections, other: Detections) -> tuple[float, list[float]]:
    """How far boxes are from their nearest partners, in overlap and in score; and the changes in score.

    Unlike a count of misses, this grows smoothly, so a few images are enough to rank layers by it.
    """
    own = own[own.scores >= _COUNTED]
    if not (len(own) and len(other)):
        return float(own.scores.sum()), []
    overlap = np.nan_to_num(box_iou(own.boxes, other.boxes)) * (own.labels[:, None] == other.labels)
    changes = other.scores - own.scores[:, None]
    pairs = np.arange(len(own)), (np.abs(changes) - overlap).argmin(1)
    alike = np.minimum(overlap[pairs], task_behind(own).likeness(own, other, pairs))
    distances = np.minimum(1 - alike + np.abs(changes[pairs]), 1)
    return float(distances @ own.scores), changes[pairs][(alike >= 0.5) & (own.scores >= THRESHOLD)].tolist()


def return_layers(
    layers: LayerNames,
    head: Head,
    sets: Sequence[range],
    try_layers: Callable[[LayerNames, Sequence[int]], Int8Trial],
) -> tuple[LayerNames, Int8Trial]:
    """The layers to take out of INT8 for every set of images to hold, and the trial of the first set.

    If nothing holds, that is all of them, and the trial that failed. `try_layers` runs some of the images, by
    their places, with only those layers in INT8.
    """
    returned: list[str] = []
    worst: list[int] = []
    suspects = most_harmful(layers, lambda group: sum(try_layers(group, worst).harms))
    for rounds in count(1):
        chosen, trials = tuple(name for name in layers if name not in returned), []
        for places in sets:
            trials.append(try_layers(chosen, places))
            if not trials[-1].holds(head):
                break
        else:
            return tuple(returned), trials[0]
        # The same images throughout, so that harms can be compared.
        worst = worst or [places[at] for at in np.argsort(trials[-1].harms)[-_PROBES:]]
        # Each round runs every image, so they grow where the harm is spread thinly.
        returned += chain.from_iterable(islice(suspects, 1 + rounds // 3))
        if len(returned) == len(layers):
            break
    return tuple(returned), trials[-1]


def most_harmful(layers: LayerNames, harm_of: Callable[[LayerNames], float]) -> Iterator[LayerNames]:
    """All the layers, the worst first: alone, or with neighbours that are about as bad.

    The worst group is halved again and again, so one fragile layer among n costs 2 log n trials.
    """
    waiting = [(-np.inf, layers)]
    while waiting:
        _, group = heapq.heappop(waiting)
        halves = [group[: len(group) // 2], group[len(group) // 2 :]] if len(group) > 1 else []
        harms = list(map(harm_of, halves))
        if not halves or (len(group) <= len(layers) / 8 and min(harms) > max(harms) / 2):
            yield group
        else:
            for harm, half in zip(harms, halves, strict=True):
                heapq.heappush(waiting, (-harm, half))
