"""One image's detections, and which of them a caller wants."""

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from operator import index
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.masks import Masks

_PAIRS_AT_ONCE = 1 << 18  # they stay in the processor's cache


class _Named:
    """The class names lie in a slot, since `vars` gives only what the model predicts."""

    __slots__ = ("_names",)

    def __setstate__(self, state: Any) -> None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        vars(self).update(attributes)
        give_names([self], slots.get("_names", ()))


def give_names(results: Iterable[_Named], names: Sequence[str]) -> None:
    for each in results:
        object.__setattr__(each, "_names", names)


@dataclass(frozen=True, eq=False)
class Detections(_Named):
    """What was found in one image, best first and in its own pixels."""

    boxes: np.ndarray  # float32 [n, 4]: x1 y1 x2 y2
    scores: np.ndarray  # float32 [n]
    labels: np.ndarray  # int32 [n]: indices into `Detector.labels`
    _: KW_ONLY  # the rest are None where the model has none
    masks: Masks | None = None  # np.asarray gives bool [n, height, width]
    keypoints: np.ndarray | None = None  # float32 [n, k, 3]: x, y, confidence
    rotated: np.ndarray | None = None  # float32 [n, 5]: centre x and y, width, height, radians

    def __post_init__(self) -> None:
        # The class has the None, so `vars` gives only what the model predicts.
        held = self.__dict__
        for name in _OPTIONAL:
            if held[name] is None:
                del held[name]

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
        further = {name: each[which] for name in _OPTIONAL if (each := getattr(self, name)) is not None}
        taken = Detections(self.boxes[which], self.scores[which], self.labels[which], **further)
        give_names([taken], getattr(self, "_names", ()))
        return taken

    def to_supervision(self) -> Any:
        """supervision's `Detections`, with the class names and any masks or rotated boxes."""
        from toolkit.runtime.for_supervision import converted

        return converted(self, getattr(self, "_names", ()))


_OPTIONAL = [each.name for each in fields(Detections) if each.kw_only]


def only_boxes(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Detections:
    """Skips the constructor, which takes several times as long to set and drop each optional field."""
    found = object.__new__(Detections)
    vars(found).update(boxes=boxes, scores=scores, labels=labels)
    return found


@dataclass(frozen=True, eq=False)
class _Unread(Detections):
    reason: str

    @property
    def error(self) -> str:
        return self.reason

    def take(self, which: np.ndarray | slice) -> Detections:
        return unread(self.reason, super().take(which))


NOTHING = Detections(np.empty((0, 4), np.float32), np.empty(0, np.float32), np.empty(0, np.int32))


def unread(reason: str, nothing: Detections = NOTHING) -> Detections:
    """Holds an unreadable image's place among results."""
    return _Unread(**vars(nothing), reason=reason)


def label_name(labels: Sequence[str], label: int) -> str:
    return labels[label] if 0 <= label < len(labels) else f"class {label}"


def box_iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """`[n, m]` intersection over union; 0 where both boxes are empty."""
    return paired_iou(first[:, None], second[None])


def paired_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each box with the one at its place on the other side."""
    width = np.minimum(a[..., 2], b[..., 2]) - np.maximum(a[..., 0], b[..., 0])
    height = np.minimum(a[..., 3], b[..., 3]) - np.maximum(a[..., 1], b[..., 1])
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    area_a, area_b = ((box[..., 2] - box[..., 0]) * (box[..., 3] - box[..., 1]) for box in (a, b))
    union = area_a + area_b - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)


def touching(
    first: np.ndarray, first_labels: np.ndarray, second: np.ndarray, second_labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The indices of the pairs that share a label and some area, in the order of the first side.

    Few pairs touch at all, and comparisons find those far sooner than the IoU of every pair would.
    """
    x1, y1, x2, y2 = np.ascontiguousarray(second.T)
    step, found = max(1, _PAIRS_AT_ONCE // max(1, len(second))), [np.empty(0, np.intp)]
    for start in range(0, len(first), step):
        left, top, right, bottom = first[start : start + step].T[..., None]
        is_near = first_labels[start : start + step, None] == second_labels
        for low, high in (left, x2), (x1, right), (top, y2), (y1, bottom):
            is_near &= low < high
        found.append(np.flatnonzero(is_near) + start * len(second))
    return np.divmod(np.concatenate(found), max(1, len(second)))


class Selection(NamedTuple):
    """Which boxes the caller wants."""

    threshold: float
    labels: Sequence[int] | None = None


def select(
    names: Sequence[str], threshold: float, classes: Iterable[int | str] | int | str | None
) -> Selection:
    if not 0 <= threshold <= 1:
        raise BadInput(f"threshold is {threshold}. Use a score from 0 to 1.")
    if classes is None:
        return Selection(threshold)
    labels = []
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
