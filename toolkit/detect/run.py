"""Streaming a folder's images through a detector, into results and pictures."""

import os
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.accuracy.annotations import annotated_images
from toolkit.detect import pictures, results
from toolkit.detect.output import ResultWriter
from toolkit.errors import BadInput
from toolkit.images.admission import Admission
from toolkit.images.drawing import is_drawn
from toolkit.images.finding import search
from toolkit.images.tiling import Tiling, tile_options
from toolkit.package.folder import Package
from toolkit.package.literals import Decode
from toolkit.runtime.detections import Detections
from toolkit.runtime.detector import Detector
from toolkit.runtime.tasks import task_of
from toolkit.runtime.video.opening import name_of
from toolkit.system.progress import Progress
from toolkit.system.threads import ahead


@dataclass(frozen=True)
class Plan:
    folder: Path
    images: Sequence[Path]
    numbering: results.Numbering
    pictures: Sequence[Path]
    left_out: int = 0  # files that look like pictures, and are not read

    @property
    def identity(self) -> dict[str, object]:
        """What a resumed run must have in common with this one."""
        files = [(str(image.relative_to(self.folder)), image.stat().st_size) for image in self.images]
        ids = list(self.numbering.image_ids), self.numbering.categories
        return {name: zlib.crc32(ascii(each).encode()) for name, each in (("images", files), ("ids", ids))}


@dataclass(frozen=True)
class DetectSettings:
    threshold: float
    workers: int
    decode: Decode
    max_pixels: int
    tiling: Tiling | None

    @property
    def options(self) -> dict[str, Any]:
        """For `stream` and `watch`."""
        return {"threshold": self.threshold, "workers": self.workers, **tile_options(self.tiling)}


@dataclass(frozen=True)
class RunSummary:
    seconds: float
    lost: int  # pictures or frames that have no place among the results
    has_failed: bool  # to draw a picture, or to read one of several sources


def require_boxes(package: Package) -> None:
    if not task_of(package.manifest.head).has_boxes:
        raise BadInput(
            f"{package.folder} has a raw head, which gives no boxes. Export it with another --head, "
            "or read its outputs with Detector.stream."
        )


def plan(package: Package, source: Path | None, annotations: Path | None, drawn: Path | None) -> Plan:
    """Everything that can be refused before the model is loaded."""
    left_out: list[Path] = []
    if source is None:
        if annotations is None:
            raise BadInput("No images were named. Give an image or a folder, or --annotations data.yaml.")
        images = [image.absolute() for image in annotated_images(annotations)]
        folder = Path(os.path.commonpath([image.parent for image in images]))
    elif source.is_dir():
        folder, (images, left_out) = source, search(source)
    elif source.exists():
        folder, images = source.parent, [source]
    else:
        raise BadInput(f"{name_of(source)} does not exist. Give an image, a folder of images or a video.")
    # An earlier run's pictures are no input, unless they are all that there is.
    images = [image for image in images if not is_drawn(image)] or images
    names = [image.relative_to(folder) for image in images]
    numbering = results.number(images, package.manifest.labels, annotations)
    return Plan(
        folder, images, numbering, pictures.plan_pictures(names, drawn) if drawn else (), len(left_out)
    )


def detect(
    detector: Detector, work: Plan, output: ResultWriter, settings: DetectSettings, progress: Progress
) -> RunSummary:
    started, failures, first = time.monotonic(), pictures.Failures(), output.done.images
    admission = Admission.shared(settings.max_pixels)

    def drawn(item: tuple[int, Detections]) -> tuple[int, Detections]:
        place, found = item
        if not (found.error or failures.is_disk_full):
            try:
                pictures.draw(work.images[place], found, detector.labels, work.pictures[place], admission)
            except (OSError, BadInput) as error:
                failures.add(work.pictures[place], error)
        return item

    workers = settings.workers
    with closing(detector.stream(work.images[first:], **settings.options)) as stream:
        done: Iterator[tuple[int, Detections]] = enumerate(stream, first)
        if work.pictures:
            done = (future.result() for future in ahead(drawn, done, workers, 2 * workers))
        for place, found in done:
            progress("detecting", place / len(work.images))
            name = work.images[place].relative_to(work.folder).as_posix()
            output.add(
                results.entries(found, place, name, detector.labels, work.numbering), bool(found.error)
            )
    if output.done.unread == len(work.images):
        raise BadInput("No image could be read or run, so there are no results. The warnings above say why.")
    return RunSummary(time.monotonic() - started, work.left_out, failures.has_any)
