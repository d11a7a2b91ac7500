"""Pascal VOC: an XML file for each image."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from toolkit.accuracy.ground_truth import Annotations, Box
from toolkit.accuracy.pairing import pair_up
from toolkit.errors import BadInput
from toolkit.images.decoding import upright_size
from toolkit.system.files import read_text

log = logging.getLogger(__name__)

_CORNERS = "xmin", "ymin", "xmax", "ymax"


@dataclass(frozen=True)
class _Object:
    name: str
    corners: Sequence[float]
    is_difficult: bool


def voc_files(path: Path, images: Sequence[Path]) -> dict[int, Path]:
    """Each image's, from a folder or one file."""
    folder, files = (path, sorted(path.rglob("*"))) if path.is_dir() else (path.parent, [path])
    files = [file for file in files if file.suffix.lower() == ".xml"]
    theirs = [file.relative_to(folder) for file in files]
    # Some tools keep the image's own extension in the name.
    pairs = pair_up([image.with_suffix(".xml") for image in images], theirs, path)
    pairs = pairs or pair_up([Path(f"{image}.xml") for image in images], theirs, path)
    return {place: files[index] for place, index in pairs.items()}


def read_voc(path: Path, files: Mapping[int, Path], images: Sequence[Path]) -> Annotations:
    sizes = {place: upright_size(images[place]) for place in files}
    objects = {place: _objects(file, images[place], sizes[place]) for place, file in files.items()}
    every = [each for own in objects.values() for each in own]
    categories = {name: at for at, name in enumerate(sorted({each.name for each in every}))}
    # VOC counts pixels from 1, and a box includes its last. Tools that write a 0 or a fraction mean edges.
    are_edges = any(value < 1 or value % 1 for each in every for value in each.corners)
    if are_edges:
        log.info(
            "%s has corners that are 0 or fractions, so they are read as edges, not as VOC's pixels.", path
        )

    def box(found: _Object) -> Box:
        left, top, right, bottom = found.corners
        x, y = (left, top) if are_edges else (left - 1, top - 1)
        return Box(categories[found.name], (x, y, right - x, bottom - y), is_difficult=found.is_difficult)

    boxes = {place: list(map(box, own)) for place, own in objects.items()}
    return Annotations(path, boxes, {at: name for name, at in categories.items()}, None, sizes)


def _objects(file: Path, image: Path, size: tuple[int, int]) -> list[_Object]:
    try:
        root = ElementTree.fromstring(read_text(file, "The annotation file", 64).lstrip())
    except ElementTree.ParseError as error:
        raise BadInput(f"{file} is not well-formed XML ({error}). Correct it, or export it again.") from error
    for element in root.iter():
        element.tag = element.tag.lower()
    if root.tag != "annotation":
        raise BadInput(
            f"{file} has <{root.tag}> where Pascal VOC has <annotation>. Export VOC, or COCO JSON."
        )
    stated = tuple(_number(root, f"size/{side}") for side in ("width", "height"))
    if all(side > 0 for side in stated) and stated != size:
        raise BadInput(
            f"{file} is for an image of {stated[0]:g}x{stated[1]:g}, and {image} is {size[0]}x{size[1]}, "
            "so its boxes would be misplaced. Give the image that was annotated."
        )
    return [_object(each, f"{file}, object {at},", size) for at, each in enumerate(root.iter("object"), 1)]


def _object(element: ElementTree.Element, where: str, size: tuple[int, int]) -> _Object:
    name = element.findtext("name", "").strip()
    left, top, right, bottom = corners = [_number(element, f"bndbox/{corner}") for corner in _CORNERS]
    if not (name and left <= right and top <= bottom and all(map(math.isfinite, corners))):
        raise BadInput(f"{where} lacks a name, or a bndbox with {', '.join(_CORNERS)} in order. Correct it.")
    if left > size[0] or top > size[1] or (max(corners) <= 1 and any(value % 1 for value in corners)):
        raise BadInput(f"{where} is not in the pixels of its image. Correct it.")
    return _Object(name, corners, element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true"))


def _number(element: ElementTree.Element, path: str) -> float:
    try:
        return float(element.findtext(path, "").replace(",", "."))
    except ValueError:
        return math.nan
