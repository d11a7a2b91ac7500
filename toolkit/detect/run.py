"""Streaming a folder's images through a detector, into results and pictures."""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from toolkit.accuracy.annotations import annotated_images
from toolkit.detect import pictures, results
from toolkit.errors import BadInput
from toolkit.images.drawing import is_drawn
from toolkit.images.finding import find_images
from toolkit.package.folder import Package
from toolkit.runtime.detections import Detections
from toolkit.runtime.detector import Detector
from toolkit.runtime.tasks import task_of
from toolkit.system.progress import Progress
from toolkit.system.threads import ahead

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    folder: Path
    images: Sequence[Path]
    numbering: results.Numbering
    pictures: Sequence[Path]


@dataclass(frozen=True)
class Outcome:
    boxes: int
    read: int
    unread: int
    undrawn: int
    seconds: float


def require_boxes(package: Package) -> None:
    if not task_of(package.manifest.head).has_boxes:
        raise BadInput(
            f"{package.folder} has a raw head, which gives no boxes. Export it with another --head, "
            "or read its outputs with Detector.stream."
        )


def plan(package: Package, source: Path | None, annotations: Path | None, drawn: Path | None) -> Plan:
    """Everything that can be refused before the model is loaded."""
    if source is None:
        if annotations is None:
            raise BadInput("No images were named. Give an image or a folder, or --annotations data.yaml.")
        images = [image.absolute() for image in annotated_images(annotations)]
        folder = Path(os.path.commonpath([image.parent for image in images]))
    elif source.exists():
        folder, images = (source, find_images(source)) if source.is_dir() else (source.parent, [source])
    else:
        raise BadInput(f"{source} does not exist. Give an image, a folder of images or a video.")
    # An earlier run's pictures are no input, unless they are all that there is.
    images = [image for image in images if not is_drawn(image)] or images
    names = [image.relative_to(folder) for image in images]
    numbering = results.number(images, package.manifest.labels, annotations)
    return Plan(folder, images, numbering, pictures.plan_pictures(names, drawn) if drawn else ())


def detect(
    detector: Detector, work: Plan, file: BinaryIO, threshold: float, workers: int, progress: Progress
) -> Outcome:
    started, unread, undrawn = time.monotonic(), 0, []

    def drawn(item: tuple[int, Detections]) -> tuple[int, Detections]:
        place, found = item
        if not found.error:
            try:
                pictures.draw(work.images[place], found, detector.labels, work.pictures[place])
            except (OSError, BadInput) as error:
                log.warning("%s could not be drawn: %s", work.pictures[place], error)
                undrawn.append(place)
        return item

    def entries() -> Iterator[dict[str, object]]:
        nonlocal unread
        done: Iterator[tuple[int, Detections]]
        done = enumerate(detector.stream(work.images, threshold, workers=workers))
        if work.pictures:
            done = (future.result() for future in ahead(drawn, done, workers, 2 * workers))
        for place, found in done:
            progress("detecting", place / len(work.images))
            unread += bool(found.error)
            name = work.images[place].relative_to(work.folder).as_posix()
            yield from results.entries(found, place, name, detector.labels, work.numbering)

    boxes = results.write_entries(file, entries())
    if unread == len(work.images):
        raise BadInput("No image could be read, so there are no results. The warnings above say why.")
    return Outcome(boxes, len(work.images) - unread, unread, len(undrawn), time.monotonic() - started)
