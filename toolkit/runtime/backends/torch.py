"""PyTorch: the package's frozen program, with a CUDA graph for each batch size on the GPU."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from toolkit.errors import Unavailable, summarise
from toolkit.package.literals import Device, Precision
from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.backends.graph_runner import GraphRunner, Launch
from toolkit.runtime.backends.interface import PLAIN, Backend, Batch, Order, Outputs
from toolkit.runtime.backends.torch_program import load_program
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.cuda import FIRST_GPU
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.system.progress import Progress

Forward = Callable[[torch.Tensor], Sequence[torch.Tensor]]


def start_cuda() -> None:
    if not torch.cuda.is_available():
        raise Unavailable(
            f"torch {torch.__version__} cannot use the GPU. Install a CUDA build that suits the driver."
        )
    torch.cuda.init()


def packaged_forward(path: Path, device: Device, precision: Precision, gpu: int = FIRST_GPU) -> Forward:
    half = precision == "fp16"
    program = load_program(path, f"cuda:{gpu}" if device == "cuda" else device, half)

    def forward(batch: torch.Tensor) -> Sequence[torch.Tensor]:
        # TorchScript's optimiser is what stalls on the second call at each new shape.
        with (
            torch.jit.optimized_execution(False),
            torch.autocast(device, torch.float16, enabled=half, cache_enabled=False),
        ):
            return program(batch)

    return forward


class TorchModuleBackend(Backend):
    """Copy in, call, copy out: all that the CPU needs, and what tutorials do on a GPU."""

    def __init__(self, forward: Forward, device: Device) -> None:
        super().__init__()
        self._forward, self._device = forward, device

    @torch.no_grad()
    def run(self, batch: Batch, order: Order = PLAIN) -> Outputs:
        outputs = self._forward(
            torch.from_numpy(np.require(np.asarray(batch), requirements=["C", "W"])).to(self._device)
        )
        return [output.cpu().numpy() for output in outputs]

    def close(self) -> None:
        del self._forward


def _as_tensor(binding: Binding, gpu: int) -> torch.Tensor:
    host = binding.host
    array = {"shape": host.shape, "typestr": host.dtype.str, "data": (binding.address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array), device=f"cuda:{gpu}")


@dataclass
class _Pool:
    handle: Any
    stream: torch.cuda.Stream


class TorchCudaBackend(GraphRunner):
    def __init__(self, forward: Forward, manifest: Manifest, variant: Variant, workspace: Workspace) -> None:
        super().__init__(manifest, variant, workspace)
        self._forward = forward
        # One of torch's own streams does the capturing: its allocator outlives ours.
        # A pool's memory is reused only by captures on the same stream.
        workspace.graph_pool = workspace.graph_pool or _Pool(
            torch.cuda.graph_pool_handle(), torch.cuda.Stream(workspace.gpu)
        )
        self._pool, self._capture_stream = workspace.graph_pool, workspace.graph_pool.stream
        self._torch_stream = torch.cuda.ExternalStream(self.stream.handle, workspace.gpu)

    def twin(self, workspace: Workspace) -> "TorchCudaBackend":
        return TorchCudaBackend(self._forward, self.manifest, self.variant, workspace)

    def capture_all(self, progress: Progress) -> None:
        cudnn = torch.backends.cudnn
        before, cudnn.benchmark = cudnn.benchmark, True
        try:
            super().capture_all(progress)
        finally:
            cudnn.benchmark = before
        torch.cuda.empty_cache()

    def capture(self, source: Binding, targets: Sequence[Binding]) -> Launch:
        images, *outputs = (_as_tensor(each, self.stream.gpu) for each in (source, *targets))

        @torch.no_grad()
        def work() -> None:
            for target, output in zip(outputs, self._forward(images), strict=True):
                target.copy_(output)
            self.finish(targets, torch.cuda.current_stream(self.stream.gpu).cuda_stream)

        with torch.cuda.stream(self._capture_stream):
            work()
            work()
            self._capture_stream.synchronize()
            torch.cuda.empty_cache()
            if self.has_graphs:
                try:
                    return self.record(work, self._capture)
                except RuntimeError as error:
                    self.has_graphs = False
                    cause = summarise(error.__context__ or error)
                    self.notes.append(f"PyTorch runs without CUDA graphs: {cause}.")
        return functools.partial(self._on_stream, work)

    def _capture(self, work: Launch) -> Launch:
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._pool.handle, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        except RuntimeError:
            # A failed capture leaves the allocator recording into the pool.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self.stream.gpu, self._pool.handle)
            self._pool.handle = torch.cuda.graph_pool_handle()
            raise
        return functools.partial(self._on_stream, graph.replay)

    def _on_stream(self, work: Launch) -> None:
        with torch.cuda.stream(self._torch_stream):
            work()

    def release(self) -> None:
        del self._forward
        torch.cuda.empty_cache()
