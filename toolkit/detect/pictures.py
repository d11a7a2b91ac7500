"""Copies of images with their boxes drawn in."""

import errno
import logging
import os
import threading
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from toolkit.errors import BadInput
from toolkit.images.admission import Admission
from toolkit.images.decoding import read_image
from toolkit.images.drawing import is_drawn, save_drawn
from toolkit.runtime.detections import Detections
from toolkit.runtime.tasks import draw_detections
from toolkit.system.files import refuse_overwrite

log = logging.getLogger(__name__)


def plan_pictures(names: Sequence[Path], folder: Path) -> list[Path]:
    """Where each image's picture goes, once it is known that none would replace another's file."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"--pictures {folder} is a file. Name a folder.")
    stems = Counter(str(name.with_suffix("")).casefold() for name in names)
    # a.png beside a.jpg keeps its suffix, as a.png.jpg.
    paths = [
        folder
        / (name.with_suffix(".jpg") if stems[str(name.with_suffix("")).casefold()] == 1 else f"{name}.jpg")
        for name in names
    ]
    [(first, count)] = Counter(paths).most_common(1)
    if count > 1:
        raise BadInput(f"Two images would both be drawn to {first}. Rename one of them.")
    for path in paths:
        refuse_overwrite(path, is_drawn, "give --pictures another folder")
    return paths


def draw(source: Path, found: Detections, labels: Sequence[str], target: Path, admission: Admission) -> None:
    image = Image.fromarray(read_image(source, admission))
    draw_detections(image, found, labels)
    save_drawn(image, target)


class Failures:
    """Pictures that could not be written. A full disk would fail them all, so it ends the drawing."""

    def __init__(self) -> None:
        self.has_any = self.is_disk_full = False
        self._lock = threading.Lock()

    def add(self, target: Path, error: Exception) -> None:
        with self._lock:
            self.has_any = True
            if getattr(error, "errno", None) not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                log.warning("%s could not be drawn: %s", target, error)
            elif not self.is_disk_full:
                self.is_disk_full = True
                log.warning(
                    "There is no room for %s (%s), so nothing more is drawn. The results go on. "
                    "Free some space, or give --pictures another disk.",
                    target,
                    os.strerror(getattr(error, "errno", 0)),
                )
