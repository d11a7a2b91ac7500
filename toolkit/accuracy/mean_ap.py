"""COCO mAP of whatever the model predicts, through faster-coco-eval."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.accuracy.classes import map_classes
from toolkit.accuracy.ground_truth import Annotations, Box
from toolkit.accuracy.hits import Hits, find_hits, is_counted
from toolkit.errors import BadInput
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections
from toolkit.runtime.tasks import Result, task_of
from toolkit.runtime.tasks.task import CocoEntry

log = logging.getLogger(__name__)

_BOXES_AN_IMAGE = 300
_BOXES_AN_OBJECT = 3  # where a limit is raised: room for false boxes among the true ones


@dataclass(frozen=True)
class Evaluated:
    """AP is from 0 to 100. Each class or size comes with its AP and its number of objects."""

    map: float
    classes: dict[str, tuple[float, int]]
    object_sizes: dict[str, tuple[float, int]]
    hits: list[Hits]


class GroundTruth:
    def __init__(self, annotations: Annotations, manifest: Manifest) -> None:
        self._task = task_of(manifest.head)
        if not self._task.has_boxes:
            raise BadInput(
                "A raw head gives no boxes, so it has no mAP. Drop --annotations, or give another --head."
            )
        self._annotations = annotations
        self._categories = map_classes(manifest.labels, annotations)
        labels = dict(enumerate(manifest.labels))
        self._names = {each: labels.get(label, str(each)) for label, each in self._categories.items()}
        self._names |= annotations.names
        self.truths = [
            self._truth(image, box, manifest) for image, boxes in annotations.boxes.items() for box in boxes
        ]
        objects = [(each["image_id"], each["category_id"]) for each in self.truths if not each["iscrowd"]]
        of_a_class = max(Counter(objects).values(), default=0)
        in_an_image = max(Counter(image for image, _ in objects).values(), default=0)
        # Made now, so that whatever is wrong with the annotations is said before anything is measured.
        usual = self._evaluation([], list(annotations.boxes)).params.maxDets[-1]
        self._most_of_a_class = usual if of_a_class <= usual else _BOXES_AN_OBJECT * of_a_class
        self._most_in_an_image = max(_BOXES_AN_IMAGE, _BOXES_AN_OBJECT * in_an_image)
        self.raised_limit = None if of_a_class <= usual else self._most_of_a_class
        if self.raised_limit:
            log.info(
                "An image has %d objects of one class, so mAP counts up to %d such boxes, not COCO's %d.",
                of_a_class,
                self.raised_limit,
                usual,
            )

    def _truth(self, image: int, box: Box, manifest: Manifest) -> CocoEntry:
        entry = {
            "image_id": image,
            "category_id": box.category,
            "bbox": list(box.xywh),
            # COCO ignores an object of this area, and any box that matches it. A crowd would excuse more.
            "area": 1e11 if box.is_difficult else _area(box),
            "iscrowd": int(box.crowd),
        }
        given = {"bbox": box.xywh, "iscrowd": box.crowd, **box.further}
        try:
            return entry | self._task.truth(given, *self._annotations.sizes[image], manifest)
        except ValueError as error:
            which = (
                given.get("where") or f"In {self._annotations.path}, annotation {given.get('id', box.xywh)}"
            )
            raise BadInput(
                f"{which} {error}. This model's mAP is that of its {self._task.name}: "
                "give annotations that have those, or drop --annotations."
            ) from error

    def evaluate(self, results: Iterable[Result], places: Sequence[int] | None = None) -> Evaluated | None:
        """Averaged over IoU or OKS 0.5 to 0.95.

        `results` are in the order of the images, or of those at `places`. None if those have no objects.
        """
        boxes, found = self._annotations.boxes, []
        images = range(max(boxes) + 1) if places is None else places
        for image, result in zip(images, results, strict=False):
            assert isinstance(result, Detections)
            if image in boxes:
                found += [entry | {"image_id": image} for entry in self._entries(result)]
        if places is not None and not any(map(boxes.get, places)):
            return None
        annotated = [image for image in images if image in boxes]
        present = set(annotated)
        truths = [each for each in self.truths if each["image_id"] in present]
        evaluation = self._evaluation(found, annotated)
        params, ious = evaluation.params, {}
        # By IoU, recall, category and size of object. It is -1 where there are no objects.
        precisions = np.zeros((1, 1, len(params.catIds), len(params.areaRng)))
        if found:
            params.maxDets = [self._most_of_a_class]
            evaluation.evaluate()
            evaluation.accumulate()
            precisions, ious = evaluation.eval["precision"][..., -1], evaluation.ious
        counted = list(filter(is_counted, truths))
        counts, classes = Counter(each["category_id"] for each in counted), dict[str, tuple[float, int]]()
        for at, category in enumerate(evaluation.params.catIds):
            if counts[category]:
                name = self._names.get(category, str(category))
                name = f"{name} ({category})" if name in classes else name
                classes[name] = _ap(precisions[:, :, at, 0]), counts[category]
        sizes = {
            name: (_ap(precisions[..., at]), count)
            for at, (name, (least, most)) in enumerate(zip(params.areaRngLbl, params.areaRng, strict=True))
            if at and (count := sum(least <= each["area"] <= most for each in counted))
        }
        hits = find_hits(truths, found, ious, annotated, self._most_of_a_class)
        return Evaluated(_ap(precisions[..., 0]), classes, sizes, hits)

    def mean_ap(self, results: Iterable[Result], places: Sequence[int] | None = None) -> float | None:
        evaluated = self.evaluate(results, places)
        return evaluated.map if evaluated else None

    def _entries(self, result: Detections) -> Iterable[CocoEntry]:
        best = result.take(
            np.flatnonzero(np.isin(result.labels, list(self._categories)))[: self._most_in_an_image]
        )
        rows = zip(best.boxes.tolist(), best.scores.tolist(), best.labels.tolist(), strict=True)
        for index, ((x, y, x2, y2), score, label) in enumerate(rows):
            box = {"category_id": self._categories[label], "bbox": [x, y, x2 - x, y2 - y], "score": score}
            yield box | self._task.entry(best, index)

    def _evaluation(self, found: list[CocoEntry], images: Sequence[int]) -> Any:
        from faster_coco_eval import COCO

        annotations = self._annotations
        # An image with no label file has no size on record, and no outline that needs one.
        sizes = {image: annotations.sizes.get(image, (0, 0)) for image in images}
        truths = [truth for truth in self.truths if truth["image_id"] in sizes]
        categories = {*self._categories.values(), *(truth["category_id"] for truth in self.truths)}
        coco = COCO(
            {
                "images": [{"id": image, "width": w, "height": h} for image, (w, h) in sizes.items()],
                "categories": [{"id": category, "name": str(category)} for category in categories],
                "annotations": [{"id": number, **truth} for number, truth in enumerate(truths, 1)],
            }
        )
        results = coco.loadRes(found) if found else None
        return self._task.evaluation(coco, results, annotations.sigmas, print_function=lambda *_: None)


def _area(box: Box) -> float:
    """COCO sorts objects into sizes by the area of their outlines."""
    stated = box.further.get("area")
    return stated if isinstance(stated, int | float) and 0 < stated < 1e10 else math.prod(box.xywh[2:])


def _ap(precisions: np.ndarray) -> float:
    return round(100 * float(known.mean()), 4) if (known := precisions[precisions > -1]).size else 0.0
