"""TensorRT: a context and a CUDA graph for each batch size, all sharing one scratch block."""

import functools
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolkit.errors import BadInput, WtkError
from toolkit.package.folder import Package
from toolkit.package.manifest import Engine
from toolkit.runtime.backends.interface import Batch, Pending
from toolkit.runtime.backends.trt_library import Contexts, TensorRT
from toolkit.runtime.engines import exact_sizes, rebuild_command, unusable
from toolkit.runtime.gpu.buffers import Buffers
from toolkit.runtime.gpu.cuda import CudaError, Stream
from toolkit.system.progress import Progress


class TrtBackend:
    def __init__(self, package: Package, record: Engine, library: TensorRT, use_cache: bool = True) -> None:
        self.notes: list[str] = []
        self._package, self._record, self._library = package, record, library
        self._stream = Stream()
        self._contexts: list[Any] = []
        self._launch: dict[int, Callable[[], None]] = {}
        with self._stream:
            self._runtime = library.module.Runtime(library.logger)
            self._engine = self._runtime.deserialize_cuda_engine(
                (package.folder / record.plan.file).read_bytes()
            )
            if self._engine is None:
                raise unusable(package, record, f"is foreign: TensorRT cannot load it ({library.explain()})")
            self._factory = Contexts(library, self._engine)
            if use_cache and library.compiles_at_load and not self._load_kernels():
                self.notes.append(
                    "No kernel cache fits this GPU and driver, so every start compiles kernels. "
                    f"Fill it: {rebuild_command(package, record)}"
                )

    def _load_kernels(self) -> bool:
        cache = self._record.cache
        if cache is None or self._package.damage(cache):
            return False
        return self._factory.load_kernels((self._package.folder / cache.file).read_bytes())

    def kernels(self) -> bytes | None:
        """The kernels compiled so far, where the library compiles at load."""
        with self._stream:
            return self._factory.save_kernels()

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        built = exact_sizes(self._record)
        if max(sizes) > built[-1]:
            raise BadInput(
                f"The engine takes batches up to {built[-1]}, not {max(sizes)}. Lower max_batch, or run: "
                f"wtk build-engine {self._package.quoted} --batch 1-{max(sizes)} "
                f"--precision {self._record.precision}"
            )
        # A size without a context of its own runs padded to the next one that has one.
        self._padded = {size: built[bisect_left(built, size)] for size in sizes}
        needed = sorted(set(self._padded.values()))
        with self._stream:
            self._buffers = Buffers(self._stream, self._package.manifest, needed)
            self.resizes = self._buffers.resizes
            self.notes += self._buffers.notes
            self._scratch = self._stream.device_memory(self._engine.device_memory_size_v2)
            for done, size in enumerate(needed):
                progress(f"preparing batch {size}", done / len(needed))
                self._launch[size] = self._prepare(size)

    def _prepare(self, size: int) -> Callable[[], None]:
        stream, context = self._stream, self._factory.create()
        self._check(context is not None, "make a context")
        self._contexts.append(context)
        index = next(i for i, p in enumerate(self._record.profiles) if p.min <= size <= p.max)
        self._check(context.set_optimization_profile_async(index, stream.handle), f"select profile {index}")
        source = self._buffers.input(size)
        self._check(context.set_input_shape(source.name, source.host.shape), f"take batch {size}")
        context.set_device_memory(self._scratch, self._engine.device_memory_size_v2)
        for slot in [source, *self._buffers.outputs(size)]:
            if (shape := tuple(context.get_tensor_shape(slot.name))) != slot.host.shape:
                raise BadInput(
                    f"The engine gives {slot.name!r} the shape {shape}, and the manifest {slot.host.shape}. "
                    "Export the model with the batch as the first axis of every output."
                )
            self._check(context.set_tensor_address(slot.name, slot.address), f"bind {slot.name}")
        enqueue = functools.partial(self._enqueue, context)
        enqueue()  # the first run at a shape does work that a graph must not record
        stream.wait()
        try:
            return stream.capture(enqueue)
        except CudaError as error:
            self.notes.append(f"Batch {size} runs without a CUDA graph: {error}.")
            return enqueue

    def _enqueue(self, context: Any) -> None:
        self._check(context.execute_async_v3(self._stream.handle), "run the engine")

    def _check(self, succeeded: bool, doing: str) -> None:
        if not succeeded:
            raise WtkError(f"TensorRT could not {doing}: {self._library.explain()}")

    def run(self, batch: Batch) -> Sequence[np.ndarray]:
        size = self._padded[len(batch)]
        return self._buffers.round_trip(batch, size, self._launch[size])

    def submit(self, batch: Batch) -> Pending:
        size = self._padded[len(batch)]
        return self._buffers.submit(batch, size, self._launch[size])

    def device_ms(self, size: int) -> float | None:
        with self._stream:
            return self._stream.time_ms(self._launch[self._padded[size]])

    def close(self) -> None:
        self._stream.drain()
        # In this order: contexts need their config and engine, and the engine needs its runtime.
        with self._stream:
            self._launch.clear()
            self._contexts.clear()
            del self._factory, self._engine, self._runtime
        self._stream.close()
