"""`--annotations`: COCO JSON, a folder of YOLO labels or a data.yaml, tied to the images."""

import logging
from pathlib import Path

from toolkit.accuracy.coco import read_coco
from toolkit.accuracy.data_yaml import is_data_yaml, read_data_yaml, validation_images
from toolkit.accuracy.ground_truth import Annotations
from toolkit.accuracy.yolo_labels import read_label_folder, read_labels_of_data_set
from toolkit.errors import BadInput

log = logging.getLogger(__name__)


def annotated_images(annotations: Path) -> list[Path]:
    """For a command that was given no images."""
    if not is_data_yaml(annotations):
        raise BadInput(f"{annotations} does not say where its images are. Name their folder too.")
    return validation_images(read_data_yaml(annotations))


def read_annotations(path: Path, images: list[Path], for_map: bool = True) -> Annotations:
    """Unless they are `for_map`, only their ids and class names matter."""
    if not path.exists():
        raise BadInput(
            f"--annotations {path} does not exist. Give COCO JSON, a folder of YOLO labels or a data.yaml."
        )
    if path.is_dir():
        annotations = read_label_folder(path, images)
    elif is_data_yaml(path):
        annotations = read_labels_of_data_set(read_data_yaml(path), images)
    else:
        annotations = read_coco(path, images, for_map)
    unlisted = [image for place, image in enumerate(images) if place not in annotations.boxes]
    if not for_map and unlisted:
        raise BadInput(
            f"{path} has no id for {len(unlisted):,} of the images, such as {unlisted[0]}. "
            "Move those away, or drop --annotations."
        )
    if for_map and not any(not box.crowd for boxes in annotations.boxes.values() for box in boxes):
        raise BadInput(f"{path} has no box for any image, such as {images[0]}. Do they belong together?")
    if unlisted:
        log.warning(
            "%s does not list %d of the %d images; mAP leaves them out.", path, len(unlisted), len(images)
        )
    return annotations
