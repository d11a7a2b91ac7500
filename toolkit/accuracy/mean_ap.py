"""COCO mAP, through faster-coco-eval."""

from collections.abc import Iterable

import numpy as np

from toolkit.accuracy.classes import map_classes
from toolkit.accuracy.ground_truth import Annotations
from toolkit.accuracy.matching import Result
from toolkit.errors import BadInput
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections

MAX_DETECTIONS = 300  # an image


class GroundTruth:
    def __init__(self, annotations: Annotations, manifest: Manifest) -> None:
        if manifest.head == "raw":
            raise BadInput(
                "A raw head gives no boxes, so it has no mAP. Drop --annotations, or give another --head."
            )
        self._annotations = annotations
        self._categories = map_classes(manifest.labels, annotations)

    def mean_ap(self, results: Iterable[Result]) -> float:
        """0..100, averaged over IoU 0.5 to 0.95. `results` are in the order of the images."""
        from faster_coco_eval import COCO, COCOeval_faster

        boxes = self._annotations.boxes
        found = []
        for image, result in zip(range(max(boxes) + 1), results, strict=False):
            assert isinstance(result, Detections)
            best = result.take(
                np.flatnonzero(np.isin(result.labels, list(self._categories)))[:MAX_DETECTIONS]
            )
            rows = zip(best.boxes.tolist(), best.scores.tolist(), best.labels.tolist(), strict=True)
            found += [
                {
                    "image_id": image,
                    "category_id": self._categories[label],
                    "bbox": [x, y, x2 - x, y2 - y],
                    "score": score,
                }
                for (x, y, x2, y2), score, label in rows
                if image in boxes
            ]
        if not found:
            return 0.0
        truths = [
            {
                "image_id": image,
                "category_id": box.category,
                "bbox": list(box.xywh),
                "area": box.xywh[2] * box.xywh[3],
                "iscrowd": int(box.crowd),
            }
            for image, each in boxes.items()
            for box in each
        ]
        categories = {*self._categories.values(), *(truth["category_id"] for truth in truths)}
        coco = COCO(
            {
                "images": [{"id": image} for image in boxes],
                "categories": [{"id": category, "name": str(category)} for category in categories],
                "annotations": [{"id": number, **truth} for number, truth in enumerate(truths, 1)],
            }
        )
        evaluation = COCOeval_faster(coco, coco.loadRes(found), "bbox", print_function=lambda *_: None)
        evaluation.run()
        return round(100 * float(evaluation.stats[0]), 4)
