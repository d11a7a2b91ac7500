"""The threshold and NMS on the GPU, behind the model in its CUDA graph."""

import math
import struct
from array import array
from collections.abc import Sequence

import numpy as np

from toolkit.images.fitting import Placement
from toolkit.package.literals import CANDIDATES
from toolkit.package.manifest import TensorSpec
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.calls import Calls, driver
from toolkit.runtime.gpu.kernels import Kernel
from toolkit.runtime.nms import MOST_CANDIDATES, Final, Rule

_RUN, _THREADS, _LANES = 1024, 256, 32  # as in nms.cu
_JOB_FIELDS = 28
_ORDER = struct.Struct("7f")
_PADDING = _ORDER.pack(math.inf, *[0] * 6)  # an image in which nothing is found


class NmsKernels:
    """For the outputs of one input size, whose longer side is `side`, in batches of up to `images`."""

    def __init__(
        self, stream: cuda.Stream, rule: Rule, outputs: Sequence[TensorSpec], side: int, images: int
    ) -> None:
        self._stream, self._images, self._rule, self._side = stream, images, rule, side
        self._kernels = [
            Kernel(stream, "nms", name, _JOB_FIELDS)
            for name in ("select_passing", "rank_passing", "suppress", "emit")
        ]
        self._is_table, self._rows = outputs[0].name == CANDIDATES, outputs[0].shape[0] or 0
        self._first_further = 1 if self._is_table else 3
        # A task's first output has a row for each box. Any other, such as prototypes, is left alone.
        of_rows = outputs[self._first_further : self._first_further + 1]
        self._further = [[side or 0 for side in each.shape[1:]] for each in of_rows]
        self.reads = self._first_further + len(self._further)  # how many of the outputs, from the first
        self._room, self._runs = min(self._rows, MOST_CANDIDATES), math.ceil(self._rows / _RUN)
        # Bytes of a row's key, sketch, extent, group, origin, state and Gaussian.
        for_a_row = 8, 4, 16, 4, 4, 1, 24 * rule.is_rotated
        for_an_image = [8, 4 * self._runs, *(self._runs * _RUN * size for size in for_a_row)]
        self._scratch = [stream.device_memory(images * size) for size in for_an_image]
        self._orders = stream.device_memory(images * _ORDER.size)
        self._results = self._allocate()

    def _allocate(self) -> Final:
        def pinned(dtype: type, *shape: int) -> np.ndarray:
            memory = self._stream.pinned_memory(4 * self._images * math.prod(shape))
            return memory.view(dtype).reshape(self._images, *shape)

        room = self._room
        arrays = [pinned(np.float32, room, 4), pinned(np.float32, room), pinned(np.int32, room)]
        arrays += [pinned(np.float32, room, *shape) for shape in self._further]
        return Final(pinned(np.int32), pinned(np.int32), arrays)

    def order(self, calls: Calls, thresholds: Sequence[float], placements: Sequence[Placement] = ()) -> Final:
        """For the next run, which fills what this returns. Images beyond the thresholds are padding."""
        frames = [each.numbers for each in placements] or [(0,) * 6] * len(thresholds)
        orders = [_ORDER.pack(least, *frame) for least, frame in zip(thresholds, frames, strict=True)]
        calls.keep(table := array("B", b"".join(orders) + _PADDING * (self._images - len(orders))))
        calls.add(driver("cuMemcpyHtoDAsync_v2"), self._orders, *table.buffer_info(), self._stream.handle)
        return Final(self._results.counts, self._results.passed, self._results.arrays, bool(placements))

    def enqueue(self, outputs: Sequence[Binding], handle: int) -> None:
        images, first, rule = len(outputs[0].host), outputs[0].address, self._rule
        columns = (
            [first, first + 16, first + 20] if self._is_table else [each.address for each in outputs[:3]]
        )
        further = outputs[self._first_further].address if self._further else 0
        width = math.prod(self._further[0]) if self._further else 0
        limit = np.array(rule.limit, np.float64).view(np.int64).item()
        job = [*columns, further, self._is_table, self._rows, width, self._room, self._side]
        results = [
            each.ctypes.data for each in (self._results.counts, self._results.passed, *self._results.arrays)
        ]
        job += [limit, rule.is_agnostic, rule.is_rotated, self._orders, *results]
        job += [0] * (not self._further) + self._scratch
        # A thread for each row, twice; then a warp for each candidate, and a thread for each.
        threads = self._rows, self._rows, self._room * _LANES, self._room
        with Calls() as calls:
            fields = self._kernels[0].arguments(calls, job)
            for kernel, count, block in zip(self._kernels, threads, (_RUN, *[_THREADS] * 3), strict=True):
                kernel.launch(calls, fields, (images, math.ceil(count / block), 1), (block, 1), handle)
