"""Detections in COCO's results format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from toolkit.accuracy.annotations import read_annotations
from toolkit.accuracy.classes import map_classes
from toolkit.runtime.detections import Detections, label_name
from toolkit.runtime.tasks import task_behind


@dataclass(frozen=True)
class Numbering:
    image_ids: Sequence[object]  # by the image's place
    categories: Mapping[int, int] | None  # by label; None: the label's own number
    how: str


def number(images: list[Path], labels: Sequence[str], annotations: Path | None) -> Numbering:
    known = read_annotations(annotations, images, for_map=False) if annotations else None
    categories = map_classes(labels, known) if known else None
    if known and known.ids is not None:
        ids = [known.ids[place] for place in range(len(images))]
        return Numbering(ids, categories, f"The ids are those of {annotations}.")
    stems = [int(image.stem) for image in images if re.fullmatch(r"[0-9]{1,15}", image.stem)]
    by_name = len(set(stems)) == len(images)
    which = "the number in the file's name" if by_name else "the image's place in order of name, from 1"
    kind = f"the class in {annotations}" if known else "the model's label"
    how = f"image_id is {which}; category_id is {kind}."
    return Numbering(stems if by_name else range(1, len(images) + 1), categories, how)


def entries(
    found: Detections, place: int, name: str, labels: Sequence[str], numbering: Numbering
) -> Iterator[dict[str, object]]:
    rows = zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)
    task = task_behind(found)
    for index, ((x1, y1, x2, y2), score, label) in enumerate(rows):
        category = label if numbering.categories is None else numbering.categories.get(label)
        if category is not None:
            yield {
                "image_id": numbering.image_ids[place],
                "category_id": category,
                "bbox": [round(value, 2) for value in (x1, y1, x2 - x1, y2 - y1)],
                "score": round(score, 5),
                "file_name": name,
                "category_name": label_name(labels, label),
                **task.entry(found, index),
            }
