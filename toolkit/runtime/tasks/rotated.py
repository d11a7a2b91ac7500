"""Rotated boxes: a centre, a width, a height, and the angle from the x axis to the width, towards y."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from toolkit.images.drawing import Figure
from toolkit.images.fitting import Placement
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections, Selection
from toolkit.runtime.limits import Limits
from toolkit.runtime.tasks.task import CocoEntry, Task, crowd_outline, in_pixels, numbers, rounded
from toolkit.runtime.tiles.merging import Merged
from toolkit.runtime.unpacking import RowIndex

_AROUND = np.array([(-0.5, -0.5), (0.5, -0.5), (0.5, 0.5), (-0.5, 0.5)])


class RotatedTask(Task):
    name, field = "rotated boxes", "rotated"

    def describe(self, further: Sequence[int]) -> str:
        return "an angle in radians"

    def column(
        self,
        outputs: Sequence[Any],
        rows: Sequence[RowIndex],
        found: list[Detections],
        places: Sequence[Placement],
    ) -> Iterator[np.ndarray]:
        """A letterbox scales both axes alike but for rounding, so the angle stays."""
        for every, kept, place in zip(outputs[0], rows, places, strict=False):
            offset = np.array((place.left, place.top, 0, 0, 0), np.float32)
            scale = np.array((place.scale_x, place.scale_y) * 2 + (1,), np.float32)
            yield (every[kept] - offset) / scale

    def unpack(
        self,
        manifest: Manifest,
        limits: Limits,
        outputs: Any,
        placements: Sequence[Any],
        selections: Sequence[Selection],
    ) -> list[Any]:
        results = super().unpack(manifest, limits, outputs, placements, selections)
        for found, place in zip(results, placements, strict=True):
            if place.scale_x != place.scale_y:  # the graph's hull is then a little off
                np.minimum(np.maximum(hull(found.rotated), 0), place.frame[2], out=found.boxes)
        return results

    def of_tiles(self, merged: Merged, results: Sequence[Detections]) -> Detections:
        rotated, found = np.concatenate(list(map(_rotated, results))), merged.found
        rotated[:, :2] += merged.windows[:, :2]
        chosen = rotated[merged.rows]
        for at, rows in merged.pieces.items():
            chosen[at] = _around(rotated[rows])
            found.boxes[at] = hull(chosen[at, None])[0].clip(0, merged.picture[::-1] * 2)
        return self._with(found, chosen)

    def entry(self, found: Detections, index: int) -> CocoEntry:
        box = _rotated(found)[index]
        return {"corners": rounded(corners(box)), "rotated": [*rounded(box[:4]), *rounded(box[4:], 5)]}

    def figure(self, found: Detections, index: int) -> Figure:
        return replace(super().figure(found, index), corners=corners(_rotated(found)[index]))

    def likeness(self, first: Detections, second: Detections, pairs: tuple[np.ndarray, ...]) -> np.ndarray:
        one, other = _rotated(first)[pairs[0]], _rotated(second)[pairs[1]]
        # Boxes with no area overlap nothing, not even their twins.
        return np.where(np.abs(one - other).max(1, initial=0) < 1e-3, 1, rotated_iou(one, corners(other)))

    def truth(self, entry: CocoEntry, width: int, height: int, manifest: Manifest) -> CocoEntry:
        outline = entry.get("corners") or entry.get("segmentation")
        points = numbers(outline if isinstance(outline, list) else [], "corners")
        if len(points) == 10 and (points[:2] == points[8:]).all():  # closed, as GIS tools write a ring
            points = points[:8]
        if len(points) != 8 and not entry["iscrowd"]:
            raise ValueError("has no outline of four corners")
        return {
            "corners": in_pixels(points, entry, "corners").tolist()
            if len(points) == 8
            else crowd_outline(entry)
        }

    def evaluation(self, truths: Any, results: Any, sigmas: Sequence[float], **options: Any) -> Any:
        evaluation = super().evaluation(truths, results, sigmas, **options)

        def ious(image: int, category: int) -> np.ndarray | list:
            wanted, found = (
                side.get(image, category) for side in (evaluation.gt_dataset, evaluation.dt_dataset)
            )
            if not (wanted and found):
                return []
            best = sorted(found, key=lambda each: -each["score"])[: evaluation.params.maxDets[-1]]
            outlines = np.array([each["corners"] for each in wanted]).reshape(-1, 4, 2)
            return rotated_iou(np.array([each["rotated"] for each in best])[:, None], outlines)

        evaluation.computeIoU = ious
        return evaluation


def _rotated(found: Detections) -> np.ndarray:
    assert found.rotated is not None
    return found.rotated


def _axes(boxes: np.ndarray) -> np.ndarray:
    """`[..., 2, 2]`: the directions of the width and of the height."""
    cos, sin = np.cos(boxes[..., 4]), np.sin(boxes[..., 4])
    return np.stack([cos, sin, -sin, cos], -1).reshape(*cos.shape, 2, 2)


def corners(boxes: np.ndarray) -> np.ndarray:
    """`[..., 4, 2]`, in order around each box."""
    return boxes[..., None, :2] + (_AROUND * boxes[..., None, 2:4]) @ _axes(boxes)


def _around(pieces: np.ndarray) -> np.ndarray:
    """The smallest box that holds them all, at the angle of one of them."""
    axes = _axes(pieces)
    turned = corners(pieces).reshape(-1, 2) @ axes.swapaxes(1, 2)
    low, high = turned.min(1), turned.max(1)
    best = (high - low).prod(1).argmin()
    return np.r_[(low + high)[best] / 2 @ axes[best], (high - low)[best], pieces[best, 4]]


def hull(boxes: np.ndarray) -> np.ndarray:
    sides, angle = boxes[:, 2:4], boxes[:, 4:]
    reach = (sides * np.abs(np.cos(angle)) + sides[:, ::-1] * np.abs(np.sin(angle))) * 0.5
    return np.concatenate([boxes[:, :2] - reach, boxes[:, :2] + reach], 1)


def rotated_iou(boxes: np.ndarray, polygons: np.ndarray) -> np.ndarray:
    """Exact, for `[..., 5]` and `[..., points, 2]`, which broadcast.

    Pressing a polygon's outline into a box leaves the area that they share. Each edge is first cut where it
    crosses the lines of the box's sides. Unlike clipping, that needs no special case for edges that touch.
    """
    boxes = boxes.astype(np.float64)
    points = (polygons - boxes[..., None, :2]) @ _axes(boxes).swapaxes(-1, -2)
    half, edges = np.abs(boxes[..., None, 2:4]) / 2, np.roll(points, -1, -2) - points
    with np.errstate(all="ignore"):
        cuts = np.concatenate([(half - points) / edges, (-half - points) / edges, 0 * points[..., :1]], -1)
        along = np.sort(np.nan_to_num(cuts).clip(0, 1))[..., None]
        pieces = (points[..., None, :] + along * edges[..., None, :]).clip(
            -half[..., None, :], half[..., None, :]
        )
        shared = _area(pieces.reshape(*points.shape[:-2], 5 * points.shape[-2], 2))
        return np.nan_to_num(shared / (_area(points) + np.abs(boxes[..., 2] * boxes[..., 3]) - shared))


def _area(points: np.ndarray) -> np.ndarray:
    after = np.roll(points, -1, -2)
    return np.abs((points[..., 0] * after[..., 1] - points[..., 1] * after[..., 0]).sum(-1)) / 2
