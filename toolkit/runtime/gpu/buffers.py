"""Pinned host memory and its twin on the GPU, at addresses that CUDA graphs can rely on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.package.manifest import Tensor
from toolkit.runtime.gpu.cuda import Stream, call

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address


@dataclass(frozen=True)
class Binding:
    """One tensor at one batch size."""

    name: str
    host: np.ndarray
    address: int  # on the device


class Buffers:
    """Tensors packed into one allocation, so that one copy moves them all. Every batch size shares it."""

    def __init__(self, stream: Stream, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        capacity = sum(_padded_bytes(tensor, max(sizes)) for tensor in tensors)
        memory = stream.pinned_memory(capacity)
        memory[:] = 0
        self._stream, self._host, self.device = stream, memory.ctypes.data, stream.device_memory(capacity)
        call("cuMemsetD8Async", self.device, 0, capacity, stream.handle)
        self.bindings: dict[int, list[Binding]] = {size: [] for size in sizes}
        self._bytes: dict[int, int] = {}
        for size in sizes:
            offset = 0
            for tensor in tensors:
                view = np.ndarray(_shape(tensor, size), tensor.dtype, memory, offset)
                self.bindings[size].append(Binding(tensor.name, view, self.device + offset))
                offset += _padded_bytes(tensor, size)
            self._bytes[size] = offset
        self._arrays = {size: [each.host for each in bound] for size, bound in self.bindings.items()}

    def download(self, source: int, size: int) -> list[np.ndarray]:
        """Enqueue the copy from `source` on the device. The arrays hold it once the stream has run."""
        call("cuMemcpyDtoHAsync", self._host, source, self._bytes[size], self._stream.handle)
        return self._arrays[size]


def _shape(tensor: Tensor, size: int) -> tuple[int, ...]:
    return (size, *(side or 0 for side in tensor.shape))


def _padded_bytes(tensor: Tensor, size: int) -> int:
    exact = math.prod(_shape(tensor, size)) * np.dtype(tensor.dtype).itemsize
    return math.ceil(exact / _ALIGNMENT) * _ALIGNMENT
