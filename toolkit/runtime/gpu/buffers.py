"""Pinned host memory and its twin on the GPU, at addresses that CUDA graphs can rely on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.package.manifest import Manifest, Tensor
from toolkit.runtime.backends.interface import Batch, Pending
from toolkit.runtime.gpu.cuda import CudaError, Stream, call
from toolkit.runtime.gpu.resizing import Resizer, room_bytes
from toolkit.runtime.gpu.uploading import Uploader

_ALIGNMENT = 256  # what TensorRT asks of a tensor's address


@dataclass(frozen=True)
class Slot:
    """One tensor at one batch size."""

    name: str
    host: np.ndarray
    address: int  # on the device


class _Block:
    """Tensors packed into one allocation, so that one copy moves them all."""

    def __init__(self, stream: Stream, tensors: Sequence[Tensor], sizes: Sequence[int]) -> None:
        capacity = sum(_padded_bytes(tensor, max(sizes)) for tensor in tensors)
        memory = stream.pinned_memory(capacity)
        memory[:] = 0
        self.host, self.device = memory.ctypes.data, stream.device_memory(capacity)
        call("cuMemsetD8Async", self.device, 0, capacity, stream.handle)
        self.slots: dict[int, list[Slot]] = {size: [] for size in sizes}
        self.bytes: dict[int, int] = {}
        for size in sizes:
            offset = 0
            for tensor in tensors:
                view = np.ndarray(_shape(tensor, size), tensor.dtype, memory, offset)
                self.slots[size].append(Slot(tensor.name, view, self.device + offset))
                offset += _padded_bytes(tensor, size)
            self.bytes[size] = offset
        self.arrays = {size: [slot.host for slot in slots] for size, slots in self.slots.items()}


def _shape(tensor: Tensor, size: int) -> tuple[int, ...]:
    return (size, *(side or 0 for side in tensor.shape))


def _padded_bytes(tensor: Tensor, size: int) -> int:
    exact = math.prod(_shape(tensor, size)) * np.dtype(tensor.dtype).itemsize
    return math.ceil(exact / _ALIGNMENT) * _ALIGNMENT


class _Flight:
    """Where one batch lands and leaves from while another runs."""

    def __init__(
        self, stream: Stream, manifest: Manifest, sizes: Sequence[int], spare: list["_Flight"]
    ) -> None:
        self._stream, self._spare, self.size = stream, spare, 0
        self.landing = stream.device_memory(_padded_bytes(manifest.input, max(sizes)))
        self.out, self.done = _Block(stream, manifest.outputs, sizes), stream.event()

    def outputs(self) -> list[np.ndarray]:
        with self._stream:
            call("cuEventSynchronize", self.done)
        return self.out.arrays[self.size]

    def release(self) -> None:
        self._spare.append(self)


class Buffers:
    """A graph's input and outputs. Every batch size shares the memory of the largest."""

    def __init__(self, stream: Stream, manifest: Manifest, sizes: Sequence[int]) -> None:
        self._stream, self._manifest, self._sizes = stream, manifest, sizes
        self._in = _Block(stream, [manifest.input], sizes)
        self._out = _Block(stream, manifest.outputs, sizes)
        canvas = None if manifest.head == "raw" else manifest.canvas
        self._uploads = stream.sibling()
        self._uploader = Uploader(stream, self.input(max(sizes)).host, room_bytes(canvas) if canvas else 0)
        self.notes: list[str] = []
        self._resizer = None
        try:
            self._resizer = Resizer(stream, canvas, self._uploader) if canvas else None
        except CudaError as error:
            self.notes.append(f"Images are resized on the CPU, which is slower: {error}. Run wtk doctor.")
        finally:
            stream.on_close(self._uploader.close)
        self.resizes = self._resizer is not None
        self._spare: list[_Flight] = []
        stream.wait()

    def input(self, size: int) -> Slot:
        return self._in.slots[size][0]

    def outputs(self, size: int) -> list[Slot]:
        return self._out.slots[size]

    def _send(self, batch: Batch, address: int, handle: int) -> None:
        if self._resizer and not self._is_laid_out(batch):
            self._resizer.send(batch, address, handle)
        else:
            self._uploader.send(batch, address, handle)

    def _is_laid_out(self, batch: Batch) -> bool:
        shape = self._manifest.input.shape
        if isinstance(batch, np.ndarray) and batch.flags.c_contiguous:
            return batch.shape[1:] == shape
        return all(image.shape == shape and image.flags.c_contiguous for image in batch)

    def round_trip(self, batch: Batch, size: int, enqueue: Callable[[], None]) -> list[np.ndarray]:
        """Upload `batch`, run the work for `size` (which may be larger), and download the outputs."""
        stream = self._stream
        with stream:
            try:
                self._send(batch, self._in.device, stream.handle)
                enqueue()
                call(
                    "cuMemcpyDtoHAsync",
                    self._out.host,
                    self._out.device,
                    self._out.bytes[size],
                    stream.handle,
                )
            finally:
                stream.wait()
        return self._out.arrays[size]

    def submit(self, batch: Batch, size: int, enqueue: Callable[[], None]) -> Pending:
        """As `round_trip`, but the upload overlaps the batch before, and nothing waits for the result."""
        stream = self._stream
        with stream:
            flight = (
                self._spare.pop()
                if self._spare
                else _Flight(stream, self._manifest, self._sizes, self._spare)
            )
            try:
                self._send(batch, flight.landing, self._uploads)
            finally:
                call("cuStreamSynchronize", self._uploads)
            # A graph's addresses are fixed, and this copy takes microseconds.
            filled = len(batch) * self.input(size).host[0].nbytes
            call("cuMemcpyDtoDAsync", self._in.device, flight.landing, filled, stream.handle)
            enqueue()
            call("cuMemcpyDtoHAsync", flight.out.host, self._out.device, self._out.bytes[size], stream.handle)
            call("cuEventRecord", flight.done, stream.handle)
        flight.size = size
        return flight
