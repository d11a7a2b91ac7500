"""YOLO labels: a text file for each image, with a box, an outline or a pose on each line."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from toolkit.accuracy.data_yaml import DataSet, is_data_yaml, read_data_yaml, read_names
from toolkit.accuracy.ground_truth import Annotations, Box
from toolkit.accuracy.pairing import pair_up
from toolkit.errors import BadInput
from toolkit.images.decoding import upright_size
from toolkit.system.files import read_text

log = logging.getLogger(__name__)

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")


@dataclass(frozen=True)
class _Line:
    where: str
    text: str
    category: float
    values: Sequence[float]


def label_files(folder: Path, images: Sequence[Path]) -> dict[int, Path]:
    files = sorted(path for path in folder.rglob("*") if path.suffix.lower() == ".txt")
    theirs = [file.relative_to(folder) for file in files]
    pairs = pair_up([path.with_suffix(".txt") for path in images], theirs, folder)
    return {place: files[index] for place, index in pairs.items()}


def read_label_folder(folder: Path, files: Mapping[int, Path], images: Sequence[Path]) -> Annotations:
    return _read(files, images, *_describe(folder))


def read_labels_of_data_set(data: DataSet, images: Sequence[Path]) -> Annotations:
    """An image's labels lie where its last folder named images is named labels, or else beside it."""
    files = {}
    for place, image in enumerate(images):
        before, found, after = image.absolute().with_suffix(".txt").as_posix().rpartition("/images/")
        options = [*[Path(f"{before}/labels/{after}")] * bool(found), image.with_suffix(".txt")]
        with suppress(StopIteration):
            files[place] = next(filter(Path.is_file, options))
    if not files:
        raise BadInput(
            f"{data.path} has no label file for any image, such as {options[0]} for {images[-1]}. "
            "Put the labels there, or give their folder as --annotations."
        )
    return _read(files, images, data, has_yaml=True)


def _describe(labels: Path) -> tuple[DataSet, bool]:
    """From the nearest list of names and the nearest data set's YAML, in the folder or up to two above it."""
    found = []
    for folder in (labels, *labels.resolve().parents[:2]):
        found += [
            DataSet(labels, read_names(folder / name)) for name in _NAME_LISTS if (folder / name).is_file()
        ]
        for path in sorted(filter(is_data_yaml, filter(Path.is_file, folder.glob("*.y*ml")))):
            if re.search(
                rb"n\0?a\0?m\0?e\0?s\0?\s*:|kpt_shape", path.read_bytes()
            ):  # not some other program's
                found.append(read_data_yaml(path))
        if any(each.names for each in found):
            break
    names = next((each.names for each in found if each.names), {})
    poses = next((each for each in found if each.keypoints), DataSet(labels, {}))
    return replace(poses, path=labels, names=names), any(is_data_yaml(each.path) for each in found)


def _read(files: Mapping[int, Path], images: Sequence[Path], data: DataSet, has_yaml: bool) -> Annotations:
    lines = {place: list(_lines(file)) for place, file in files.items()}
    every = [line for each in lines.values() for line in each]
    _refuse_corners([line for line in every if len(line.values) == 4])
    keypoints = data.keypoints or _keypoint_shape(every, has_yaml)
    # In this format an image with no file has no objects.
    boxes: dict[int, list[Box]] = {place: [] for place in range(len(images))}
    sizes = {place: upright_size(images[place]) for place in lines}
    for place, each in lines.items():
        boxes[place] = [_box(line, sizes[place], data.names, keypoints) for line in each]
    return Annotations(data.path, boxes, data.names, None, sizes, data.sigmas)


def _lines(path: Path) -> Iterator[_Line]:
    for number, line in enumerate(read_text(path, "The label file", 64).splitlines(), 1):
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
        yield _Line(f"{path}, line {number}", line, category, values)


