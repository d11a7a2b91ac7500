"""Keypoints: x, y and a confidence for each of a box's points."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.drawing import Figure
from toolkit.images.fitting import Placement
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections
from toolkit.runtime.tasks.task import CocoEntry, Task, in_pixels, numbers, rounded
from toolkit.runtime.tiles.merging import Merged
from toolkit.runtime.unpacking import RowIndex

_SEEN = 0.5  # a point with less confidence is not drawn, and may lie anywhere
_SIGMA = 0.05  # for agreement. An OKS of 0.8 is then about the shift that gives boxes an IoU of 0.8.
_CONFIDENCE_TOLERANCE = 0.1
_FILL = 0.53  # the share of its box that an object is taken to cover, where its area is not given
# COCO's points are the nose, then the left and right eye, ear, shoulder, elbow, wrist, hip, knee and ankle.
_PERSON = 17
_LIMBS = [(0, 1), (0, 2), (1, 3), (2, 4), (5, 6), (11, 12)]
_LIMBS += [(a + side, b + side) for a, b in ((5, 7), (7, 9), (5, 11), (11, 13), (13, 15)) for side in (0, 1)]


class KeypointTask(Task):
    name = field = "keypoints"

    def describe(self, further: Sequence[int]) -> str:
        return f"{further[0]} keypoints {'with' if further[1] == 3 else 'without'} confidences"

    def column(
        self,
        outputs: Sequence[Any],
        rows: Sequence[RowIndex],
        found: list[Detections],
        places: Sequence[Placement],
    ) -> Iterator[np.ndarray]:
        for every, kept, place in zip(outputs[0], rows, places, strict=False):
            offset, scale, limit = _frame(place, every.shape[1])
            yield np.minimum(np.maximum((every[kept] - offset) / scale, 0), limit)

    def of_tiles(self, merged: Merged, results: Sequence[Detections]) -> Detections:
        """Of an object in pieces, each point comes from the piece that is surest of it, and has it inside."""
        points, windows = np.concatenate(list(map(_points, results))), merged.windows[:, None]
        points[..., :2] += windows[..., :2]
        chosen = points[merged.rows]
        for at, rows in merged.pieces.items():
            places, window = points[rows, :, :2], windows[rows]
            is_inside = ((window[..., :2] < places) & (places < window[..., 2:])).all(2)
            best = (points[rows, :, 2] + is_inside).argmax(0)
            chosen[at] = points[rows[best], np.arange(len(best))]
        return self._with(merged.found, chosen)

    def entry(self, found: Detections, index: int) -> CocoEntry:
        return {"keypoints": rounded(_points(found)[index], 3)}

    def figure(self, found: Detections, index: int) -> Figure:
        points = _points(found)[index]
        groups = [*_LIMBS * (len(points) == _PERSON), *((at,) for at in range(len(points)))]
        strokes = [points[group, :2] for group in groups if points[group, 2].min() >= _SEEN]
        return replace(super().figure(found, index), strokes=strokes)

    def likeness(self, first: Detections, second: Detections, pairs: tuple[np.ndarray, ...]) -> np.ndarray:
        """OKS. A point that neither side sees need only be as unsure on both."""
        one, other, boxes = _points(first)[pairs[0]], _points(second)[pairs[1]], first.boxes[pairs[0]]
        area = np.maximum((boxes[:, 2:] - boxes[:, :2]).prod(1, keepdims=True), 1)
        near = np.exp(-np.square(one[..., :2] - other[..., :2]).sum(2) / (8 * _SIGMA**2 * area))
        is_as_sure = np.abs(one[..., 2] - other[..., 2]) <= _CONFIDENCE_TOLERANCE
        counts = (np.maximum(one[..., 2], other[..., 2]) >= _SEEN) | ~is_as_sure
        counts |= ~counts.any(1, keepdims=True)
        return (near * is_as_sure * counts).sum(1) / counts.sum(1)

    def truth(self, entry: CocoEntry, width: int, height: int, manifest: Manifest) -> CocoEntry:
        count = manifest.further_outputs[0].shape[1] or 0
        if entry.get("keypoints") is None and not entry["iscrowd"]:
            raise ValueError("has no keypoints")
        points = numbers(entry.get("keypoints") or [0] * 3 * count, "keypoints")
        if len(points) != 3 * count:
            raise ValueError(f"has {len(points) / 3:g} keypoints, where the model has {count}")
        in_pixels(points.reshape(-1, 3)[:, :2], entry, "keypoints")
        area = numbers(entry.get("area") or _FILL * entry["bbox"][2] * entry["bbox"][3], "areas")[0]
        return {"keypoints": points.tolist(), "num_keypoints": int((points[2::3] > 0).sum()), "area": area}

    def evaluation(self, truths: Any, results: Any, sigmas: Sequence[float], **options: Any) -> Any:
        from faster_coco_eval import COCOeval_faster

        count = len(truths.dataset["annotations"][0]["keypoints"]) // 3
        if not any(each["num_keypoints"] for each in truths.dataset["annotations"]):
            raise BadInput("No keypoint in the annotations is marked as labelled. Give ones that are.")
        if sigmas and len(sigmas) != count:
            raise BadInput(f"kpt_oks_sigmas has {len(sigmas)} numbers, for {count} keypoints. Correct it.")
        # The library has COCO's own for a person. For any other set of points, these are Ultralytics'.
        chosen = list(sigmas) or (None if count == _PERSON else [1 / count] * count)
        return COCOeval_faster(truths, results, "keypoints", kpt_oks_sigmas=chosen, **options)


def _points(found: Detections) -> np.ndarray:
    assert found.keypoints is not None
    return found.keypoints


@functools.lru_cache(4096)
def _frame(place: Placement, count: int) -> tuple[np.ndarray, ...]:
    """Each number's offset, scale and limit. Repeated for each point: NumPy is slow along an axis of 3."""
    return tuple(
        np.tile(each, (count, 1)) for each in np.c_[place.frame[:, :2], (0, 1, np.inf)].astype(np.float32)
    )
