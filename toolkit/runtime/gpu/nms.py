"""The threshold and NMS on the GPU, behind the model in its CUDA graph."""

import math
from collections.abc import Sequence

import numpy as np

from toolkit.package.literals import CANDIDATES
from toolkit.package.manifest import Tensor
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.kernels import Kernel
from toolkit.runtime.nms import MOST_CANDIDATES, Final, Rule

_RUN, _THREADS, _LANES = 1024, 256, 32  # as in nms.cu
_JOB_FIELDS, _ORDER_ADDRESSES = 22, 6


class NmsKernels:
    """For the outputs of one input size, whose longer side is `side`, in batches of up to `images`."""

    def __init__(
        self, stream: cuda.Stream, rule: Rule, outputs: Sequence[Tensor], side: int, images: int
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
        self._order = np.zeros(8 * _ORDER_ADDRESSES + 4 * images, np.uint8)
        self._ordered: tuple[Final, Sequence[float]] | None = None
        # Bytes of a row's key, sketch, extent, group, origin, state and Gaussian.
        for_a_row = 8, 4, 16, 4, 4, 1, 24 * rule.is_rotated
        for_an_image = [8, 4 * self._runs, *(self._runs * _RUN * size for size in for_a_row)]
        self._scratch = [stream.device_memory(images * size) for size in for_an_image]
        self._device_order = stream.device_memory(self._order.nbytes)

    def allocate(self) -> Final:
        """Pinned memory for one batch's results."""

        def pinned(dtype: type, *shape: int) -> np.ndarray:
            memory = self._stream.pinned_memory(4 * self._images * math.prod(shape))
            return memory.view(dtype).reshape(self._images, *shape)

        room = self._room
        arrays = [pinned(np.float32, room, 4), pinned(np.float32, room), pinned(np.int32, room)]
        arrays += [pinned(np.float32, room, *shape) for shape in self._further]
        return Final(pinned(np.int32), pinned(np.int32), arrays)

    def order(self, results: Final, thresholds: Sequence[float]) -> None:
        """Say where the next run's results go. Images beyond the thresholds are padding, and get none."""
        if self._ordered and self._ordered[0] is results and self._ordered[1] == thresholds:
            return
        self._ordered = None
        addresses = [each.ctypes.data for each in (results.counts, results.passed, *results.arrays)]
        self._order[: 8 * len(addresses)].view(np.uint64)[:] = addresses
        each_image = self._order[8 * _ORDER_ADDRESSES :].view(np.float32)
        each_image[: len(thresholds)], each_image[len(thresholds) :] = thresholds, np.inf
        # Pageable memory is read before the call returns, so the next batch may use it at once.
        cuda.call(
            "cuMemcpyHtoDAsync",
            self._device_order,
            self._order.ctypes.data,
            self._order.nbytes,
            self._stream.handle,
        )
        self._ordered = results, thresholds

    def enqueue(self, outputs: Sequence[Binding], handle: int) -> None:
        images, first, rule = len(outputs[0].host), outputs[0].address, self._rule
        columns = (
            [first, first + 16, first + 20] if self._is_table else [each.address for each in outputs[:3]]
        )
        further = outputs[self._first_further].address if self._further else 0
        width = math.prod(self._further[0]) if self._further else 0
        limit = np.array(rule.limit, np.float64).view(np.int64).item()
        job = [*columns, further, self._is_table, self._rows, width, self._room, self._side]
        job += [limit, rule.is_agnostic, rule.is_rotated, self._device_order, *self._scratch]
        # A thread for each row, twice; then a warp for each candidate, and a thread for each.
        threads = self._rows, self._rows, self._room * _LANES, self._room
        for kernel, count, block in zip(self._kernels, threads, (_RUN, *[_THREADS] * 3), strict=True):
            kernel.launch(job, (images, math.ceil(count / block), 1), (block, 1), handle)
