"""Fitting an image to a model's canvas, and mapping boxes back to the image."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from toolkit.images.decoding import ImageLike, decoded, read_image
from toolkit.package.manifest import Canvas

PADDING = 114  # the grey that YOLO models are trained with


@dataclass(frozen=True)
class Placement:
    """Where an image of `width` by `height` lies on the canvas."""

    width: int
    height: int
    scale_x: float = 1.0
    scale_y: float = 1.0
    left: int = 0
    top: int = 0

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """New boxes in the image's own pixels, clipped to it."""
        return to_images(boxes[None], [self])[0]

    @functools.cached_property
    def inner(self) -> tuple[int, int]:
        """Its width and height on the canvas."""
        return round(self.width * self.scale_x), round(self.height * self.scale_y)

    @functools.cached_property
    def frame(self) -> np.ndarray:
        """The offset, the scale and the limit of each of a box's four numbers."""
        pairs = (self.left, self.top), (self.scale_x, self.scale_y), (self.width, self.height)
        return np.array([pair * 2 for pair in pairs], np.float32)


def to_images(boxes: np.ndarray, placements: Sequence[Placement]) -> np.ndarray:
    """`Placement.to_image` for `[images, n, 4]` at once."""
    # The frames are repeated for each box: NumPy is several times slower along an axis of four.
    first, count = placements[0], boxes.shape[1]
    if any(each is not first for each in placements):
        frames = np.array([each.frame for each in placements]).swapaxes(0, 1)[:, :, None]
    elif (first.left, first.top, first.scale_x, first.scale_y) == (0, 0, 1, 1):
        return boxes.clip(0, first.frame[2:].repeat(count, 0))
    else:
        frames = first.frame[:, None, None]
    offset, scale, limit = frames.repeat(count, 2)
    return np.minimum(np.maximum((boxes - offset) / scale, 0), limit)


def read_fitted(image: ImageLike, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    """`fit(read_image(image))` without the full-size copies, which hold the GIL against other decoders."""
    if isinstance(image, np.ndarray):
        return fit(read_image(image), canvas)
    with decoded(image) as rgb:
        return _fit(rgb, canvas)


def fit(pixels: np.ndarray, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    height, width = pixels.shape[:2]
    if (height, width) == (canvas.height, canvas.width):
        return pixels, Placement(width, height)
    fitted, placement = _fit(Image.fromarray(pixels), canvas)
    return np.require(fitted, requirements="W"), placement


@functools.lru_cache(4096)
def place(width: int, height: int, canvas: Canvas) -> Placement:
    inner_w, inner_h = canvas.width, canvas.height
    if canvas.resize == "letterbox":
        scale = min(canvas.width / width, canvas.height / height)
        inner_w, inner_h = max(1, round(width * scale)), max(1, round(height * scale))
    left, top = ((canvas.width - inner_w) // 2, (canvas.height - inner_h) // 2) if canvas.centred else (0, 0)
    return Placement(width, height, inner_w / width, inner_h / height, left, top)


def _fit(image: Image.Image, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    placement = place(*image.size, canvas)
    (inner_w, inner_h), left, top = placement.inner, placement.left, placement.top
    fitted = inner = np.asarray(image.resize((inner_w, inner_h), Image.Resampling.BILINEAR))
    if (inner_h, inner_w) != (canvas.height, canvas.width):
        fitted = np.full((canvas.height, canvas.width, 3), PADDING, np.uint8)
        fitted[top : top + inner_h, left : left + inner_w] = inner
    return fitted, placement


def normalise(fitted: np.ndarray, canvas: Canvas) -> np.ndarray:
    """float32 `[3, H, W]`, for graphs that keep the model's own input."""
    mean, std = np.array([canvas.mean, canvas.std], dtype=np.float32)[..., None, None]
    # Planes first: NumPy is several times slower along an axis of three.
    planes = fitted.transpose(2, 0, 1).astype(np.float32, order="C")
    planes /= np.float32(255)
    planes -= mean
    planes /= std
    return planes
