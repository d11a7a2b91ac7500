"""TensorRT: a context and a CUDA graph for each batch size, all sharing one scratch block."""

import copy
import math
import statistics
from collections.abc import Collection, Sequence
from typing import Any

from toolkit.errors import BadInput, WtkError
from toolkit.package.folder import Package
from toolkit.package.manifest import Engine, Variant
from toolkit.runtime.backends.graph_runner import GraphRunner, Launch
from toolkit.runtime.backends.trt_library import Contexts, TensorRT
from toolkit.runtime.backends.trt_profiler import LayerTime, profile_layers
from toolkit.runtime.engines import exact_sizes, profile_of, rebuild_command, unusable
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.workspace import Workspace

_ENQUEUE_MS = 5  # ample for the CPU to launch an engine's layers one by one


class TrtBackend(GraphRunner):
    # Each batch size adds a context, and a tenth of a second or more to the start. The second twin has
    # only full batches: it keeps two on the GPU while the CPU uploads or unpacks a third.
    twin_steps = (4, 1)

    def __init__(
        self,
        package: Package,
        variant: Variant,
        record: Engine,
        library: TensorRT,
        workspace: Workspace,
        use_cache: bool = True,
    ) -> None:
        super().__init__(package.manifest, variant, workspace)
        self._package, self._record, self._library = package, record, library
        self._contexts: dict[int, Any] = {}  # by batch size
        with self.opening():
            self._runtime = library.module.Runtime(library.logger)
            self._engine = self._runtime.deserialize_cuda_engine(
                (package.folder / record.plan.file).read_bytes()
            )
            if self._engine is None:
                raise unusable(package, record, f"cannot be loaded by this TensorRT ({library.explain()})")
            self._factory = Contexts(library, self._engine)
            workspace.scratch_bytes = max(workspace.scratch_bytes, self._engine.device_memory_size_v2)
            if use_cache and library.compiles_at_load and not self._load_kernels():
                self.notes.append(
                    "No kernel cache fits this GPU and driver, so every start compiles kernels. "
                    f"Fill it: {rebuild_command(package, record)}"
                )

    def twin(self, workspace: Workspace) -> "TrtBackend":
        """It shares the engine and its kernels."""
        twin = copy.copy(self)
        GraphRunner.__init__(twin, self.manifest, self.variant, workspace)
        twin._contexts = {}
        workspace.scratch_bytes = self.workspace.scratch_bytes
        return twin

    def _load_kernels(self) -> bool:
        cache = self._record.cache
        if cache is None or self._package.damage(cache):
            return False
        return self._factory.load_kernels((self._package.folder / cache.file).read_bytes())

    def add_kernels(self, content: bytes) -> None:
        """What another process has compiled for this engine."""
        with self.stream:
            self._factory.load_kernels(content)

    def kernels(self) -> bytes | None:
        """The kernels compiled so far, where the library compiles at load."""
        with self.stream:
            return self._factory.save_kernels()

    def sizes_to_capture(self, sizes: Sequence[int]) -> Sequence[int]:
        built = exact_sizes(self._record)
        if max(sizes) > built[-1]:
            raise BadInput(
                f"The engine takes batches up to {built[-1]}, not {max(sizes)}. Lower max_batch, or run: "
                f"wtk build-engine {self._package.quoted} --batch 1-{max(sizes)} "
                f"--precision {self._record.precision}"
            )
        return built

    def capture(self, source: Binding, targets: Sequence[Binding]) -> Launch:
        stream, size, context = self.stream, len(source.host), self._factory.create()
        self._check(context is not None, "make a context")
        self._contexts[size] = context
        index = profile_of(self._record, size)
        try:
            context.set_optimization_profile_async(index, stream.handle)
        except RuntimeError as error:  # unlike the other calls, it raises
            raise WtkError(f"TensorRT could not select profile {index}: {self._library.explain()}") from error
        self._check(context.set_input_shape(source.name, source.host.shape), f"take batch {size}")
        context.set_device_memory(self.workspace.scratch, self.workspace.scratch_bytes)
        for binding in [source, *targets]:
            if (shape := tuple(context.get_tensor_shape(binding.name))) != binding.host.shape:
                raise BadInput(
                    f"{binding.name!r} has the shape {shape} in the engine and {binding.host.shape} in the "
                    "manifest. Export the model with the batch as the first axis of every output."
                )
            self._check(context.set_tensor_address(binding.name, binding.address), f"bind {binding.name}")

        def enqueue() -> None:
            self._check(context.execute_async_v3(stream.handle), "run the engine")
            self.finish(targets, stream.handle)

        enqueue()  # the first run at a shape does work that a graph must not record
        stream.wait()
        try:
            return self.record(enqueue)
        except WtkError as error:
            self.notes.append(f"Batch {size} runs without a CUDA graph: {error}.")
            return enqueue

    @property
    def exact_sizes(self) -> Collection[int]:
        """The batch sizes that run without padding."""
        return self._contexts.keys()

    def profile(self, size: int) -> tuple[list[LayerTime], float]:
        """Each layer's time, and the engine's as a graph without wtk's kernels. Once, and after all else."""
        stream, context = self.stream, self._contexts[size]

        def enqueue() -> None:
            self._check(context.execute_async_v3(stream.handle), "run the engine")

        with stream:
            alone = self.record(enqueue)
            engine_ms = statistics.median(stream.time_ms(alone) for _ in range(15))

            def behind_other_work() -> None:
                # Or the GPU would wait for each launch, and a short layer would be timed with that wait.
                for _ in range(math.ceil(_ENQUEUE_MS / engine_ms)):
                    alone()
                enqueue()
                stream.wait()

            return profile_layers(self._library.module, self._engine, context, behind_other_work), engine_ms

    def _check(self, succeeded: bool, doing: str) -> None:
        if not succeeded:
            raise WtkError(f"TensorRT could not {doing}: {self._library.explain()}")

    def release(self) -> None:
        # In this order: contexts need their config and engine, and the engine needs its runtime.
        self._contexts.clear()
        del self._factory, self._engine, self._runtime
