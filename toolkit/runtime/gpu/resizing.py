"""Fitting image arrays to the canvas on the GPU. On the CPU, that takes many times as long as detecting."""

import functools
import math

import numpy as np

from toolkit.images.fitting import place
from toolkit.package.literals import FILTERS
from toolkit.package.manifest import Canvas
from toolkit.runtime.backends.interface import Batch
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import Calls, driver
from toolkit.runtime.gpu.copier import Piece
from toolkit.runtime.gpu.kernels import Kernel
from toolkit.runtime.gpu.memory import MemoryPool
from toolkit.runtime.gpu.pixels import DevicePixels
from toolkit.runtime.gpu.uploading import Uploader

MAX_BYTES = 32 << 20  # of an image in host memory. A 4K frame has 25 MB, or 33 with alpha.
MAX_SIDE = 16384
_BLOCK, _WEIGHERS = (32, 8), 128
_TAPS = {"bicubic": 4, "lanczos": 6}
_JOBS, _FIELDS = 16, 13  # a launch's images, and each one's numbers, as in resize.cu


def can_resize(image: object) -> bool:
    if type(image) is not np.ndarray or image.ndim != 3 or image.dtype != np.uint8:
        return False
    height, width, channels = image.shape
    fits = channels == 3 and max(height, width) <= MAX_SIDE and 0 < image.size <= MAX_BYTES
    return fits and (
        image.flags.c_contiguous
        or (_is_rgbx(image) and 4 * height * width <= MAX_BYTES)
        or _is_nearly_dense(image)
        or _has_whole_rows(image)
    )


def _is_rgbx(image: np.ndarray) -> bool:
    """As a JPEG from the CPU's decoder is. This spares each of those the slower, general tests."""
    whole = image.base
    return (
        isinstance(whole, np.ndarray)
        and whole.shape == (*image.shape[:2], 4)
        and whole.strides == image.strides == (whole.shape[1] * 4, 4, 1)
    )


def _span(image: np.ndarray) -> int:
    return (
        sum(abs(stride) * (count - 1) for stride, count in zip(image.strides, image.shape, strict=True)) + 1
    )


def _is_nearly_dense(image: np.ndarray) -> bool:
    """As `rgba[..., :3]` is. Uploading its gaps is faster than closing them."""
    return _span(image) <= min(MAX_BYTES, image.size * 4 // 3)


def _has_whole_rows(image: np.ndarray) -> bool:
    """Closing gaps between pixels takes about as long as resizing."""
    (step, count), (next_step, _), _ = sorted(zip(map(abs, image.strides), image.shape, strict=True))
    return step == 1 and next_step == count


def room_bytes(canvas: Canvas) -> int:
    """Enough for any one image."""
    return max(MAX_BYTES, canvas.height * canvas.width * 3)


def _as_stored(image: np.ndarray) -> tuple[np.ndarray, int, tuple[int, ...]]:
    """A run of memory, and the image's start and strides in it. NumPy is slow to copy `bgr[..., ::-1]`."""
    if image.flags.c_contiguous:
        return image, 0, image.strides
    if _is_rgbx(image) and isinstance(whole := image.base, np.ndarray):
        return whole, image.ctypes.data - whole.ctypes.data, image.strides
    flips = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in image.strides)
    if _is_nearly_dense(image):
        memory, view = np.lib.stride_tricks.as_strided(image[flips], (_span(image),), (1,)), image
    else:
        order = sorted(range(3), key=lambda axis: -abs(image.strides[axis]))
        memory = np.ascontiguousarray(image[flips].transpose(order))
        view = memory.transpose([order.index(axis) for axis in range(3)])[flips]
    return memory, view.ctypes.data - memory.ctypes.data, view.strides


def uploaded(image: np.ndarray, pool: MemoryPool) -> DevicePixels:
    """For a picture that many batches will read."""
    memory, start, strides = _as_stored(image)
    with cuda.context(pool.gpu):
        block = pool.block(memory.nbytes)
        cuda.call("cuMemcpyHtoDAsync", block.address, memory.ctypes.data, memory.nbytes, 0)
        cuda.call("cuStreamSynchronize", 0)
    return DevicePixels(block.address + start, image.shape, strides, block, pool.gpu)


