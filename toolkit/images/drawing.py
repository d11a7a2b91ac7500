"""Drawing what was found on an image."""

import colorsys
import functools
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from toolkit.images.masks import Region
from toolkit.system.files import has_mark, write_atomic

PREVIEW = "preview.jpg"
_MARK = b"Drawn by wtk"
_OPACITY = 110  # of a mask, out of 255


@dataclass(frozen=True)
class Figure:
    """One object, in the image's pixels."""

    corners: np.ndarray  # [4, 2], in order around it
    strokes: Sequence[np.ndarray] = ()  # [1, 2] for a dot, and [2, 2] for a line
    mask: Region | None = None


def draw_figures(
    image: Image.Image,
    figures: Iterable[Figure],
    labels: Iterable[int],
    captions: Iterable[str],
    scale: float = 1,
) -> None:
    """`figures` are best first. `image` is `scale` times as large as the one that they were found in."""
    pen, size = ImageDraw.Draw(image), max(11, max(image.size) // 50)
    thickness, tags = max(2, size // 7), []
    for figure, label, caption in zip(figures, labels, captions, strict=True):
        colour = tuple(round(255 * part) for part in colorsys.hsv_to_rgb(label * 0.618 % 1, 0.65, 1))
        if figure.mask and figure.mask.pixels.size:
            left, top, pixels = scaled(figure.mask, scale)
            image.paste(colour, (left, top), Image.fromarray(pixels * np.uint8(_OPACITY)))
        corners, *strokes = (
            np.nan_to_num(each * scale).clip(-1e5, 1e5) for each in (figure.corners, *figure.strokes)
        )
        tags.append((corners, strokes, colour, " ".join(caption.split())))
    # Weakest first, so that the best captions lie on top.
    for corners, strokes, colour, text in reversed(tags):
        pen.line([*map(tuple, corners.tolist())] * 2, colour, thickness, "curve")
        for stroke in strokes:
            if len(stroke) > 1:
                pen.line(stroke.ravel().tolist(), colour, thickness)
            else:
                pen.circle(stroke[0].tolist(), 2 * thickness, colour, "black")
        width, height = pen.textlength(text, _font(size)) + 4, size + 4
        x, y = min(corners.tolist(), key=lambda corner: corner[::-1])
        x, y = max(0, min(x, image.width - width)), max(0, y - height)
        pen.rectangle((x, y, x + width, y + height), fill=colour)
        pen.text((x + 2, y + 1), text, "black", _font(size))


def scaled(region: Region, scale: float) -> Region:
    height, width = (max(1, round(side * scale)) for side in region.pixels.shape)
    pixels = Image.fromarray(region.pixels).resize((width, height), Image.Resampling.NEAREST)
    return Region(round(region.left * scale), round(region.top * scale), np.asarray(pixels) > 0)


@functools.lru_cache(32)
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def save_drawn(image: Image.Image, path: Path) -> None:
    image.save(content := io.BytesIO(), "JPEG", quality=90, comment=_MARK)
    write_atomic(path, content.getvalue())


def is_drawn(path: Path) -> bool:
    return path.suffix == ".jpg" and has_mark(path, _MARK)
