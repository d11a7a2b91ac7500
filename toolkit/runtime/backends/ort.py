"""ONNX Runtime: on the GPU, IOBinding and a CUDA graph for each batch size."""

import functools
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort

from toolkit.errors import WtkError, summarise
from toolkit.package.manifest import Manifest
from toolkit.runtime.backends.interface import Batch, Pending
from toolkit.runtime.backends.ort_session import cpu_operators, cuda_session
from toolkit.runtime.gpu.buffers import Buffers
from toolkit.runtime.gpu.cuda import Stream
from toolkit.system.progress import Progress

# Fastest first. Channels-last suits tensor cores, but can add copies that rule out graphs.
_ATTEMPTS = (
    {"enable_cuda_graph": "1", "prefer_nhwc": "1"},
    {"enable_cuda_graph": "1"},
    {"enable_cuda_graph": "0"},
)


class OrtSessionBackend:
    """`session.run` on NumPy arrays: all that the CPU needs, and the GPU's tutorial way."""

    def __init__(self, session: Any, manifest: Manifest) -> None:
        self.notes: list[str] = []
        self._session = session
        self._input = manifest.input.name
        self._outputs = [output.name for output in manifest.outputs]

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        pass

    def run(self, batch: Batch) -> Sequence[np.ndarray]:
        return self._session.run(self._outputs, {self._input: np.asarray(batch)})

    def device_ms(self, size: int) -> float | None:
        return None

    def cpu_operators(self) -> dict[str, int]:
        return dict(cpu_operators(self._session).most_common())

    def close(self) -> None:
        del self._session


class _Thread:
    """Runs calls on one thread. An executor would refuse them once the program's main thread has returned."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future, Callable[[], Any]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="wtk-ort", daemon=True).start()

    def _serve(self) -> None:
        while job := self._jobs.get():
            try:
                job[0].set_result(job[1]())
            except BaseException as error:
                job[0].set_exception(error)
            del job  # it holds the session

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        outcome: Future = Future()
        self._jobs.put((outcome, functools.partial(function, *arguments)))
        try:
            return outcome.result()
        finally:
            outcome.exception()  # after Ctrl-C, the buffers must not be freed under a running call

    def stop(self) -> None:
        self._jobs.put(None)


class OrtCudaBackend:
    def __init__(self, model: Path, manifest: Manifest) -> None:
        self.notes: list[str] = []
        self._model, self._manifest = model, manifest
        self._stream = Stream()
        # ONNX Runtime keeps its graphs by thread: a call from a new thread would stall to capture again.
        self._thread = _Thread()
        self._launch: dict[int, Callable[[], None]] = {}
        self._attempts = list(_ATTEMPTS)
        self._thread.call(self._open)

    @property
    def _graphs(self) -> bool:
        return self._attempts[0]["enable_cuda_graph"] == "1"

    def _open(self) -> None:
        stream = str(self._stream.handle)
        try:
            self._session = cuda_session(self._model, user_compute_stream=stream, **self._attempts[0])
        except WtkError:
            raise
        except Exception as error:
            self._step_down(error)

    def _step_down(self, error: Exception) -> None:
        if not self._graphs:
            raise error
        self._attempts.pop(0)
        self._launch.clear()
        self._open()
        if not self._graphs and not any("CUDA graphs" in note for note in self.notes):
            counts = cpu_operators(self._session).most_common()
            on_cpu = ", ".join(f"{count} {name}" for name, count in counts)
            refused = on_cpu and "partitioned" in str(error)
            cause = f"it leaves nodes on the CPU ({on_cpu})" if refused else summarise(error)
            self.notes.append(f"ONNX Runtime runs without CUDA graphs: {cause}.")

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        with self._stream:
            self._buffers = Buffers(self._stream, self._manifest, sizes)
            self.resizes = self._buffers.resizes
            self.notes += self._buffers.notes
        while True:
            try:
                return self._thread.call(self._prepare, sizes, progress)
            except Exception as error:
                self._thread.call(self._step_down, error)

    def _prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        # Largest first, so that the memory arena grows once.
        for done, size in enumerate(sorted(sizes, reverse=True)):
            progress(f"preparing batch {size}", done / len(sizes))
            binding = self._session.io_binding()
            slots = [(binding.bind_input, self._buffers.input(size))]
            slots += [(binding.bind_output, slot) for slot in self._buffers.outputs(size)]
            for bind, slot in slots:
                bind(slot.name, "cuda", 0, slot.host.dtype.type, slot.host.shape, slot.address)
            options = ort.RunOptions()
            options.add_run_config_entry("disable_synchronize_execution_providers", "1")
            if self._graphs:
                options.add_run_config_entry("gpu_graph_id", str(size))
            self._launch[size] = functools.partial(self._session.run_with_iobinding, binding, options)
            with self._stream:
                self._launch[size]()
                self._stream.wait()

    def run(self, batch: Batch) -> Sequence[np.ndarray]:
        size = len(batch)
        return self._thread.call(self._buffers.round_trip, batch, size, self._launch[size])

    def submit(self, batch: Batch) -> Pending:
        return self._thread.call(self._buffers.submit, batch, len(batch), self._launch[len(batch)])

    def device_ms(self, size: int) -> float | None:
        def timed() -> float:
            with self._stream:
                return self._stream.time_ms(self._launch[size])

        return self._thread.call(timed) if self._graphs else None

    def cpu_operators(self) -> dict[str, int]:
        return dict(cpu_operators(self._session).most_common())

    def close(self) -> None:
        self._stream.drain()
        # The session goes before the stream that it runs on.
        self._launch.clear()
        del self._session
        self._thread.stop()
        self._stream.close()
