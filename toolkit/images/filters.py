"""Resizing on the CPU. runtime/gpu/resize.cu gives the same bytes."""

import numpy as np
from PIL import Image

from toolkit.package.literals import Filter

_ONE = 2048  # OpenCV's weights have 11 bits


def resize(image: Image.Image | np.ndarray, width: int, height: int, kind: Filter) -> np.ndarray:
    if kind == "opencv-linear":
        return _opencv_linear(np.asarray(image), width, height)
    if kind == "nearest":
        # Pillow adds up its steps, so where a centre falls on an edge, rounding picks the pixel.
        pixels = np.asarray(image)
        rows, columns = map(_nearest, pixels.shape, (height, width))
        return pixels[rows].take(columns, 1)
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    # Across first, as PyTorch does. Some releases of Pillow turn that round for tall images.
    for size in (width, image.height), (width, height):
        image = image if size == image.size else image.resize(size, Image.Resampling[kind.upper()])
    return np.asarray(image)


def _nearest(source: int, target: int) -> np.ndarray:
    return (2 * np.arange(target) + 1) * source // (2 * target)


def _opencv_linear(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """With OpenCV's rounding at each step, so that a serving host needs no OpenCV."""
    (left, left_weight), (right, right_weight) = _neighbours(pixels.shape[1], width)
    total = np.full((height, width * 3), 2, np.int32)
    for rows, weight in _neighbours(pixels.shape[0], height):
        lines = pixels[rows]
        across = lines.take(left, 1).reshape(height, -1) * left_weight.repeat(3)
        across += lines.take(right, 1).reshape(height, -1) * right_weight.repeat(3)
        across >>= 4
        across *= weight[:, None]
        across >>= 16
        total += across
    total >>= 2
    return total.astype(np.uint8).reshape(height, width, 3)


def _neighbours(source: int, target: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """The source pixel on each side of a target's centre, with its weight."""
    centre = ((np.arange(target) + 0.5) * (1 / (target / source)) - 0.5).astype(np.float32)
    before = np.floor(centre)
    shares = 1 - (centre - before), centre - before
    return [
        ((before + step).astype(np.intp).clip(0, source - 1), np.rint(share * _ONE).astype(np.int32))
        for step, share in enumerate(shares)
    ]