class Resizer:
    def __init__(self, stream: cuda.Stream, canvas: Canvas, uploader: Uploader) -> None:
        self._canvas, self._uploader, self._room = canvas, uploader, room_bytes(canvas)
        padding = int.from_bytes(bytes(canvas.padding), "little")
        self._shared = canvas.width, canvas.height, padding, FILTERS.index(canvas.filter)
        self._weigh, self._fit = (
            Kernel(stream, "resize", name, len(self._shared) + _JOBS * _FIELDS) for name in ("weigh", "fit")
        )
        self._landing, self._written = stream.device_memory(self._room), stream.event()
        longest = max(canvas.height, canvas.width)
        # An axis has this many weights for each pixel of the image or the canvas, and up to 4 numbers more.
        taps = _TAPS.get(canvas.filter, 2)
        self._table_bytes = 4 * (taps * max(MAX_SIDE, longest) + 4 * longest)
        self._tables = stream.device_memory(2 * _JOBS * self._table_bytes)
        self._weighers = math.ceil(longest / _WEIGHERS), 2
        self._grid = math.ceil(canvas.width / _BLOCK[0]), math.ceil(canvas.height / _BLOCK[1])

        @functools.lru_cache(4096)
        def placed(width: int, height: int) -> tuple[int, ...]:
            placement = place(width, height, canvas)
            return placement.left, placement.top, *placement.inner

        self._placed = placed

    def send(self, calls: Calls, batch: Batch, address: int, handle: int) -> None:
        """As `Uploader.send`, for images that are on the GPU, have the canvas's size or `can_resize`."""
        each_bytes, used = self._canvas.height * self._canvas.width * 3, 0
        pieces: list[Piece] = []
        jobs: list[int] = []
        for other in {image.stream for image in batch if isinstance(image, DevicePixels)} - {None}:
            calls.add(driver("cuEventRecord"), self._written, other or 0)
            calls.add(driver("cuStreamWaitEvent"), handle, self._written, 0)
        if (start := self._start_if_laid_out(batch)) is not None:
            calls.add(driver("cuMemcpyDtoDAsync_v2"), address, start, len(batch) * each_bytes, handle)
            return
        for index, image in enumerate(batch):
            height, width, channels = image.shape
            memory, source, strides = (
                (None, image.address, image.strides) if isinstance(image, DevicePixels) else _as_stored(image)
            )
            size = 0 if memory is None else memory.nbytes
            is_bytes = memory is None or memory.dtype == np.uint8
            if size > self._room or not is_bytes or channels != 3 or max(height, width) > MAX_SIDE:
                raise ValueError(f"an image of {image.shape} cannot be resized on the GPU")
            if used + size > self._room or len(jobs) == _JOBS * _FIELDS:
                self._enqueue(calls, pieces, jobs, handle)
                if pieces:
                    calls.add(driver("cuStreamSynchronize"), handle)  # the next images take the same memory
                pieces, jobs, used = [], [], 0
            if memory is not None:
                pieces.append((used, memory))
                source, used = source + self._landing + used, used + size
            slot = address + index * each_bytes
            columns = self._tables + 2 * self._table_bytes * (len(jobs) // _FIELDS)
            jobs += (source, *strides, width, height, slot, columns, columns + self._table_bytes)
            jobs += self._placed(width, height)
        self._enqueue(calls, pieces, jobs, handle)

    def _start_if_laid_out(self, batch: Batch) -> int | None:
        """The address of a dense stack on the GPU that has the canvas's size.

        Images with owners of their own can lie side by side too, and one copy cannot span two allocations.
        """
        first, height, width = batch[0], self._canvas.height, self._canvas.width
        if not isinstance(first, DevicePixels):
            return None
        layout = (height, width, 3), (width * 3, 3, 1)
        for at, each in enumerate(batch):
            if not isinstance(each, DevicePixels) or each.owner is not first.owner:
                return None
            if each[:3] != (first.address + at * height * width * 3, *layout):
                return None
        return first.address

    def _enqueue(self, calls: Calls, pieces: list[Piece], jobs: list[int], handle: int) -> None:
        fields, count = self._fit.arguments(calls, [*self._shared, *jobs]), len(jobs) // _FIELDS
        self._weigh.launch(calls, fields, (*self._weighers, count), (_WEIGHERS, 1), handle)
        if pieces:
            self._uploader.copy(calls, pieces, self._landing, handle)
        self._fit.launch(calls, fields, (*self._grid, count), _BLOCK, handle)
