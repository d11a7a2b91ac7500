"""Fitting image arrays to the canvas on the GPU. On the CPU, that takes many times as long as detecting."""

import functools
import math
from pathlib import Path

import numpy as np

from toolkit.images.fitting import PADDING, place
from toolkit.package.manifest import Canvas
from toolkit.runtime.backends.interface import Batch
from toolkit.runtime.gpu.copier import Piece
from toolkit.runtime.gpu.cuda import Stream, call
from toolkit.runtime.gpu.uploading import Uploader

PTX = Path(__file__).with_name("resize.ptx")
MAX_BYTES = 32 << 20  # a 4K frame has 25 MB
MAX_SIDE = 16384
_BLOCK = 32, 8


def can_resize(image: object) -> bool:
    if type(image) is not np.ndarray or image.ndim != 3 or image.dtype != np.uint8:
        return False
    height, width, channels = image.shape
    fits = channels == 3 and max(height, width) <= MAX_SIDE and 0 < image.size <= MAX_BYTES
    return fits and (image.flags.c_contiguous or _has_whole_rows(image))


def _has_whole_rows(image: np.ndarray) -> bool:
    """Closing gaps between pixels, as in `rgba[..., :3]`, takes about as long as resizing."""
    (step, count), (next_step, _), _ = sorted(zip(map(abs, image.strides), image.shape, strict=True))
    return step == 1 and next_step == count


def room_bytes(canvas: Canvas) -> int:
    """Enough for any one image and its tables."""
    # An axis has at most 2 numbers for each pixel of the image, and 5 for each of the canvas.
    weights = 8 * (2 * MAX_SIDE + 5 * max(canvas.height, canvas.width))
    return max(MAX_BYTES, canvas.height * canvas.width * 3) + weights + 4


def _axis(source: int, target: int) -> np.ndarray:
    """A triangle filter as wide as the reduction, in the layout and the fixed point of resize.cu."""
    scale = source / target
    reach = max(scale, 1.0)
    centres = (np.arange(target) + 0.5) * scale
    first = np.maximum((centres - reach + 0.5).astype(int), 0)
    ends = np.minimum((centres + reach + 0.5).astype(int), source)
    pixels = first + np.arange((ends - first).max())[:, None]
    weights = np.maximum(1 - np.abs((pixels - centres + 0.5) * (1 / reach)), 0) * (pixels < ends)
    weights = weights / weights.cumsum(axis=0)[-1] * (1 << 22) + 0.5
    return np.vstack([first, ends - first, weights]).astype(np.int32).ravel()


@functools.lru_cache(64)
def _weights(height: int, width: int, canvas: Canvas) -> tuple[np.ndarray, int, tuple[int, ...]]:
    """Both axes' tables, where the second begins, and the image's rectangle on the canvas."""
    placement = place(width, height, canvas)
    columns, rows = _axis(width, placement.inner[0]), _axis(height, placement.inner[1])
    return np.concatenate([columns, rows]), columns.nbytes, (placement.left, placement.top, *placement.inner)


def _as_stored(image: np.ndarray) -> tuple[np.ndarray, int, tuple[int, ...]]:
    """A run of memory, and the image's start and strides in it. NumPy is slow to copy `bgr[..., ::-1]`."""
    if image.flags.c_contiguous:
        return image, 0, image.strides
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in image.strides)
    order = sorted(range(3), key=lambda axis: -abs(image.strides[axis]))
    memory = np.ascontiguousarray(image[flips].transpose(order))
    view = memory.transpose([order.index(axis) for axis in range(3)])[flips]
    return memory, view.ctypes.data - memory.ctypes.data, view.strides


class Resizer:
    def __init__(self, stream: Stream, canvas: Canvas, uploader: Uploader) -> None:
        self._canvas, self._uploader, self._room = canvas, uploader, room_bytes(canvas)
        self._kernel = stream.kernel(PTX.read_bytes(), "fit")
        self._landing = stream.device_memory(self._room)
        self._grid = math.ceil(canvas.width / _BLOCK[0]), math.ceil(canvas.height / _BLOCK[1])
        self._job = np.zeros(14, np.int64)
        self._arguments = np.array([self._job.ctypes.data], np.uint64)

    def send(self, batch: Batch, address: int, handle: int) -> None:
        """As `Uploader.send`, for images that `can_resize` or that have the canvas's size."""
        canvas, used = self._canvas, 0
        pieces: list[Piece] = []
        jobs: list[tuple[int, ...]] = []
        tables: dict[tuple[int, ...], int] = {}
        for index, image in enumerate(batch):
            memory, start, strides = _as_stored(image)
            table, split, rectangle = _weights(*image.shape[:2], canvas)
            padded = -(-memory.nbytes // 4) * 4
            if padded + table.nbytes > self._room or image.dtype != np.uint8 or image.shape[2] != 3:
                raise ValueError(f"an image of {image.dtype} {image.shape} cannot be resized on the GPU")
            if used + padded + table.nbytes > self._room:
                self._enqueue(pieces, jobs, handle)
                call("cuStreamSynchronize", handle)  # the next images take the same memory
                pieces, jobs, tables, used = [], [], {}, 0
            source = self._landing + used + start
            pieces.append((used, memory))
            used += padded
            if image.shape not in tables:
                tables[image.shape] = self._landing + used
                pieces.append((used, table))
                used += table.nbytes
            columns, slot = tables[image.shape], address + index * canvas.height * canvas.width * 3
            target = slot, canvas.width, canvas.height, PADDING
            jobs.append((source, *strides, *target, columns, columns + split, *rectangle))
        self._enqueue(pieces, jobs, handle)

    def _enqueue(self, pieces: list[Piece], jobs: list[tuple[int, ...]], handle: int) -> None:
        self._uploader.copy(pieces, self._landing, handle)
        arguments = self._arguments.ctypes.data
        for job in jobs:
            self._job[:] = job
            call("cuLaunchKernel", self._kernel, *self._grid, 1, *_BLOCK, 1, 0, handle, arguments, 0)
