"""COCO JSON, with the mistakes that joining and converting files leave in it."""

import json
import logging
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.accuracy.ground_truth import Annotations, Box
from toolkit.accuracy.pairing import pair_up
from toolkit.errors import BadInput, summarise
from toolkit.images.decoding import upright_size
from toolkit.system.files import read_text

log = logging.getLogger(__name__)

MAX_MEGABYTES = 4096
_JOINED = "If two files were joined, number them anew."
_FURTHER = "id", "segmentation", "keypoints", "area", "corners"

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class _Image:
    entry: JsonObject
    name: str
    size: tuple[int, int] | None


def read_coco(path: Path, images: Sequence[Path], check_boxes: bool) -> Annotations:
    content = _load(path)
    names: dict[int, str] = {}
    listed: dict[int | str, _Image] = {}
    by_image: dict[int | str, list[tuple[Box, JsonObject]]] = defaultdict(list)
    entry: Any = None
    try:
        for entry in content["categories"]:
            if names.setdefault(_whole(entry["id"]), name := str(entry["name"])) != name:
                raise ValueError(
                    f"the category {names[_whole(entry['id'])]!r} has id {entry['id']} too. {_JOINED}"
                )
        for entry in content["images"]:
            if twin := listed.get(identity := _identity(entry["id"])):
                raise ValueError(f"the image {twin.name!r} has id {identity} too. {_JOINED}")
            width, height = (_whole(entry.get(side) or 0) for side in ("width", "height"))
            listed[identity] = _Image(
                entry, str(entry["file_name"]), (width, height) if width and height else None
            )
        for entry in content["annotations"]:
            by_image[_identity(entry["image_id"])].append((_box(entry, names), entry))
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        cause = str(error).rstrip(".") if type(error) is ValueError else summarise(error)
        raise BadInput(f"{path} has a bad entry, {_shown(entry)}: {cause}. Correct it.") from error

    identities = list(listed)
    pairs = pair_up(images, [each.name for each in listed.values()], path)
    found = {place: identities[index] for place, index in sorted(pairs.items())}
    boxes = {place: [box for box, _ in by_image.get(identity, ())] for place, identity in found.items()}
    sizes: dict[int, tuple[int, int]] = {}
    if check_boxes:
        _check_orphans(
            path, [each[0][1] for key, each in by_image.items() if key not in listed], all(boxes.values())
        )
        _refuse_namesakes(path, names, {box.category for each in boxes.values() for box in each})
        sizes = {place: _size(images[place], listed[identity], path) for place, identity in found.items()}
        _check_units(
            path, [(*pair, size) for place, size in sizes.items() for pair in by_image.get(found[place], ())]
        )
    ids = {place: listed[identity].entry["id"] for place, identity in found.items()}
    return Annotations(path, boxes, names, ids, sizes)


def _load(path: Path) -> JsonObject:
    remedy = "Give COCO JSON, a folder of YOLO labels or a data.yaml."
    text = read_text(path, "The data set", MAX_MEGABYTES)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise BadInput(f"{path} is not COCO JSON ({cause}). {remedy}") from error
    keys = "images", "annotations", "categories"
    if not isinstance(content, dict) or not all(isinstance(content.get(key), list) for key in keys):
        raise BadInput(
            f"{path} lacks a list of images, annotations or categories. Give COCO ground truth, not results."
        )
    return content


def _shown(entry: object) -> str:
    """Without an outline's many points."""
    return str({k: v for k, v in entry.items() if k != "segmentation"} if isinstance(entry, dict) else entry)[
        :200
    ]


def _identity(value: object) -> int | str:
    """Spreadsheets and converters write 7 as 7.0 or "7"."""
    match = re.fullmatch(r"\s*(-?[0-9]+)(\.0*)?\s*", str(value))
    return int(match[1]) if match else str(value)


def _whole(value: object) -> int:
    if not isinstance(number := _identity(value), int):
        raise ValueError(f"{value!r} is not a whole number")
    return number


