"""The images on which rows disagree most with the reference, kept small enough for a report."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from contourpy import contour_generator
from PIL import Image

from toolkit.accuracy.matching import Pairing
from toolkit.images.decoding import read_image
from toolkit.images.drawing import Figure, scaled
from toolkit.records.schema import Box, RowKey, WorstImage
from toolkit.runtime.detections import Detections, label_name
from toolkit.runtime.tasks import task_behind
from toolkit.runtime.tasks.task import rounded

_SIDE = 560
_MOST_BOXES = 100  # of one side; those without a partner come first
_MOST_CONTOURS, _MOST_POINTS = 4, 60  # of a mask, and of each


@dataclass
class _Entry:
    row: RowKey
    pairing: Pairing
    picture: WorstImage | None = None


class WorstImages:
    def __init__(self, images: Sequence[str], labels: Sequence[str], most: int) -> None:
        self._images, self._labels, self._most = images, labels, most
        self._worst: dict[str, _Entry] = {}

    def offer(self, row: RowKey, place: int, pairing: Pairing) -> None:
        path = self._images[place]
        held = self._worst.get(path)
        if pairing.agreement.total and (held is None or pairing.distance > held.pairing.distance):
            self._worst[path] = _Entry(row, pairing)
            ranked = sorted(self._worst.items(), key=lambda item: -item[1].pairing.distance)
            self._worst = dict(ranked[: self._most])

    def pictures(self) -> tuple[WorstImage, ...]:
        """Worst first."""
        for path, entry in self._worst.items():
            entry.picture = entry.picture or self._picture(path, entry.row, entry.pairing)
        return tuple(entry.picture for entry in self._worst.values() if entry.picture)

    def _picture(self, path: str, row: RowKey, pairing: Pairing) -> WorstImage:
        image, content = Image.fromarray(read_image(path)), io.BytesIO()
        width = image.width
        image.thumbnail((_SIDE, _SIDE))
        image.save(content, "JPEG", quality=70)
        return WorstImage(
            name=Path(path).name.encode(errors="replace").decode(),
            row=row,
            width=image.width,
            height=image.height,
            jpeg=base64.b64encode(content.getvalue()).decode(),
            reference=self._boxes(pairing.reference, pairing.reference_iou, image.width / width),
            found=self._boxes(pairing.found, pairing.found_iou, image.width / width),
        )

    def _boxes(self, found: Detections, iou: np.ndarray, scale: float) -> tuple[Box, ...]:
        boxes, task = [], task_behind(found)
        for index in np.argsort(iou, kind="stable")[:_MOST_BOXES]:
            x1, y1, x2, y2 = (round(float(value) * scale, 1) for value in np.nan_to_num(found.boxes[index]))
            name = label_name(self._labels, int(found.labels[index]))
            score = round(float(found.scores[index]), 3)
            strokes = _strokes(task.figure(found, index), scale) if task.field else ()
            boxes.append(
                Box(
                    corners=(x1, y1, x2, y2),
                    score=score,
                    label=name,
                    paired=bool(iou[index]),
                    strokes=strokes,
                )
            )
        return tuple(boxes)


def _strokes(figure: Figure, scale: float) -> tuple[tuple[float, ...], ...]:
    lines = [np.vstack([each, each[:1]]) * scale for each in (figure.corners, *figure.strokes)]
    if figure.mask and figure.mask.pixels.size:
        left, top, pixels = scaled(figure.mask, scale)
        contours: Any = contour_generator(z=np.pad(pixels, 1)).lines(0.5)
        for contour in sorted(contours, key=len)[-_MOST_CONTOURS:]:
            points = np.vstack([contour[:: -(-len(contour) // _MOST_POINTS)], contour[:1]])
            lines.append(points + (left - 0.5, top - 0.5))
    return tuple(tuple(rounded(np.nan_to_num(line), 1)) for line in lines)
