"""Images in the GPU's memory."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from toolkit.images.tiling import Rectangle
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.memory import MemoryPool


class DevicePixels(NamedTuple):
    """uint8 `[H, W, 3]`, with any strides."""

    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object  # keeps the memory alive
    gpu: int = cuda.FIRST_GPU
    stream: int | None = None  # whose queued work may still write it

    def transpose(self, order: Sequence[int]) -> "DevicePixels":
        shape, strides = (tuple(each[axis] for axis in order) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def __reduce__(self) -> tuple[Callable[..., np.ndarray], tuple[np.ndarray]]:
        """A deep copy or a pickle is an array in the host's memory. A copied owner would free this memory."""
        return np.asarray, (on_host(self),)

    def span(self) -> tuple[int, int]:
        """The lowest address, and the bytes from there to the highest."""
        reaches = [(count - 1) * stride for count, stride in zip(self.shape, self.strides, strict=True)]
        return self.address + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + 1


Pixels = np.ndarray | DevicePixels


def flipped(pixels: Pixels, axis: int) -> Pixels:
    if isinstance(pixels, np.ndarray):
        return pixels[(*[slice(None)] * axis, slice(None, None, -1))]
    strides = tuple(-stride if at == axis else stride for at, stride in enumerate(pixels.strides))
    last = pixels.address + (pixels.shape[axis] - 1) * pixels.strides[axis]
    return pixels._replace(address=last, strides=strides)


def upright(pixels: Pixels, orientation: int) -> Pixels:
    """A view with an EXIF orientation applied."""
    if orientation == 1:
        return pixels
    if orientation in (5, 6, 7, 8):
        pixels = pixels.transpose((1, 0, 2))
    if orientation in (2, 3, 6, 7):
        pixels = flipped(pixels, 1)
    return flipped(pixels, 0) if orientation in (3, 4, 7, 8) else pixels


def cropped(pixels: Pixels, region: Rectangle) -> Pixels:
    """A view of the part that lies in a region."""
    left, top, right, bottom = region
    if isinstance(pixels, np.ndarray):
        return pixels[top:bottom, left:right]
    (height, width, channels), (down, across, _) = pixels.shape, pixels.strides
    shape = min(bottom, height) - top, min(right, width) - left, channels
    return pixels._replace(address=pixels.address + top * down + left * across, shape=shape)


def on_host(pixels: Pixels) -> np.ndarray:
    if isinstance(pixels, np.ndarray):
        return pixels
    low, size = pixels.span()
    memory = np.empty(size, np.uint8)
    with cuda.context(pixels.gpu):
        cuda.call("cuMemcpyDtoHAsync", memory.ctypes.data, low, size, pixels.stream or 0)
        cuda.call("cuStreamSynchronize", pixels.stream or 0)
    return np.ndarray(pixels.shape, np.uint8, memory, pixels.address - low, pixels.strides)


def snapshot(pixels: DevicePixels, pool: MemoryPool) -> DevicePixels:
    """A copy on the GPU, which its maker cannot overwrite."""
    (low, size), stream = pixels.span(), pixels.stream or 0
    with cuda.context(pixels.gpu):
        block = pool.block(size)
        cuda.call("cuMemcpyDtoDAsync", block.address, low, size, stream)
        cuda.call("cuStreamSynchronize", stream)
    return DevicePixels(block.address + pixels.address - low, pixels.shape, pixels.strides, block, pixels.gpu)
