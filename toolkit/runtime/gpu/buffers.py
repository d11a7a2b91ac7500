"""Pinned host memory and its twin on the GPU, at addresses that CUDA graphs can rely on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.package.manifest import Tensor
from toolkit.runtime.gpu.cuda import Stream, call

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address

Resident = Callable[[int, tuple[int, ...]], object]  # stands for a tensor, given its address and shape


@dataclass(frozen=True)
class Binding:
    """One tensor at one batch size."""

    name: str
    host: np.ndarray
    address: int  # on the device


class Buffers:
    """Tensors packed into one allocation, so that one copy moves them all. Every batch size shares it.

    With `resident`, the last tensor stays on the GPU.
    """

    def __init__(
        self,
        stream: Stream,
        tensors: Sequence[Tensor],
        sizes: Sequence[int],
        resident: Resident | None = None,
    ) -> None:
        moved = len(tensors) - bool(resident)
        capacities = [_padded_bytes(tensor, max(sizes)) for tensor in tensors]
        memory = stream.pinned_memory(sum(capacities[:moved]))
        memory[:] = 0
        self._stream, self._host = stream, memory.ctypes.data
        self.device = stream.device_memory(sum(capacities))
        call("cuMemsetD8Async", self.device, 0, sum(capacities), stream.handle)
        self.bindings: dict[int, list[Binding]] = {size: [] for size in sizes}
        self._arrays: dict[int, list[Any]] = {}
        self._bytes: dict[int, tuple[int, int]] = {}  # of what moves, and of what stays
        for size, bound in self.bindings.items():
            offset = 0
            for tensor in tensors[:moved]:
                view = np.ndarray(_shape(tensor, size), tensor.dtype, memory, offset)
                bound.append(Binding(tensor.name, view, self.device + offset))
                offset += _padded_bytes(tensor, size)
            self._arrays[size], self._bytes[size] = [each.host for each in bound], (offset, 0)
            if resident:
                like = np.broadcast_to(np.zeros((), tensors[-1].dtype), _shape(tensors[-1], size))
                bound.append(Binding(tensors[-1].name, like, self.device + offset))
                self._arrays[size].append(resident(self.device + offset, like.shape))
                self._bytes[size] = offset, like.nbytes

    def download(self, source: int, size: int) -> list[Any]:
        """Enqueue the copy from `source` on the device. The arrays hold it once the stream has run."""
        (moved, staying), handle = self._bytes[size], self._stream.handle
        call("cuMemcpyDtoHAsync", self._host, source, moved, handle)
        if staying and source != self.device:
            call("cuMemcpyDtoDAsync", self.device + moved, source + moved, staying, handle)
        return self._arrays[size]


def _shape(tensor: Tensor, size: int) -> tuple[int, ...]:
    return (size, *(side or 0 for side in tensor.shape))


def _padded_bytes(tensor: Tensor, size: int) -> int:
    exact = math.prod(_shape(tensor, size)) * np.dtype(tensor.dtype).itemsize
    return math.ceil(exact / _ALIGNMENT) * _ALIGNMENT