def _box(entry: JsonObject, names: dict[int, str]) -> Box:
    crowd = str(entry.get("iscrowd") or 0).lower()
    numbers = entry["bbox"] if isinstance(entry["bbox"], list) else ()
    xywh = tuple(map(float, numbers))
    is_crowd = crowd != "false" and (crowd == "true" or bool(_whole(crowd)))
    box = Box(
        _whole(entry["category_id"]), xywh, is_crowd, {key: entry[key] for key in _FURTHER if key in entry}
    )
    if len(xywh) != 4 or not all(map(math.isfinite, xywh)) or min(xywh[2:]) < 0:
        raise ValueError("its bbox is not x, y, width and height, as four numbers")
    if box.category not in names:
        raise ValueError("its category is not listed")
    return box


def _check_orphans(path: Path, orphans: Sequence[JsonObject], every_image_has_boxes: bool) -> None:
    """Cutting images out of a file leaves these behind.

    So does a wrong id, which costs an image its boxes.
    """
    if not orphans:
        return
    text = (
        f"{path} has annotations of {len(orphans):,} image ids that it does not list, "
        f"such as {_shown(orphans[0])}."
    )
    if not every_image_has_boxes:
        raise BadInput(
            f"{text} They may belong to the images that have no boxes. Correct the ids, or remove them."
        )
    log.warning("%s mAP leaves them out.", text)


def _refuse_namesakes(path: Path, names: dict[int, str], used: set[int]) -> None:
    by_name: dict[str, int] = {}
    for category in sorted(used):
        if (first := by_name.setdefault(names[category], category)) != category:
            raise BadInput(
                f"{path} has the category {names[category]!r} twice, with ids {first} and {category}. "
                "Merge them, or rename one."
            )


def _size(file: Path, listed: _Image, path: Path) -> tuple[int, int]:
    size = upright_size(file)
    if listed.size and listed.size != size:
        raise BadInput(
            f"{file} is {size[0]}x{size[1]} when upright, and {path} says {listed.size[0]}x{listed.size[1]}. "
            "Use the images that were annotated, at that size and with the same EXIF rotation."
        )
    return size


def _check_units(path: Path, boxes: Sequence[tuple[Box, JsonObject, tuple[int, int]]]) -> None:
    if not boxes:
        return
    numbers, sides = np.array([box.xywh for box, _, _ in boxes]), np.array([size for _, _, size in boxes])
    start, size = numbers[:, :2], numbers[:, 2:]
    areas = np.array(
        [area if type(area := entry.get("area")) in (int, float) else np.nan for _, entry, _ in boxes]
    )
    # Some data sets let a box leave the image, so a few that do prove nothing.
    spills = (start + size > 1.05 * sides + 1).any(1)
    may_be_corners = (size >= start).all() and (size <= 1.05 * sides + 1).all()
    has_corners_area = np.isclose((size - start).prod(1), areas, 0.01) & ~np.isclose(
        size.prod(1), areas, 0.01
    )
    may_be_centres = (start >= size / 2 - 1).all() and (start + size / 2 <= sides + 1).all()
    is_small = (start + size <= 100.01).all() and (sides >= 190).all()
    is_corners = (
        spills | has_corners_area | (len(boxes) >= 30 and (start > sides / 2).any())
    ) & may_be_corners
    # With each, the share of boxes from which the file is refused. Below it, they may be honest oddities.
    for which, least, what in (
        ((numbers <= 1).all(1) & (size > 0).all(1) & (size < 1).any(1), 0.1, "is in fractions of the image"),
        (is_corners, 0, "seems to be two corners"),
        (spills & may_be_centres, 0.1, "seems to be a centre and a size"),
        (spills & (spills.mean() > 0.5), 0, "leaves its image, as most do"),
        (
            np.full(len(boxes), is_small and len(boxes) >= 10),
            0,
            "seems to be in percent, as no box passes 100",
        ),
        (
            np.full(len(boxes), is_small and bool((numbers % 1).any())),
            2,
            "may be in percent, as no box passes 100",
        ),
    ):
        if which.any():
            text = (
                f"{path} has the entry {_shown(boxes[int(which.argmax())][1])}, whose bbox {what}. "
                "Write each bbox as the top left corner, the width and the height, in pixels."
            )
            if which.mean() >= least:
                raise BadInput(text)
            log.warning("%s", text)
