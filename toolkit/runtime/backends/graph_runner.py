"""The half that the GPU backends share: buffers, upload, replay and download."""

import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from toolkit.errors import WtkError
from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.backends.interface import IN_FLIGHT, Backend, Batch, Outputs, Pending
from toolkit.runtime.gpu.buffers import Binding, Buffers
from toolkit.runtime.gpu.cuda import CudaError, call
from toolkit.runtime.gpu.nms import NmsFinisher, needs_finishing
from toolkit.runtime.gpu.resizing import Resizer, room_bytes
from toolkit.runtime.gpu.uploading import Uploader
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.runtime.tasks import task_of
from toolkit.system.progress import Progress

Launch = Callable[[], None]  # enqueues one run on the runner's stream
_Spare = tuple[int, Buffers, tuple[object, object]]

_PAUSES_S = [0.002 * 1.15**turn for turn in range(30)]  # under a second in all


class GraphRunner(Backend):
    has_graphs = True  # False once the model has refused to be captured

    def __init__(self, manifest: Manifest, variant: Variant, workspace: Workspace) -> None:
        super().__init__()
        self.manifest, self.variant = manifest, variant
        self.workspace, self.stream = workspace, workspace.join()
        self.launches: dict[int, Launch] = {}
        # For batches in flight: an input on the device, outputs on the host, and events for their arrival.
        self._spare: list[_Spare] = []

    @contextmanager
    def opening(self) -> Iterator[None]:
        """For loading the model. A failure must not keep the other sizes' memory from being freed."""
        try:
            with self.stream:
                yield
        except BaseException:
            self.workspace.leave()
            raise

    @abstractmethod
    def capture(self, source: Binding, targets: Sequence[Binding]) -> Launch:
        """Record one run from `source` to `targets`, at their batch size, and then `finish`."""

    @abstractmethod
    def release(self) -> None:
        """Free the library's objects. The stream is idle, and still exists."""

    def sizes_to_capture(self, sizes: Sequence[int]) -> Sequence[int]:
        """In ascending order. Any other size runs padded to the next of these."""
        return sorted(sizes)

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        stream, manifest, captured = self.stream, self.manifest, self.sizes_to_capture(sizes)
        self._padded = {size: captured[bisect_left(captured, size)] for size in sizes}
        self._sizes = sorted(set(self._padded.values()))
        task, variant = task_of(manifest.head), self.variant
        canvas = variant.canvas if task.has_boxes else None
        with stream:
            self._input = Buffers(stream, [variant.input], self._sizes)
            self._staged, self._uploads = self._input.bindings[self._sizes[-1]][0].host, stream.sibling()
            self._uploader = Uploader(stream, self._staged, room_bytes(canvas) if canvas else 0)
            self._resizer = self._finisher = self._resident = None
            try:
                self._resizer = Resizer(stream, canvas, self._uploader) if canvas else None
                if needs_finishing(manifest, variant):
                    self._finisher = NmsFinisher(stream, manifest.nms_iou or 0)
                self._resident = task.resident(stream, variant)
            except CudaError as error:
                self.notes.append(
                    f"Images are resized on the CPU, and NMS is finished there, which is slower: {error}. "
                    "Run wtk doctor."
                )
            finally:
                stream.on_close(self._uploader.close)
            self._output = Buffers(stream, variant.outputs, self._sizes, self._resident)
            self.resizes = self._resizer is not None
            self._spare = [self._allocate() for _ in range(IN_FLIGHT)]
            stream.wait()
            self.capture_all(progress)

    def capture_all(self, progress: Progress) -> None:
        # Largest first, so that the library's memory grows once and the smaller sizes fit in it.
        for done, size in enumerate(reversed(self._sizes)):
            progress(f"capturing batch {size}", done / len(self._sizes))
            self.launches[size] = self.capture(self._input.bindings[size][0], self._output.bindings[size])

    def finish(self, targets: Sequence[Binding], handle: int) -> None:
        """Enqueue what follows the model in every run."""
        if self._finisher:
            self._finisher.enqueue(targets, handle)

    def record(self, enqueue: Launch, capture: Callable[[Launch], Launch] | None = None) -> Launch:
        """`enqueue` as a CUDA graph.

        Another thread's device-wide wait spoils a capture, so it is tried again.
        """
        for pause_s in _PAUSES_S:
            with suppress(WtkError, RuntimeError):
                return (capture or self.stream.capture)(enqueue)
            time.sleep(pause_s)
        return (capture or self.stream.capture)(enqueue)

    def run(self, batch: Batch) -> Outputs:
        size = self._padded[len(batch)]
        with self.stream:
            try:
                self._upload(batch, self._input.device, self.stream.handle)
                self.launches[size]()
                return self._output.download(self._output.device, size)
            finally:
                self.stream.wait()

    def submit(self, batch: Batch, spins: bool = False) -> Pending:
        """The upload overlaps the batch before, and nothing waits for the result."""
        size, stream = self._padded[len(batch)], self.stream
        with stream:
            landing, buffers, events = held = self._spare.pop() if self._spare else self._allocate()
            done = events[spins]
            try:
                self._upload(batch, landing, self._uploads)
            except BaseException:
                self._spare.append(held)
                raise
            finally:
                call("cuStreamSynchronize", self._uploads)
            # A graph's addresses are fixed, and this copy takes microseconds.
            filled = len(batch) * self._staged[0].nbytes
            call("cuMemcpyDtoDAsync", self._input.device, landing, filled, stream.handle)
            self.launches[size]()
            arrays = buffers.download(self._output.device, size)
            call("cuEventRecord", done, stream.handle)

        def outputs() -> Outputs:
            with stream:
                call("cuEventSynchronize", done)
            return arrays

        return Pending(outputs, lambda: self._spare.append(held))

    def _allocate(self) -> _Spare:
        stream, outputs = self.stream, self.variant.outputs
        return (
            stream.device_memory(self._staged.nbytes),
            Buffers(stream, outputs, self._sizes, self._resident),
            (stream.event(sleeps=True), stream.event()),
        )

    def _upload(self, batch: Batch, address: int, handle: int) -> None:
        sender = self._uploader if self._resizer is None or self._is_laid_out(batch) else self._resizer
        sender.send(batch, address, handle)

    def _is_laid_out(self, batch: Batch) -> bool:
        shape = self.variant.input.shape
        if isinstance(batch, np.ndarray) and batch.flags.c_contiguous:
            return batch.shape[1:] == shape
        return all(
            isinstance(each, np.ndarray) and each.shape == shape and each.flags.c_contiguous for each in batch
        )

    def device_ms(self, size: int) -> float | None:
        with self.stream:
            return (
                round(self.stream.time_ms(self.launches[self._padded[size]]), 4) if self.has_graphs else None
            )

    def close(self) -> None:
        self.stream.drain()
        with self.stream:
            self.launches.clear()
            self.release()
        self.workspace.leave()
