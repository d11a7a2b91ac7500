"""`--annotations`: COCO JSON or a folder of YOLO labels, tied to the images that were found."""

import json
import logging
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from toolkit.errors import BadInput, summarise
from toolkit.images.decoding import upright_size
from toolkit.system.files import decode

log = logging.getLogger(__name__)

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")


@dataclass(frozen=True)
class Box:
    category: int
    xywh: tuple[float, ...]  # the top left corner and the size, in pixels
    crowd: bool = False


@dataclass(frozen=True)
class Annotations:
    path: Path
    boxes: Mapping[int, Sequence[Box]]  # by the image's place in the list; absent if nothing is known of it
    names: Mapping[int, str]  # by category; empty if the files do not say
    ids: Mapping[int, object] = field(default_factory=dict)  # COCO's, by the image's place in the list


def read_annotations(path: Path, folder: Path, images: Sequence[Path]) -> Annotations:
    if not path.exists():
        raise BadInput(
            f"--annotations {path} does not exist. Give a COCO JSON file or a folder of YOLO labels."
        )
    whole = _whole_paths(folder, images)
    annotations = (_read_yolo if path.is_dir() else _read_coco)(path, whole)
    if not any(not box.crowd for boxes in annotations.boxes.values() for box in boxes):
        raise BadInput(
            f"{path} has no box for any image in {folder}, such as {whole[0].name}. Do they belong together?"
        )
    if unlisted := len(images) - len(annotations.boxes):
        log.warning("%s does not list %d of the %d images; mAP leaves them out.", path, unlisted, len(images))
    return annotations


def read_ids(path: Path, folder: Path, images: Sequence[Path]) -> Annotations:
    """COCO JSON for its ids alone: it need have no boxes, and no image is opened."""
    if not path.is_file():
        raise BadInput(f"--annotations {path} is not a file. Give the images' COCO JSON.")
    annotations = _read_coco(path, _whole_paths(folder, images), check_sizes=False)
    if unlisted := [image for place, image in enumerate(images) if place not in annotations.ids]:
        raise BadInput(
            f"{path} has no id for {len(unlisted):,} of the images, such as {unlisted[0]}. "
            "Move those away, or drop --annotations."
        )
    return annotations


def _whole_paths(folder: Path, images: Sequence[Path]) -> list[Path]:
    # The name of the folder itself may be what tells train from val.
    return [folder.resolve() / image.relative_to(folder) for image in images]


def _text(path: Path) -> str:
    return decode(path.read_bytes())


def _key(name: str | Path) -> PurePosixPath:
    # File systems and archives differ in their slashes, their case and how they compose accents.
    return PurePosixPath(unicodedata.normalize("NFC", str(name)).replace("\\", "/").casefold())


def _pair_up(ours: Sequence[str | Path], theirs: Sequence[str | Path], source: Path) -> dict[int, int]:
    """For each of our paths, the one of theirs that shares its name and the most folders above that."""
    by_name = defaultdict(list)
    for index, name in enumerate(theirs):
        by_name[_key(name).name].append(index)

    def shared(name: str | Path, index: int) -> tuple[int, bool, int]:
        mine, other = _key(name).parts[::-1], _key(theirs[index]).parts[::-1]
        same = len(list(takewhile(lambda parts: parts[0] == parts[1], zip(mine, other, strict=False))))
        return same, same == len(other), -len(mine)

    claims = defaultdict(list)
    for place, name in enumerate(ours):
        options = sorted(((shared(name, index), index) for index in by_name[_key(name).name]), reverse=True)
        if len(options) > 1 and options[0][0] == options[1][0]:
            raise BadInput(
                f"{source} has several entries that could be {name}. Give it paths that tell them apart."
            )
        if options:
            claims[options[0][1]].append((options[0][0], place))
    pairs = {}
    folders_agree = any(score[0] > 1 for rivals in claims.values() for score, _ in rivals)
    for index, rivals in claims.items():
        rivals.sort(reverse=True)
        if folders_agree and rivals[0][0][:2] == (1, False):
            continue  # a namesake in another folder, such as train's for one of val's
        if len(rivals) > 1 and rivals[0][0] == rivals[1][0]:
            both = f"{ours[rivals[0][1]]} or {ours[rivals[1][1]]}"
            raise BadInput(f"{theirs[index]} in {source} could describe {both}. Rename one of the images.")
        pairs[rivals[0][1]] = index
    return pairs


