"""`--annotations`: COCO JSON, Pascal VOC, a folder of YOLO labels or a data.yaml, tied to the images."""

import logging
from pathlib import Path

from toolkit.accuracy.coco import read_coco
from toolkit.accuracy.data_yaml import is_data_yaml, read_data_yaml, validation_images
from toolkit.accuracy.ground_truth import Annotations
from toolkit.accuracy.voc import read_voc, voc_files
from toolkit.accuracy.yolo_labels import label_files, read_label_folder, read_labels_of_data_set
from toolkit.errors import BadInput

log = logging.getLogger(__name__)

_USUAL_CROWDS = 0.1  # of the objects. COCO has a hundredth.
_WHY_CROWDS = (
    "Labelling tools set that flag on any mask that is drawn with a brush or saved as run lengths. "
    "Set it to 0 on each that is one object."
)


def annotated_images(annotations: Path) -> list[Path]:
    """For a command that was given no images."""
    if not is_data_yaml(annotations):
        raise BadInput(f"{annotations} does not say where its images are. Add --images, or detect's SOURCE.")
    return validation_images(read_data_yaml(annotations))


def read_annotations(path: Path, images: list[Path], for_map: bool = True) -> Annotations:
    """Unless they are `for_map`, only their ids and class names matter."""
    if not path.exists():
        raise BadInput(
            f"--annotations {path} does not exist. "
            "Give COCO JSON, a folder of YOLO or VOC labels, or a data.yaml."
        )
    if path.is_dir() or path.suffix.lower() == ".xml":
        annotations = _read_files(path, images)
    elif is_data_yaml(path):
        annotations = read_labels_of_data_set(read_data_yaml(path), images)
    else:
        annotations = read_coco(path, images, for_map)
    unlisted = [image for place, image in enumerate(images) if place not in annotations.boxes]
    if not for_map and unlisted and annotations.ids is not None:
        raise BadInput(
            f"{path} has no id for {len(unlisted):,} of the images, such as {unlisted[0]}. "
            "Move those away, or drop --annotations."
        )
    if for_map and not annotations.objects:
        raise BadInput(f"{path} has no box for any image, such as {images[0]}. Do they belong together?")
    if for_map:
        _check_share_left_out(annotations)
    if for_map and unlisted:
        log.warning(
            "%s does not list %d of the %d images; mAP leaves them out.", path, len(unlisted), len(images)
        )
    return annotations


def _read_files(path: Path, images: list[Path]) -> Annotations:
    """A folder with both kinds has been converted, and its YOLO labels are what was trained on."""
    yolo = label_files(path, images) if path.is_dir() else {}
    if not yolo and (voc := voc_files(path, images)):
        return read_voc(path, voc, images)
    if path.is_dir():
        return read_label_folder(path, yolo, images)
    raise BadInput(f"{path} is named after none of the images. Give a folder with a VOC file for each image.")


def _check_share_left_out(annotations: Annotations) -> None:
    total, crowds = len(annotations.objects), sum(box.crowd for box in annotations.objects)
    if not any(not (box.crowd or box.is_difficult) for box in annotations.objects):
        raise BadInput(
            f"Every object in {annotations.path} is marked {'iscrowd' if crowds else 'difficult'}, "
            f"so mAP would leave all {total:,} out. {_WHY_CROWDS if crowds else 'Clear that flag.'}"
        )
    if crowds > _USUAL_CROWDS * total:
        log.warning(
            "%d of the %d objects in %s are marked iscrowd, and mAP leaves them out. %s",
            crowds,
            total,
            annotations.path,
            _WHY_CROWDS,
        )
