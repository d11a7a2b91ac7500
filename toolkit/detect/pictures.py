"""Copies of images with their boxes drawn in."""

import colorsys
import functools
import io
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from toolkit.errors import BadInput
from toolkit.images.decoding import read_image
from toolkit.runtime.detections import Detections, label_name
from toolkit.system.files import has_mark, refuse_overwrite, write_atomic

_MARK = b"Drawn by wtk detect"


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


def is_drawn(path: Path) -> bool:
    return path.suffix == ".jpg" and has_mark(path, _MARK)


def draw(source: Path, found: Detections, labels: Sequence[str], target: Path) -> None:
    image, content = Image.fromarray(read_image(source)), io.BytesIO()
    pen, size = ImageDraw.Draw(image), max(11, max(image.size) // 50)
    # Weakest first, so that the best labels lie on top.
    for box, score, label in zip(found.boxes[::-1], found.scores[::-1], found.labels[::-1], strict=True):
        (x1, y1), (x2, y2) = np.sort(np.nan_to_num(box).reshape(2, 2), axis=0).tolist()
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))
        pen.rectangle((x1, y1, x2, y2), outline=(red, green, blue), width=max(2, size // 7))
        text = " ".join(f"{label_name(labels, label)} {score:.2f}".split())
        width, height = pen.textlength(text, _font(size)) + 4, size + 4
        left, top = max(0, min(x1, image.width - width)), max(0, y1 - height)
        pen.rectangle((left, top, left + width, top + height), fill=(red, green, blue))
        pen.text((left + 2, top + 1), text, "black", _font(size))
    image.save(content, "JPEG", quality=90, comment=_MARK)
    write_atomic(target, content.getvalue())


@functools.lru_cache(32)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