def _read_coco(path: Path, images: Sequence[Path], check_sizes: bool = True) -> Annotations:
    try:
        content = json.loads(_text(path))
    except ValueError as error:
        raise BadInput(
            f"{path} is not JSON ({error}). Give COCO JSON, or the folder of YOLO labels."
        ) from error
    if not isinstance(content, dict) or not {"images", "annotations", "categories"} <= content.keys():
        raise BadInput(
            f"{path} lacks images, annotations or categories. Give COCO ground truth, not results."
        )
    entry: Any = None
    try:
        names, listed, by_image = {}, [], defaultdict(list)
        for entry in content["categories"]:
            names[int(entry["id"])] = str(entry["name"])
        for entry in content["images"]:
            listed.append((entry["file_name"], entry["id"], entry.get("width"), entry.get("height")))
        for entry in content["annotations"]:
            box = Box(
                int(entry["category_id"]),
                tuple(map(float, entry["bbox"])),
                bool(int(entry.get("iscrowd") or 0)),
            )
            if len(box.xywh) != 4 or not all(map(math.isfinite, box.xywh)) or box.category not in names:
                raise ValueError("it needs a bbox of four numbers and a listed category")
            by_image[str(entry["image_id"])].append(box)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(
            f"{path} has a bad entry, {str(entry)[:200]} ({summarise(error)}). Correct it."
        ) from error
    boxes, ids = {}, {}
    for place, index in sorted(_pair_up(images, [each[0] for each in listed], path).items()):
        _, identity, width, height = listed[index]
        if (
            check_sizes
            and width
            and height
            and (size := upright_size(images[place])) != (int(width), int(height))
        ):
            raise BadInput(
                f"{images[place]} is {size[0]}x{size[1]} when upright, and {path} says {width}x{height}. "
                "Use the images that were annotated, at that size and with the same EXIF rotation."
            )
        boxes[place], ids[place] = by_image[str(identity)], identity
    return Annotations(path, boxes, names, ids)


def _read_yolo(folder: Path, images: Sequence[Path]) -> Annotations:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".txt")
    theirs = [file.relative_to(folder) for file in files]
    pairs = _pair_up([path.with_suffix(".txt") for path in images], theirs, folder)
    names = _yolo_names(folder)
    # In this format an image with no file has no objects.
    boxes = {
        place: _yolo_boxes(files[pairs[place]], upright_size(image), names) if place in pairs else []
        for place, image in enumerate(images)
    }
    return Annotations(folder, boxes, names)


def _yolo_boxes(path: Path, size: tuple[int, int], names: Mapping[int, str]) -> list[Box]:
    boxes = []
    for number, line in enumerate(_text(path).splitlines(), 1):
        line = line.partition("#")[0].strip("\x1a\ufeff \t,;")
        if not line:
            continue
        # Commas separate the values, unless something else does and they are decimal marks.
        parts = re.split(r"[\s;]+", line)
        if len(parts) < 5 or "." in line or parts[0].endswith(","):
            parts = re.split(r"[\s;,]+", line)
        try:
            category, *values = (float(part.strip('"').replace(",", ".")) for part in parts)
        except ValueError:
            category, values = -1, []
        if len(values) >= 6 and len(values) % 2 == 0:  # an outline, whose box is its extent
            xs, ys = values[::2], values[1::2]
            values = [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]
        whole = category >= 0 and float(category).is_integer()
        if len(values) != 4 or not whole or not all(0 <= value <= 1.1 for value in values):
            raise BadInput(
                f"{path}, line {number}, is {line[:80]!r}. "
                "Write a class number, then centre x, centre y, width and height from 0 to 1."
            )
        if names and category not in names:
            raise BadInput(
                f"{path}, line {number}, has class {category:g}, which has no name. Complete the list."
            )
        x, y, width, height = (value * side for value, side in zip(values, size * 2, strict=True))
        boxes.append(Box(int(category), (x - width / 2, y - height / 2, width, height)))
    return boxes


def _yolo_names(labels: Path) -> dict[int, str]:
    """From the nearest list of names or dataset YAML, in the folder or up to two above it."""
    for folder in (labels, *labels.resolve().parents[:2]):
        for path in (folder / name for name in _NAME_LISTS):
            if path.is_file():
                return dict(enumerate(filter(None, map(str.strip, _text(path).splitlines()))))
        for path in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
            try:
                # As text: YAML would read a class called "no" as false.
                content = yaml.load(_text(path), yaml.BaseLoader)
                names = content.get("names") if isinstance(content, dict) else None
                if isinstance(names, list | dict):
                    items = names.items() if isinstance(names, dict) else enumerate(names)
                    return {int(index): str(name) for index, name in items}
            except (yaml.YAMLError, ValueError) as error:
                if "names" in _text(path):
                    raise BadInput(
                        f"{path} cannot be read for class names ({summarise(error)}). Correct it."
                    ) from error
    return {}
