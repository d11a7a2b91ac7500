"""Pinned host memory and its counterpart on the GPU, at addresses that CUDA graphs can rely on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.package.manifest import TensorSpec
from toolkit.runtime.gpu.calls import Calls, driver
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

    The first `consumed` tensors are read on the GPU alone. With `resident`, the last one stays there too.
    """

    def __init__(
        self,
        stream: Stream,
        tensors: Sequence[TensorSpec],
        sizes: Sequence[int],
        resident: Resident | None = None,
        consumed: int = 0,
    ) -> None:
        moved = tensors[consumed : len(tensors) - bool(resident)]
        packed = [*tensors[consumed:], *tensors[:consumed]]  # what moves comes first
        capacities = [_padded_bytes(tensor, max(sizes)) for tensor in packed]
        memory = stream.pinned_memory(max(1, sum(capacities[: len(moved)])))
        memory[:] = 0
        self._stream, self._host = stream, memory.ctypes.data
        self.device = stream.device_memory(sum(capacities))
        call("cuMemsetD8Async", self.device, 0, sum(capacities), stream.handle)
        self.bindings: dict[int, list[Binding]] = {}
        self._arrays: dict[int, list[Any]] = {}
        self._moving_bytes: dict[int, int] = {}
        for size in sizes:
            offset, bound = 0, {}
            for tensor in packed:
                shape = _shape(tensor, size)
                if tensor in moved:
                    host = np.ndarray(shape, tensor.dtype, memory, offset)
                else:
                    host = np.broadcast_to(np.zeros((), tensor.dtype), shape)
                bound[tensor.name] = Binding(tensor.name, host, self.device + offset)
                offset += _padded_bytes(tensor, size)
            self.bindings[size], last = [bound[tensor.name] for tensor in tensors], bound[tensors[-1].name]
            self._arrays[size] = [bound[tensor.name].host for tensor in moved]
            self._arrays[size] += [resident(last.address, last.host.shape)] if resident else []
            self._moving_bytes[size] = sum(_padded_bytes(tensor, size) for tensor in moved)

    def download(self, calls: Calls, size: int) -> list[Any]:
        """The arrays hold the device's tensors once the calls and the stream have run."""
        if moving := self._moving_bytes[size]:
            calls.add(driver("cuMemcpyDtoHAsync_v2"), self._host, self.device, moving, self._stream.handle)
        return self._arrays[size]


def _shape(tensor: TensorSpec, size: int) -> tuple[int, ...]:
    return (size, *(side or 0 for side in tensor.shape))


def _padded_bytes(tensor: TensorSpec, size: int) -> int:
    exact = math.prod(_shape(tensor, size)) * np.dtype(tensor.dtype).itemsize
    return math.ceil(exact / _ALIGNMENT) * _ALIGNMENT
