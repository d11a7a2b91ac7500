"""Boxes, and the steps at which another task adds to them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolkit.images.drawing import Figure
from toolkit.images.fitting import Placement
from toolkit.package.manifest import Manifest, TensorSpec, Variant
from toolkit.runtime.detections import NOTHING, Detections, Selection, give_names, select
from toolkit.runtime.gpu.buffers import Resident
from toolkit.runtime.gpu.cuda import Stream
from toolkit.runtime.limits import Limits
from toolkit.runtime.nms import Final, finish, rule_in
from toolkit.runtime.tiles.merging import Merged
from toolkit.runtime.unpacking import RowIndex, unpack_boxes

Result = Detections | Mapping[str, np.ndarray]
CocoEntry = dict[str, Any]  # a result or an annotation, with COCO's keys


class Task:
    name = "boxes"
    field = ""  # the one of `Detections` that it fills
    has_boxes = True  # and so takes images, which the graph normalises

    def describe(self, further: Sequence[int]) -> str:
        """What a row has after its box and class, given that part's shape."""
        return ""

    # Running.

    def select(self, manifest: Manifest, threshold: float, classes: Any) -> Selection:
        return select(manifest.labels, threshold, classes)

    def resident(self, stream: Stream, variant: Variant) -> Resident | None:
        """What stands for the graph's last output, if that stays on the GPU."""
        return None

    def column(
        self,
        outputs: Sequence[Any],
        rows: Sequence[RowIndex],
        found: list[Detections],
        places: Sequence[Placement],
    ) -> Iterable[object]:
        """Each image's `field`, from the further outputs. It must share no memory with them."""
        raise NotImplementedError

    def unpack(
        self,
        manifest: Manifest,
        limits: Limits,
        outputs: Any,
        placements: Sequence[Any],
        selections: Sequence[Selection],
    ) -> list[Any]:
        """`outputs` are the graph's own, unless the GPU has made them `Final`."""
        if not isinstance(outputs, Final):
            rule = rule_in(manifest)
            outputs = finish(outputs, rule, [each.threshold for each in selections])
        found, rows = unpack_boxes(outputs, placements, selections, limits)
        found = self._completed(outputs.arrays, rows, found, placements) if self.field else found
        give_names(found, manifest.labels)
        return found

    def on_canvas(self, final: Final, whole: Placement) -> list[Detections]:
        """Upright boxes are not clipped."""
        rows = list(map(slice, final.counts.tolist()))
        found = [Detections(*(each[at, kept] for each in final.arrays[:3])) for at, kept in enumerate(rows)]
        return self._completed(final.arrays, rows, found, [whole] * len(found)) if self.field else found

    def _completed(
        self,
        outputs: Sequence[Any],
        rows: Sequence[RowIndex],
        found: list[Detections],
        places: Sequence[Placement],
    ) -> list[Detections]:
        columns = self.column(outputs[3:], rows, found, places)
        return [self._with(each, column) for each, column in zip(found, columns, strict=True)]

    def _with(self, found: Detections, column: Any) -> Detections:
        return Detections(found.boxes, found.scores, found.labels, **{self.field: column})

    def of_tiles(self, merged: Merged, results: Sequence[Detections]) -> Detections:
        """The merged boxes, with what else the tiles' `results` have for them."""
        return merged.found

    def nothing(self, manifest: Manifest) -> Detections:
        return self._with(NOTHING, self._no_column(manifest)) if self.field else NOTHING

    def _no_column(self, manifest: Manifest) -> object:
        return np.empty([0, *(side or 0 for side in manifest.further_outputs[0].shape[1:])], np.float32)

    # Handing results to another process.

    def served(self, manifest: Manifest) -> list[TensorSpec]:
        """The arrays of one image's result."""
        return [
            TensorSpec(name="boxes", dtype="float32", shape=(None, 4)),
            TensorSpec(name="scores", dtype="float32", shape=(None,)),
            TensorSpec(name="labels", dtype="int32", shape=(None,)),
            *(
                each.model_copy(update={"shape": (None, *each.shape[1:])})
                for each in manifest.further_outputs
            ),
        ]

    def saved(self, result: Any) -> Iterator[np.ndarray]:
        return (each for each in vars(result).values() if isinstance(each, np.ndarray))

    def restored(self, manifest: Manifest, read: Callable[[], np.ndarray]) -> Result:
        found = Detections(read(), read(), read())
        return self._with(found, self._read_column(read)) if self.field else found

    def _read_column(self, read: Callable[[], np.ndarray]) -> object:
        return read()

    def entry(self, found: Detections, index: int) -> CocoEntry:
        """What it adds to a box in COCO's results format."""
        return {}

    def figure(self, found: Detections, index: int) -> Figure:
        return Figure(found.boxes[index][[(0, 1), (2, 1), (2, 3), (0, 3)]])

    # Accuracy.

    def likeness(self, first: Detections, second: Detections, pairs: tuple[np.ndarray, ...]) -> np.ndarray:
        """From 0 to 1, on the scale of an IoU, for each of these pairs of indices."""
        return np.ones(len(pairs[0]))

    def truth(self, entry: CocoEntry, width: int, height: int, manifest: Manifest) -> CocoEntry:
        """What mAP needs of an annotation beyond its box. A ValueError says what that lacks."""
        return {}

    def evaluation(self, truths: Any, results: Any, sigmas: Sequence[float], **options: Any) -> Any:
        """faster-coco-eval's, for two of its data sets. `sigmas` are the annotations' own, for keypoints."""
        from faster_coco_eval import COCOeval_faster

        return COCOeval_faster(truths, results, "bbox", **options)


def rounded(values: np.ndarray, digits: int = 2) -> list[float]:
    return [round(value, digits) for value in values.ravel().tolist()]


def numbers(values: object, what: str) -> np.ndarray:
    """An annotation's list, flat."""
    try:
        array = np.array(values, np.float64).ravel()
    except (TypeError, ValueError):
        array = np.array([np.nan])
    if not np.isfinite(array).all():
        raise ValueError(f"has {what} that are not all numbers")
    return array


def in_pixels(coordinates: np.ndarray, entry: CocoEntry, what: str) -> np.ndarray:
    if 0 < coordinates.max(initial=0) <= 1 and min(entry["bbox"][2:]) > 3:
        raise ValueError(f"has {what} in fractions of the image, where COCO has pixels")
    return coordinates


def crowd_outline(entry: CocoEntry) -> list[float]:
    """A crowd only excuses the results that lie on it, so its box will do. Nothing for any other object."""
    x, y, width, height = entry["bbox"]
    return [x, y, x + width, y, x + width, y + height, x, y + height] * entry["iscrowd"]