def _refuse_corners(lines: Sequence[_Line]) -> None:
    """Corners are always in order. So are a large box's centre and size, but that stays in the image."""
    if not lines:
        return
    first, second = np.hsplit(np.array([line.values for line in lines]), 2)
    is_ordered = (second >= first).all(1) & (second > first).any(1)
    leaves = ((first - second / 2 < -0.02) | (first + second / 2 > 1.02)).any(1)
    if is_ordered.mean() < 0.95:
        return
    if (leaves & is_ordered).mean() >= 0.2:
        line = lines[int(np.argmax(is_ordered & leaves))]
        raise BadInput(
            f"{line.where}, is {line.text[:80]!r}. The lines seem to hold two corners, where YOLO's have a "
            "centre and a size. Write a class number, then centre x, centre y, width and height from 0 to 1."
        )
    log.warning(
        "%s, and nearly every other box, could be two corners. They are read as YOLO's centre and size, "
        "which makes them large objects. If they are corners, convert them.",
        lines[int(np.argmax(is_ordered))].where,
    )


def _keypoint_shape(lines: Sequence[_Line], has_yaml: bool) -> tuple[int, int] | None:
    """Without a kpt_shape, only visibilities prove poses. Small outlines near the middle look like them."""
    longer = [line for line in lines if len(line.values) > 5]
    if len({len(line.values) for line in longer}) != 1:
        return None
    count = len(longer[0].values) - 4
    if count % 3 == 0 and all(set(line.values[6::3]) <= {0, 1, 2} for line in longer):
        return count // 3, 3
    steps = [step for step in (2, 3) if count % step == 0]
    for step in steps:
        fitting = [line for line in longer if _points_lie_in_box(line.values, step)]
        if len(fitting) >= len(longer) / 2:
            doubt = f"{fitting[0].where} could be an outline, or a box with keypoints"
            remedy = f"For poses, write kpt_shape: [{count // step}, {step}] in the data set's YAML file"
            if not has_yaml:
                raise BadInput(f"{doubt}. {remedy}; for outlines, add one with only the classes' names.")
            log.warning("%s, and is read as an outline. %s.", doubt, remedy)
            break
    return None


def _points_lie_in_box(values: Sequence[float], step: int) -> bool:
    x, y, width, height, *points = values
    is_in_image = min(x - width / 2, y - height / 2) > -0.01 and max(x + width / 2, y + height / 2) < 1.01
    return is_in_image and all(
        max(px, py) <= 0 or (abs(px - x) <= 0.75 * width and abs(py - y) <= 0.75 * height)
        for px, py in zip(points[::step], points[1::step], strict=True)
    )


def _box(line: _Line, size: tuple[int, int], names: Mapping[int, str], shape: tuple[int, int] | None) -> Box:
    values, category, keypoints = line.values, line.category, math.prod(shape or [0])
    further: dict[str, object] = {"where": f"{line.where},"}
    if shape and len(values) == 4 + keypoints:
        values, points = values[:4], np.reshape(values[4:], shape)
        # With no visibilities, a point that was not labelled is negative.
        seen = points[:, 2] if shape[1] > 2 else 2 * (points.min(1) >= 0)
        further["keypoints"] = np.c_[points[:, :2] * size, seen].ravel().tolist()
    elif not keypoints and len(values) >= 6 and len(values) % 2 == 0:  # an outline, whose box is its extent
        further["segmentation"] = [(np.reshape(values, (-1, 2)) * size).ravel().tolist()]
        xs, ys = values[::2], values[1::2]
        values = [(min(xs) + max(xs)) / 2, (min(ys) + max(ys)) / 2, max(xs) - min(xs), max(ys) - min(ys)]
    is_class = category >= 0 and float(category).is_integer()
    if len(values) != 4 or not is_class or not all(0 <= value <= 1.1 for value in values):
        raise BadInput(
            f"{line.where}, is {line.text[:80]!r}. Write a class number, then centre x, centre y, width and "
            f"height from 0 to 1{f', then the {keypoints} numbers of the keypoints' if keypoints else ''}."
        )
    if names and category not in names:
        raise BadInput(f"{line.where}, has class {category:g}, which has no name. Complete the list.")
    x, y, width, height = (value * side for value, side in zip(values, size * 2, strict=True))
    return Box(int(category), (x - width / 2, y - height / 2, width, height), further=further)
