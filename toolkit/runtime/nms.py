"""NMS on the CPU. gpu/nms.cu does the same operations, so that the two agree at the limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.package.literals import Head, split_head
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import paired_iou, touching

MOST_CANDIDATES = 30_000  # above the threshold, in an image; as in Ultralytics
_BLOCK = 128  # candidates that are settled among themselves, before they meet the rest
_TINY = np.float32(1e-7)


@dataclass(frozen=True)
class Rule:
    """When one box suppresses a weaker one."""

    iou: float
    is_agnostic: bool = False  # across classes too
    is_rotated: bool = False  # by Ultralytics' rule: by ProbIoU, and even if the better box is dropped

    @property
    def limit(self) -> np.float32:
        """Boxes overlap above this IoU, and rotated ones below this Bhattacharyya distance."""
        if self.is_rotated:  # ProbIoU is 1 - sqrt(1 - exp(-distance))
            return np.float32(-math.log(max(1 - (1 - self.iou) ** 2, float(_TINY))) if self.iou < 1 else 0)
        # torchvision compares in double precision, which is the same as rounding the limit down.
        near = np.float32(self.iou)
        return near if float(near) <= self.iou else np.nextafter(near, np.float32(0))


def rule_of(head: Head, iou: float | None, is_agnostic: bool) -> Rule | None:
    return None if iou is None else Rule(iou, is_agnostic, split_head(head)[1] == "obb")


def rule_in(manifest: Manifest) -> Rule | None:
    return rule_of(manifest.head, manifest.nms_iou, manifest.agnostic)


@dataclass(frozen=True)
class Final:
    """A batch's boxes after the threshold and NMS, best first. Every array has the batch axis."""

    counts: np.ndarray  # of the rows that each image uses
    passed: np.ndarray  # how many candidates were above its threshold
    arrays: Sequence[Any]  # boxes, scores and labels; then the task's rows, and what else it has
    is_placed: bool = False  # the boxes are in each image's own pixels, and no longer on the canvas


def as_columns(outputs: Sequence[np.ndarray]) -> Sequence[np.ndarray]:
    """A graph's outputs, with boxes, scores and labels in place of any `candidates`."""
    table, *further = outputs
    return [table[..., :4], table[..., 4], table[..., 5], *further] if table.shape[-1] == 6 else outputs


def passes(scores: np.ndarray, thresholds: Sequence[float]) -> np.ndarray:
    """For each of the first images. A score of 0 marks an unused row."""
    least = np.maximum(np.array(thresholds, np.float32), np.finfo(np.float32).smallest_normal)
    return scores[: len(least)] >= least[:, None]


def finish(outputs: Sequence[np.ndarray], rule: Rule | None, thresholds: Sequence[float]) -> Final:
    """With no rule, the graph has sorted its boxes. Those of a graph with NMS inside may still overlap."""
    arrays = boxes, scores, labels, *further = as_columns(outputs)
    is_passing = passes(scores, thresholds)
    passed = np.add.reduce(is_passing, 1, np.int32)
    if rule is None:
        return Final(passed, passed, arrays)
    shapes, kept = further[0] if rule.is_rotated else boxes, []
    for image, rows in enumerate(map(np.flatnonzero, is_passing)):
        rows = rows[np.argsort(-scores[image, rows], kind="stable")[:MOST_CANDIDATES]]
        groups = np.zeros(len(rows), np.int32) if rule.is_agnostic else labels[image, rows]
        with np.errstate(all="ignore"):
            suppress = _one_pass if rule.is_rotated else _greedy
            kept.append(rows[suppress(shapes[image, rows], groups, rule.limit)])
    counts = np.array(list(map(len, kept)))
    order = np.zeros((len(kept), counts.max()), np.intp)
    order[np.arange(order.shape[1]) < counts[:, None]] = np.concatenate(kept)
    taken = [each[np.arange(len(kept))[:, None], order] for each in arrays[:4]]
    return Final(counts, passed, [*taken[:2], taken[2].astype(np.int32), *taken[3:], *arrays[4:]])


def _greedy(boxes: np.ndarray, groups: np.ndarray, iou: np.float32) -> np.ndarray:
    """Which to keep, of boxes that are best first."""

    def overlapping(better: np.ndarray, worse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        better, worse = _near_pairs(boxes, groups, better, worse)
        is_over = paired_iou(boxes.take(better, 0), boxes.take(worse, 0)) > iou
        return better[is_over], worse[is_over]

    is_kept, waiting = np.ones(len(boxes), bool), np.arange(len(boxes))
    while len(waiting):
        block, waiting, dropped = waiting[:_BLOCK], waiting[_BLOCK:], set()
        for better, worse in zip(*(side.tolist() for side in overlapping(block, block)), strict=True):
            if better not in dropped:
                dropped.add(worse)
        is_kept[list(dropped)] = False
        if len(waiting):
            is_kept[overlapping(block[is_kept[block]], waiting)[1]] = False
            waiting = waiting[is_kept[waiting]]
    return is_kept


def _one_pass(rotated: np.ndarray, groups: np.ndarray, distance: np.float32) -> np.ndarray:
    """Which of the rotated boxes no better one overlaps. ProbIoU takes each for a Gaussian."""
    x, y, width, height, angle = rotated.T
    along, across, cos, sin = width * width / 12, height * height / 12, np.cos(angle), np.sin(angle)
    xx, yy = along * cos * cos + across * sin * sin, along * sin * sin + across * cos * cos
    xy, area = (along - across) * cos * sin, np.abs(width * height) / 6
    # Further apart than their reaches, two centres alone are over the distance.
    reach = 2 * np.sqrt(distance * np.stack([xx, yy], 1))
    extents = np.hstack([rotated[:, :2] - reach, rotated[:, :2] + reach])
    is_kept, ranks = np.ones(len(rotated), bool), np.arange(len(rotated))
    for first in range(0, len(ranks), _BLOCK):
        waiting = first + np.flatnonzero(is_kept[first:])
        a, b = _near_pairs(extents, groups, ranks[first : first + _BLOCK], waiting)
        both_xx, both_yy, both_xy, dx, dy = (
            xx[a] + xx[b],
            yy[a] + yy[b],
            xy[a] + xy[b],
            x[a] - x[b],
            y[a] - y[b],
        )
        determinant = np.maximum(both_xx * both_yy - both_xy * both_xy, 0) + _TINY
        apart = (both_xx * dy * dy + both_yy * dx * dx - 2 * both_xy * dx * dy) / determinant
        unlike = np.log(determinant / (area[a] * area[b] + _TINY))
        is_kept[b[0.25 * apart + 0.5 * unlike < distance]] = False
    return is_kept


def _near_pairs(
    extents: np.ndarray, groups: np.ndarray, better: np.ndarray, worse: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The ranks of those that touch, in the order of the better ones."""
    rows, columns = touching(extents.take(better, 0), groups[better], extents.take(worse, 0), groups[worse])
    better, worse = better[rows], worse[columns]
    return better[is_pair := better < worse], worse[is_pair]
