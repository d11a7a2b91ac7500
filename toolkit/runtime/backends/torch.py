"""PyTorch: the package's frozen program, with a CUDA graph for each batch size on the GPU."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.errors import Unavailable, summarise
from toolkit.package.literals import Device, Precision
from toolkit.package.manifest import Manifest
from toolkit.runtime.backends.interface import Batch, Pending
from toolkit.runtime.backends.torch_program import load_program
from toolkit.runtime.gpu.buffers import Buffers, Slot
from toolkit.runtime.gpu.cuda import Stream
from toolkit.system.progress import Progress

Forward = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def start_cuda() -> None:
    if not torch.cuda.is_available():
        raise Unavailable(
            f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that suits the driver."
        )
    torch.cuda.init()


def packaged_forward(path: Path, device: Device, precision: Precision) -> Forward:
    half = precision == "fp16"
    program = load_program(path, "cuda:0" if device == "cuda" else device, half)

    def forward(batch: torch.Tensor) -> Sequence[torch.Tensor]:
        # TorchScript's optimiser is what stalls on the second call at each new shape.
        with (
            torch.jit.optimized_execution(False),
            torch.autocast(device, torch.float16, enabled=half, cache_enabled=False),
        ):
            return program(batch)

    return forward


class TorchModuleBackend:
    """Copy in, call, copy out: all that the CPU needs, and the GPU's tutorial way."""

    def __init__(self, forward: Forward, device: Device) -> None:
        self.notes: list[str] = []
        self._forward, self._device = forward, device

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        pass

    @torch.no_grad()
    def run(self, batch: Batch) -> Sequence[np.ndarray]:
        outputs = self._forward(torch.from_numpy(np.require(batch, requirements=["C", "W"])).to(self._device))
        return [output.cpu().numpy() for output in outputs]

    def device_ms(self, size: int) -> float | None:
        return None

    def close(self) -> None:
        del self._forward


class _DeviceArray:
    """Lets torch see a `Slot`'s device memory as a tensor."""

    def __init__(self, slot: Slot) -> None:
        host = slot.host
        interface = {
            "shape": host.shape,
            "typestr": host.dtype.str,
            "data": (slot.address, False),
            "version": 2,
        }
        self.__cuda_array_interface__ = interface


class TorchCudaBackend:
    def __init__(self, forward: Forward, manifest: Manifest) -> None:
        self.notes: list[str] = []
        self._forward, self._manifest = forward, manifest
        self._stream = Stream()
        # One of torch's own streams does the capturing: its allocator outlives ours.
        self._capture_stream = torch.cuda.Stream(0)
        self._torch_stream = torch.cuda.ExternalStream(self._stream.handle, 0)
        self._launch: dict[int, Callable[[], None]] = {}
        self._graphs = True

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        with self._stream:
            self._buffers = Buffers(self._stream, self._manifest, sizes)
            self.resizes = self._buffers.resizes
            self.notes += self._buffers.notes
        pool = torch.cuda.graph_pool_handle()
        cudnn = torch.backends.cudnn
        before, cudnn.benchmark = cudnn.benchmark, True
        try:
            # Largest first, so that the smaller graphs fit in its memory.
            for done, size in enumerate(sorted(sizes, reverse=True)):
                progress(f"preparing batch {size}", done / len(sizes))
                self._launch[size] = self._prepare(size, pool)
        finally:
            cudnn.benchmark = before
        torch.cuda.empty_cache()

    def _prepare(self, size: int, pool: Any) -> Callable[[], None]:
        slots = [self._buffers.input(size), *self._buffers.outputs(size)]
        source, *targets = (torch.as_tensor(_DeviceArray(slot), device="cuda:0") for slot in slots)

        @torch.no_grad()
        def work() -> None:
            for target, output in zip(targets, self._forward(source), strict=True):
                target.copy_(output)

        with torch.cuda.stream(self._capture_stream):
            work()
            work()
            self._capture_stream.synchronize()
            if self._graphs:
                graph = torch.cuda.CUDAGraph()
                try:
                    with torch.cuda.graph(
                        graph, pool, self._capture_stream, capture_error_mode="thread_local"
                    ):
                        work()
                    return functools.partial(self._on_stream, graph.replay)
                except RuntimeError as error:
                    self._graphs = False
                    cause = summarise(error.__context__ or error)
                    self.notes.append(f"PyTorch runs without CUDA graphs: {cause}.")
        return functools.partial(self._on_stream, work)

    def _on_stream(self, work: Callable[[], None]) -> None:
        with torch.cuda.stream(self._torch_stream):
            work()

    def run(self, batch: Batch) -> Sequence[np.ndarray]:
        return self._buffers.round_trip(batch, len(batch), self._launch[len(batch)])

    def submit(self, batch: Batch) -> Pending:
        return self._buffers.submit(batch, len(batch), self._launch[len(batch)])

    def device_ms(self, size: int) -> float | None:
        with self._stream:
            return self._stream.time_ms(self._launch[size]) if self._graphs else None

    def close(self) -> None:
        self._stream.drain()
        self._launch.clear()
        del self._forward
        torch.cuda.empty_cache()
        self._stream.close()
