"""A YOLO data set's YAML file: its class names, its keypoints and where its validation images are."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from toolkit.errors import BadInput, summarise
from toolkit.images.finding import find_images
from toolkit.system.files import read_text


@dataclass(frozen=True)
class DataSet:
    path: Path
    names: Mapping[int, str]
    keypoints: tuple[int, int] | None = None  # how many follow the box in a line, and the numbers of each
    root: str = ""
    validation: tuple[str, ...] = ()
    sigmas: tuple[float, ...] = ()


def is_data_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def read_names(path: Path) -> dict[int, str]:
    lines = read_text(path, "The list of classes", 16).splitlines()
    return dict(enumerate(filter(None, map(str.strip, lines))))


def read_data_yaml(path: Path) -> DataSet:
    text = read_text(path, "The data set", 16)
    try:
        # As text: YAML would read a class called "no" as false.
        content = yaml.load(text, yaml.BaseLoader)
        content = content if isinstance(content, dict) else {}
        names, shape = content.get("names") or [], content.get("kpt_shape")
        if isinstance(names, str):
            raise ValueError("names is not a list or a mapping")
        if shape and (int(shape[0]) < 1 or int(shape[1]) not in (2, 3)):
            raise ValueError("kpt_shape is not a number of points, and then 2 or 3")
        sigmas = tuple(map(float, content.get("kpt_oks_sigmas") or ()))
        if not all(sigma > 0 for sigma in sigmas):
            raise ValueError("kpt_oks_sigmas are not all above 0")
        items = names.items() if isinstance(names, dict) else enumerate(names)
        folders: str | list[object] = next(filter(None, map(content.get, ("val", "validation", "valid"))), [])
        return DataSet(
            path,
            {int(index): str(name) for index, name in items},
            (int(shape[0]), int(shape[1])) if shape else None,
            str(content.get("path") or ""),
            (folders,) if isinstance(folders, str) else tuple(map(str, folders)),
            sigmas,
        )
    except (yaml.YAMLError, ValueError, TypeError, LookupError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else summarise(error)
        raise BadInput(f"{path} cannot be read as a data set ({cause}). Correct it.") from error


def validation_images(data: DataSet) -> list[Path]:
    if not data.validation:
        raise BadInput(
            f"{data.path} has no val: entry that says where its images are. Add --images, or detect's SOURCE."
        )
    images = []
    for entry in data.validation:
        place = _locate(data, entry.replace("\\", "/"))
        images += find_images(place) if place.is_dir() else _listed_images(place)
    return list(dict.fromkeys(images))


def _locate(data: DataSet, entry: str) -> Path:
    """`path` may be relative to the file or to the working folder, or be that of another machine."""
    beside, root = data.path.parent, Path(os.path.expanduser(data.root))  # noqa: PTH111 (it raises)
    roots = [beside / root, *[root] * bool(data.root), beside]
    # Roboflow writes ../valid/images for a folder that lies beside the file.
    places = [each / entry for each in roots] + [beside / entry.removeprefix("../")]
    found = next((place for place in places if place.exists()), None)
    if found is None:
        raise BadInput(
            f"{data.path} has val: {entry}, and {places[0]} does not exist. Correct it, "
            "or name the images' folder."
        )
    return found


def _listed_images(listing: Path) -> list[Path]:
    images = []
    for number, line in enumerate(read_text(listing, "The list of images", 256).splitlines(), 1):
        if name := line.strip().replace("\\", "/"):
            image = next((each for each in (listing.parent / name, Path(name)) if each.is_file()), None)
            if image is None:
                raise BadInput(
                    f"{listing}, line {number}: the image {name[:200]} does not exist. Correct it."
                )
            images.append(image)
    if not images:
        raise BadInput(f"{listing} lists no images. Write a path on each line.")
    return images
