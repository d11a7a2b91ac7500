"""ONNX Runtime: on the GPU, IOBinding and a CUDA graph for each batch size."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

import numpy as np
import onnxruntime as ort

from toolkit.errors import WtkError, summarise
from toolkit.package.manifest import Manifest
from toolkit.runtime.backends.graph_runner import GraphRunner, Launch
from toolkit.runtime.backends.interface import Backend, Batch, Outputs
from toolkit.runtime.backends.ort_session import cpu_operators, cuda_session
from toolkit.runtime.gpu.buffers import Binding
from toolkit.runtime.gpu.cuda import Stream
from toolkit.system.progress import Progress
from toolkit.system.threads import daemons

# Fastest first. Channels-last suits tensor cores, but can add copies that rule out graphs.
_ATTEMPTS = (
    {"enable_cuda_graph": "1", "prefer_nhwc": "1"},
    {"enable_cuda_graph": "1"},
    {"enable_cuda_graph": "0"},
)


T = TypeVar("T")


class OrtSessionBackend(Backend):
    """`session.run` on NumPy arrays: all that the CPU needs, and what tutorials do on a GPU."""

    def __init__(self, session: ort.InferenceSession, manifest: Manifest) -> None:
        super().__init__()
        self._session, self._input = session, manifest.input.name
        self._outputs = [output.name for output in manifest.outputs]

    def run(self, batch: Batch) -> Outputs:
        return self._session.run(self._outputs, {self._input: np.asarray(batch)})

    def cpu_operators(self) -> dict[str, int]:
        return cpu_operators(self._session)

    def close(self) -> None:
        del self._session


class _Thread:
    """Runs calls on one thread. An executor would refuse them once the program's main thread has returned."""

    def __init__(self, stream: Stream) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future, Callable[[], object]] | None] = queue.SimpleQueue()
        [self._thread] = daemons(1, "wtk-ort", self._serve, stream)

    def _serve(self, stream: Stream) -> None:
        with stream:
            while job := self._jobs.get():
                try:
                    job[0].set_result(job[1]())
                except BaseException as error:
                    job[0].set_exception(error)
                del job  # it holds the session

    def call(self, function: Callable[..., T], *arguments: object) -> T:
        if threading.current_thread() is self._thread:
            return function(*arguments)
        outcome: Future[T] = Future()
        self._jobs.put((outcome, functools.partial(function, *arguments)))
        try:
            return outcome.result()
        finally:
            outcome.exception()  # after Ctrl-C, the buffers must not be freed under a running call

    def stop(self) -> None:
        self._jobs.put(None)


class OrtCudaBackend(GraphRunner):
    def __init__(self, model: Path, manifest: Manifest) -> None:
        super().__init__(manifest)
        # ONNX Runtime keeps its graphs by thread: a call from a new thread would stall to capture again.
        self._model, self._thread, self._attempts = model, _Thread(self.stream), list(_ATTEMPTS)
        self._thread.call(self._open)

    def _open(self) -> None:
        self.has_graphs, stream = self._attempts[0]["enable_cuda_graph"] == "1", str(self.stream.handle)
        try:
            self._session = cuda_session(self._model, user_compute_stream=stream, **self._attempts[0])
        except WtkError:
            raise
        except Exception as error:
            self._step_down(error)

    def _step_down(self, error: Exception) -> None:
        if not self.has_graphs:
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
                return self._thread.call(super().capture_all, progress)
            except Exception as error:
                self._thread.call(self._step_down, error)

    def capture(self, source: Binding, targets: Sequence[Binding]) -> Launch:
        io = self._session.io_binding()
        for bind, each in [(io.bind_input, source), *((io.bind_output, target) for target in targets)]:
            bind(each.name, "cuda", 0, each.host.dtype.type, each.host.shape, each.address)
        options = ort.RunOptions()
        options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        if self.has_graphs:
            options.add_run_config_entry("gpu_graph_id", str(len(source.host)))
        launch = functools.partial(self._thread.call, self._session.run_with_iobinding, io, options)
        launch()
        self.stream.wait()
        return launch

    def device_ms(self, size: int) -> float | None:
        return self._thread.call(super().device_ms, size)  # or waking the thread would be timed too

    def cpu_operators(self) -> dict[str, int]:
        return cpu_operators(self._session)

    def release(self) -> None:
        del self._session
        self._thread.stop()
