"""ONNX Runtime: on the GPU, IOBinding and a CUDA graph for each batch size."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from toolkit.errors import WtkError, summarise
from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.backends.graph_runner import GraphRunner, Launch
from toolkit.runtime.backends.interface import PLAIN, Backend, Batch, Order, Outputs
from toolkit.runtime.backends.ort_session import cpu_operators, cuda_session
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.system.progress import Progress

# Fastest first. Channels-last suits tensor cores, but can add copies that rule out graphs.
# enable_cuda_graph makes ONNX Runtime refuse a model that a capture would get wrong.
_ATTEMPTS = (
    {"enable_cuda_graph": "1", "prefer_nhwc": "1"},
    {"enable_cuda_graph": "1"},
    {"enable_cuda_graph": "0"},
)


class OrtSessionBackend(Backend):
    """`session.run` on NumPy arrays: all that the CPU needs, and what tutorials do on a GPU."""

    def __init__(self, session: ort.InferenceSession, variant: Variant) -> None:
        super().__init__()
        self._session, self._input, self._fixed_batch = session, variant.input.name, variant.fixed_batch
        self._outputs = [output.name for output in variant.outputs]

    def run(self, batch: Batch, order: Order = PLAIN) -> Outputs:
        if self._fixed_batch:
            batch = [*batch, *[batch[0]] * (self._fixed_batch - len(batch))]
        return self._session.run(self._outputs, {self._input: np.asarray(batch)})

    def cpu_operators(self) -> dict[str, int]:
        return cpu_operators(self._session)

    def close(self) -> None:
        del self._session


class OrtCudaBackend(GraphRunner):
    def __init__(
        self,
        model: Path,
        manifest: Manifest,
        variant: Variant,
        workspace: Workspace,
        attempts: Sequence[dict[str, str]] = _ATTEMPTS,
    ) -> None:
        super().__init__(manifest, variant, workspace)
        self._model, self._attempts = model, list(attempts)
        with self.opening():
            self._open()

    def twin(self, workspace: Workspace) -> "OrtCudaBackend":
        """A session of its own, since a session's graphs share its memory."""
        return OrtCudaBackend(self._model, self.manifest, self.variant, workspace, self._attempts[:1])

    def _open(self) -> None:
        self.has_graphs, stream = self._attempts[0]["enable_cuda_graph"] == "1", str(self.stream.handle)
        try:
            where = {"device_id": str(self.stream.gpu), "user_compute_stream": stream}
            self._session = cuda_session(self._model, **where, **self._attempts[0])
        except WtkError:
            raise
        except Exception as error:
            self._step_down(error)

    def _step_down(self, error: Exception) -> None:
        if len(self._attempts) == 1:
            raise error
        self._attempts.pop(0)
        self.launches.clear()
        self._open()
        if not self.has_graphs and not any("CUDA graphs" in note for note in self.notes):
            on_cpu = ", ".join(f"{count} {name}" for name, count in self.cpu_operators().items())
            refused = on_cpu and "partitioned" in str(error)
            cause = f"it leaves nodes on the CPU ({on_cpu})" if refused else summarise(error)
            self.notes.append(f"ONNX Runtime runs without CUDA graphs: {cause}.")

    def capture_all(self, progress: Progress) -> None:
        while True:
            try:
                return super().capture_all(progress)
            except Exception as error:
                self._step_down(error)

    def capture(self, source: Binding, targets: Sequence[Binding]) -> Launch:
        io = self._session.io_binding()
        for bind, each in [(io.bind_input, source), *((io.bind_output, target) for target in targets)]:
            bind(each.name, "cuda", self.stream.gpu, each.host.dtype.type, each.host.shape, each.address)
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        # Its own capture is in CUDA's global mode, which breaks other threads' calls, and is kept by thread.
        options.add_run_config_entry("gpu_graph_id", "-1")

        def enqueue() -> None:
            self._session.run_with_iobinding(io, options)
            self.finish(targets, self.stream.handle)

        for _ in range(3):  # the first run plans its memory, and the second allocates it
            enqueue()
        self.stream.wait()
        return self.record(enqueue) if self.has_graphs else enqueue

    def cpu_operators(self) -> dict[str, int]:
        return cpu_operators(self._session)

    def release(self) -> None:
        del self._session
