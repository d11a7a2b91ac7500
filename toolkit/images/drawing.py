"""Drawing boxes on an image."""

import colorsys
import functools
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from toolkit.system.files import has_mark, write_atomic

PREVIEW = "preview.jpg"
_MARK = b"Drawn by wtk"


def draw_boxes(image: Image.Image, boxes: np.ndarray, labels: Iterable[int], captions: Iterable[str]) -> None:
    """`boxes` are best first."""
    pen, size = ImageDraw.Draw(image), max(11, max(image.size) // 50)
    # Weakest first, so that the best captions lie on top.
    for box, label, caption in reversed(list(zip(boxes, labels, captions, strict=True))):
        (x1, y1), (x2, y2) = np.sort(np.nan_to_num(box).clip(-1e5, 1e5).reshape(2, 2), axis=0).tolist()
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))
        pen.rectangle((x1, y1, x2, y2), outline=(red, green, blue), width=max(2, size // 7))
        text = " ".join(caption.split())
        width, height = pen.textlength(text, _font(size)) + 4, size + 4
        left, top = max(0, min(x1, image.width - width)), max(0, y1 - height)
        pen.rectangle((left, top, left + width, top + height), fill=(red, green, blue))
        pen.text((left + 2, top + 1), text, "black", _font(size))


@functools.lru_cache(32)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def save_drawn(image: Image.Image, path: Path) -> None:
    image.save(content := io.BytesIO(), "JPEG", quality=90, comment=_MARK)
    write_atomic(path, content.getvalue())


def is_drawn(path: Path) -> bool:
    return path.suffix == ".jpg" and has_mark(path, _MARK)
