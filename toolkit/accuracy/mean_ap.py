"""COCO mAP of whatever the model predicts, through faster-coco-eval."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from toolkit.accuracy.classes import map_classes
from toolkit.accuracy.ground_truth import Annotations, Box
from toolkit.errors import BadInput
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections
from toolkit.runtime.tasks import Result, task_of
from toolkit.runtime.tasks.task import Entry

MAX_DETECTIONS = 300  # an image


class GroundTruth:
    def __init__(self, annotations: Annotations, manifest: Manifest) -> None:
        self._task = task_of(manifest.head)
        if not self._task.has_boxes:
            raise BadInput(
                "A raw head gives no boxes, so it has no mAP. Drop --annotations, or give another --head."
            )
        self._annotations = annotations
        self._categories = map_classes(manifest.labels, annotations)
        self.truths = [
            self._truth(image, box, manifest) for image, boxes in annotations.boxes.items() for box in boxes
        ]
        self._evaluation(
            [], list(annotations.boxes)
        )  # so that whatever is wrong with them is said before anything is measured

    def _truth(self, image: int, box: Box, manifest: Manifest) -> Entry:
        entry = {
            "image_id": image,
            "category_id": box.category,
            "bbox": list(box.xywh),
            "area": box.xywh[2] * box.xywh[3],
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

    def mean_ap(self, results: Iterable[Result], places: Sequence[int] | None = None) -> float | None:
        """0..100, averaged over IoU or OKS 0.5 to 0.95.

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
        if not found:
            return 0.0
        evaluation = self._evaluation(found, [image for image in images if image in boxes])
        evaluation.run()
        return round(100 * max(0.0, float(evaluation.stats[0])), 4)

    def _entries(self, result: Detections) -> Iterable[Entry]:
        best = result.take(np.flatnonzero(np.isin(result.labels, list(self._categories)))[:MAX_DETECTIONS])
        rows = zip(best.boxes.tolist(), best.scores.tolist(), best.labels.tolist(), strict=True)
        for index, ((x, y, x2, y2), score, label) in enumerate(rows):
            box = {"category_id": self._categories[label], "bbox": [x, y, x2 - x, y2 - y], "score": score}
            yield box | self._task.entry(best, index)

    def _evaluation(self, found: list[Entry], images: Sequence[int]) -> Any:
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
