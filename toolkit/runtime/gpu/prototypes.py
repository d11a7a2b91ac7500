"""Weighted sums of mask prototypes. On the GPU, only those of the boxes that are kept cross the bus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import Calls
from toolkit.runtime.gpu.kernels import Kernel

MOST_CHANNELS, _BLOCKS, _THREADS = 256, 8, 256  # as in prototypes.cu
_MOST_WINDOWS, _ROOM = 1024, 1 << 21  # of one launch: masks, and their cells


@dataclass(frozen=True)
class DevicePrototypes:
    """float32 `[images, channels, height, width]`."""

    address: int
    shape: tuple[int, ...]
    weigher: "Weigher"


class Weigher:
    """It works on the stream of the batch whose prototypes it weighs, once that batch has ended."""

    def __init__(self, stream: cuda.Stream, channels: int, height: int, width: int) -> None:
        self._stream = stream
        self._kernel = Kernel(stream, "prototypes", "weigh_prototypes", 7)
        self._windows = stream.pinned_memory(4 * 6 * _MOST_WINDOWS).view(np.int32).reshape(-1, 6)
        self._weights = (
            stream.pinned_memory(4 * channels * _MOST_WINDOWS).view(np.float32).reshape(-1, channels)
        )
        self._sums = stream.pinned_memory(4 * max(_ROOM, height * width)).view(np.float32)
        addresses = (each.ctypes.data for each in (self._windows, self._weights, self._sums))
        self._fields = [*addresses, channels, height, width]

    def prototypes(self, address: int, shape: tuple[int, ...]) -> DevicePrototypes:
        return DevicePrototypes(address, shape, self)

    def weigh(self, address: int, weights: np.ndarray, windows: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """`windows` have the image as a fifth column. `starts` end with the length of the result."""
        sums, first = np.empty(starts[-1], np.float32), 0
        while first < len(windows):
            fitting = int(starts.searchsorted(starts[first] + len(self._sums), "right")) - 1
            stop = min(fitting, first + _MOST_WINDOWS)
            count, low, high = stop - first, starts[first], starts[stop]
            self._windows[:count, :5], self._weights[:count] = windows[first:stop], weights[first:stop]
            self._windows[:count, 5] = starts[first:stop] - low
            fields = self._kernel.arguments(calls := Calls(), [address, *self._fields])
            self._kernel.launch(calls, fields, (count, _BLOCKS, 1), (_THREADS, 1), self._stream.handle)
            calls.finish(self._stream)
            sums[low:high], first = self._sums[: high - low], stop
        return sums


def weigh(
    prototypes: np.ndarray | DevicePrototypes, weights: Sequence[np.ndarray], windows: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """For each image, the sums in its windows, one after another. A window is left, top, columns and rows."""
    counts = list(map(len, windows))
    every = np.empty((sum(counts), 5), np.int32)
    every[:, :4], every[:, 4] = np.concatenate(windows), np.arange(len(counts)).repeat(counts)
    starts = np.zeros(len(every) + 1, np.int64)
    (every[:, 2] * every[:, 3]).cumsum(out=starts[1:])
    if isinstance(prototypes, DevicePrototypes):
        sums = prototypes.weigher.weigh(prototypes.address, np.concatenate(weights), every, starts)
    else:
        sums = np.empty(starts[-1], np.float32)
        for (x, y, columns, rows, image), row, at in zip(
            every.tolist(), np.concatenate(weights), starts, strict=False
        ):
            cells = prototypes[image, :, y : y + rows, x : x + columns]
            sums[at : at + rows * columns] = np.einsum("c,cyx->yx", row, cells).ravel()
    results, first = [], 0
    for count in counts:
        results.append(sums[starts[first] : starts[first + count]])
        first += count
    return results
