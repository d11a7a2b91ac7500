"""Fitting an image to a model's canvas, and mapping boxes back to the image."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from toolkit.images.admission import UNSHARED, Admission
from toolkit.images.decoding import ImageLike, decoded, read_image
from toolkit.images.filters import resize
from toolkit.package.literals import Size
from toolkit.package.manifest import Canvas

LUMA = 0.299, 0.587, 0.114  # the shares of red, green and blue in grey, as in OpenCV and Pillow


@dataclass(frozen=True)
class Placement:
    """Where an image of `width` by `height` lies on the canvas."""

    width: int
    height: int
    scale_x: float = 1.0
    scale_y: float = 1.0
    left: int = 0
    top: int = 0
    canvas_size: Size | None = None  # None: that of the image

    def to_image(self, boxes: np.ndarray) -> np.ndarray:
        """New boxes in the image's own pixels, clipped to it."""
        return to_images(boxes[None], [self])[0]

    @property
    def canvas(self) -> tuple[int, int]:
        """The canvas's width and height."""
        return self.canvas_size[::-1] if self.canvas_size else (self.width, self.height)

    @functools.cached_property
    def inner(self) -> tuple[int, int]:
        """Its width and height on the canvas."""
        return round(self.width * self.scale_x), round(self.height * self.scale_y)

    @functools.cached_property
    def numbers(self) -> tuple[float, ...]:
        """The offset, the scale and the limit, each across and then down."""
        return self.left, self.top, self.scale_x, self.scale_y, self.width, self.height

    @functools.cached_property
    def frame(self) -> np.ndarray:
        """The offset, the scale and the limit of each of a box's four numbers."""
        return np.tile(np.array(self.numbers, np.float32).reshape(3, 2), 2)


def to_images(boxes: np.ndarray, placements: Sequence[Placement]) -> np.ndarray:
    """`Placement.to_image` for `[images, n, 4]` at once."""
    # The frames are repeated for each box: NumPy is several times slower along an axis of four.
    first, count = placements[0], boxes.shape[1]
    if any(each is not first for each in placements):
        frames = np.array([each.frame for each in placements]).swapaxes(0, 1)[:, :, None]
    elif (first.left, first.top, first.scale_x, first.scale_y) == (0, 0, 1, 1):
        return np.minimum(np.maximum(boxes, np.float32(0)), first.frame[2:].repeat(count, 0))
    else:
        frames = first.frame[:, None, None]
    offset, scale, limit = frames.repeat(count, 2)
    return np.minimum(np.maximum((boxes - offset) / scale, 0), limit)


def read_fitted(
    image: ImageLike, canvases: Sequence[Canvas], admission: Admission = UNSHARED
) -> tuple[np.ndarray, Placement, int]:
    """`fit(read_image(image))` to the best of `canvases`, with its index.

    It makes no full-size copies, which hold the GIL against other decoders.
    """
    sizes = [canvas.size for canvas in canvases]
    if isinstance(image, np.ndarray):
        height, width, _ = read_image(image).shape
        best = best_size(width, height, sizes)
        return *fit(image, canvases[best]), best
    with decoded(image, admission) as rgb:
        best = best_size(*rgb.size, sizes)
        return *_fit(rgb, place(*rgb.size, canvases[best]), canvases[best]), best


def fit(pixels: np.ndarray, canvas: Canvas) -> tuple[np.ndarray, Placement]:
    height, width = pixels.shape[:2]
    if (height, width) == (canvas.height, canvas.width):
        return pixels, Placement(width, height)
    fitted, placement = _fit(pixels, place(width, height, canvas), canvas)
    return np.require(fitted, requirements="W"), placement


def scale_to_fill(width: int, height: int, bounds: Sequence[Size]) -> float:
    """The largest scale at which an image lies inside one of `bounds`."""
    return max(min(across / width, down / height) for down, across in bounds)


@functools.lru_cache(4096)
def place(width: int, height: int, canvas: Canvas) -> Placement:
    inner_w, inner_h = canvas.width, canvas.height
    # An image of the canvas's size counts as fitted already.
    if canvas.resize == "letterbox" and (height, width) != canvas.size:
        scale = min(scale_to_fill(width, height, each) for each in ([canvas.size], canvas.bounds) if each)
        whole = math.floor if canvas.masked else round
        inner_w, inner_h = max(1, whole(width * scale)), max(1, whole(height * scale))
    left, top = ((canvas.width - inner_w) // 2, (canvas.height - inner_h) // 2) if canvas.centred else (0, 0)
    return Placement(width, height, inner_w / width, inner_h / height, left, top, canvas.size)


def best_size(width: int, height: int, sizes: Sequence[Size]) -> int:
    """The index of the size that is nearest in shape.

    Of two with one shape, it is the smallest that does not reduce the image, or else the largest.
    """

    def misfit(index: int) -> tuple[float, bool, int]:
        down, across = sizes[index]
        reduces, stretch = down < height or across < width, abs(math.log(across * height / (down * width)))
        return round(stretch, 9), reduces, -down * across if reduces else down * across

    return min(range(len(sizes)), key=misfit)


def _fit(
    image: Image.Image | np.ndarray, placement: Placement, canvas: Canvas
) -> tuple[np.ndarray, Placement]:
    (inner_w, inner_h), left, top = placement.inner, placement.left, placement.top
    fitted = inner = resize(image, inner_w, inner_h, canvas.filter)
    if (inner_h, inner_w) != canvas.size:
        fitted = np.empty((*canvas.size, 3), np.uint8)
        fitted[:] = np.full((canvas.width, 3), canvas.padding, np.uint8)  # a row at a time is faster
        fitted[top : top + inner_h, left : left + inner_w] = inner
    return fitted, placement


def normalise(fitted: np.ndarray, canvas: Canvas) -> np.ndarray:
    """float32 `[channels, H, W]`, for graphs that keep the model's own input."""
    mean, std = np.array([canvas.mean, canvas.std], dtype=np.float32)[..., None, None]
    # Planes first: NumPy is several times slower along an axis of three.
    planes = fitted.transpose(2, 0, 1).astype(np.float32, order="C")
    planes /= np.float32(255)
    planes -= mean
    planes /= std
    if canvas.grey:
        return np.tensordot(np.array([LUMA], np.float32), planes, 1)
    return planes[::-1].copy() if canvas.bgr else planes
