"""From a graph's fixed-size outputs to one image's detections."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import index
from typing import NamedTuple, SupportsIndex

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.fitting import Placement, to_images
from toolkit.package.manifest import Manifest


@dataclass(frozen=True, eq=False)
class Detections:
    """What was found in one image, best first."""

    boxes: np.ndarray  # float32 [n, 4]: x1 y1 x2 y2
    scores: np.ndarray  # float32 [n]
    labels: np.ndarray  # int32 [n]: indices into `Detector.labels`

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def error(self) -> str | None:
        """Why `Detector.stream` could not read the image, if it could not."""
        return None

    def __getitem__(self, key: int | slice | Sequence[int] | Sequence[bool] | np.ndarray) -> "Detections":
        """Some of the boxes: by a mask, a slice, indices or one index."""
        if isinstance(key, slice):
            return self.take(key)
        which = np.atleast_1d(np.asarray(key))
        return self.take(which if which.size else slice(0))

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        """One object, so that `np.array(results)` does not take it for a sequence."""
        holder = np.empty((), object)
        holder[()] = self
        return holder

    def take(self, which: np.ndarray | slice) -> "Detections":
        return Detections(self.boxes[which], self.scores[which], self.labels[which])


@dataclass(frozen=True, eq=False)
class _Unread(Detections):
    reason: str

    @property
    def error(self) -> str:
        return self.reason

    def take(self, which: np.ndarray | slice) -> Detections:
        return _Unread(self.boxes[which], self.scores[which], self.labels[which], self.reason)


def unread(reason: str) -> Detections:
    """Holds an unreadable image's place among results."""
    return _Unread(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32), reason)


def label_name(labels: Sequence[str], label: int) -> str:
    return labels[label] if 0 <= label < len(labels) else f"class {label}"


def captions(found: Detections, labels: Sequence[str]) -> list[str]:
    return [
        f"{label_name(labels, label)} {score:.2f}"
        for label, score in zip(found.labels, found.scores, strict=True)
    ]


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`[n, m]` intersection over union; 0 where both boxes are empty."""
    a, b = first[:, None], second[None]
    sides = np.maximum(np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2]), 0)
    shared = sides[..., 0] * sides[..., 1]
    area_a, area_b = ((box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b))
    union = area_a + area_b - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


class Selection(NamedTuple):
    """Which boxes the caller wants."""

    threshold: float
    labels: Sequence[int] | None = None


def select(
    manifest: Manifest, threshold: float, classes: Iterable[int | str] | int | str | None
) -> Selection:
    if not 0 <= threshold <= 1:
        raise BadInput(f"threshold is {threshold}. Use a score from 0 to 1.")
    if classes is None:
        return Selection(threshold)
    if manifest.head == "raw":
        raise BadInput("classes needs boxes, and this package has a raw head. Drop it.")
    names, labels = manifest.labels, []
    for each in classes if isinstance(classes, Iterable) and not isinstance(classes, str) else [classes]:
        if isinstance(each, str) and each in names:
            labels += [label for label, name in enumerate(names) if name == each]
        elif isinstance(each, SupportsIndex) and 0 <= index(each) < (len(names) or 1 << 31):
            labels.append(index(each))
        else:
            near = difflib.get_close_matches(str(each), names, 1)
            raise BadInput(
                f"classes has {each!r}, which is not one of the model's {len(names)}. "
                f"Use names or indices from detector.labels{f', such as {near[0]!r}' if near else ''}."
            )
    return Selection(threshold, labels)


def unpack(padded: Detections, threshold: float, nms_iou: float | None) -> Detections:
    """The boxes that score at least `threshold`. The result may be a view of `padded`."""
    count = np.count_nonzero(padded.scores >= threshold if threshold > 0 else padded.scores > 0)
    found = padded.take(slice(count))
    # A last label of -1-n means that NMS did not converge: the first n boxes are final.
    if nms_iou is not None and padded.labels[-1] < 0 and count > (final := -int(padded.labels[-1]) - 1):
        return _finish_nms(found, final, nms_iou)
    return found


def unpack_batch(
    outputs: Sequence[np.ndarray], placements: Sequence[Placement], selection: Selection, manifest: Manifest
) -> list[Detections]:
    """New arrays, in each image's pixels. NumPy's cost is by the call, so the images share the calls."""
    count, limit = len(placements), manifest.max_detections
    boxes, scores, labels = outputs
    threshold, wanted = selection
    if wanted is not None or (manifest.nms_iou is not None and min(labels[:count, -1].tolist()) < 0):
        padded = (Detections(*parts) for parts in zip(boxes[:count], scores, labels, strict=False))
        found = (unpack(each, threshold, manifest.nms_iou) for each in padded)
        if wanted is not None:
            found = (each.take(np.isin(each.labels, wanted)) for each in found)
        found = (each.take(slice(limit)) for each in found)
        return [
            Detections(placement.to_image(each.boxes), each.scores.copy(), each.labels.copy())
            for each, placement in zip(found, placements, strict=True)
        ]
    scores = scores[:count]
    counts = np.add.reduce(scores >= threshold if threshold > 0 else scores > 0, 1, np.int32).tolist()
    if limit is not None:
        counts = [min(each, limit) for each in counts]
    boxes = to_images(boxes[:count, : max(counts)], placements)
    return [
        Detections(boxes[row, :n].copy(), scores[row, :n].copy(), labels[row, :n].copy())
        for row, n in enumerate(counts)
    ]


def _finish_nms(found: Detections, final: int, iou: float) -> Detections:
    # The graph keeps every box that greedy NMS keeps, in order, so greedy NMS on them is exact.
    # Few pairs touch at all, and comparisons find those far sooner than the IoU of every pair would.
    (x1, y1, x2, y2), labels = np.ascontiguousarray(found.boxes.T), found.labels
    touch = labels[final:, None] == labels
    for low, high in (x1, x2), (y1, y2):
        touch &= low[final:, None] < high
        touch &= high[final:, None] > low
    worse, better = np.divmod(np.flatnonzero(touch), len(found))
    worse, better = worse[is_pair := worse + final > better] + final, better[is_pair]
    width, height = (
        np.minimum(high[worse], high[better]) - np.maximum(low[worse], low[better])
        for low, high in ((x1, x2), (y1, y2))
    )
    shared, area = width * height, (x2 - x1) * (y2 - y1)
    with np.errstate(all="ignore"):
        clash = shared / (area[worse] + area[better] - shared) > np.float32(iou)
    keep = [True] * len(found)
    for loser, winner in zip(worse[clash].tolist(), better[clash].tolist(), strict=True):
        if keep[winner]:
            keep[loser] = False
    return found.take(np.array(keep))
