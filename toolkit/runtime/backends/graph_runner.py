"""The half that the GPU backends share: buffers, upload, replay and download."""

import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from toolkit.errors import WtkError
from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.backends.interface import IN_FLIGHT, Backend, Batch, Outputs, Pending, Thresholds
from toolkit.runtime.gpu.buffers import Binding, Buffers
from toolkit.runtime.gpu.cuda import CudaError, call
from toolkit.runtime.gpu.nms import NmsKernels
from toolkit.runtime.gpu.resizing import Resizer, room_bytes
from toolkit.runtime.gpu.uploading import Uploader
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.runtime.nms import Final, rule_of
from toolkit.runtime.tasks import task_of
from toolkit.system.progress import Progress

Launch = Callable[[], None]  # enqueues one run on the runner's stream

_PAUSES_S = [0.002 * 1.15**turn for turn in range(30)]  # under a second in all


@dataclass(frozen=True)
class _Results:
    """Where one batch's outputs arrive on the host."""

    buffers: Buffers
    final: Final | None  # the kernels write into it


_Spare = tuple[int, _Results, tuple[object, object]]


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
            self._resizer = self._nms = self._resident = None
            try:
                self._resizer = Resizer(stream, canvas, self._uploader) if canvas else None
                if canvas and (rule := rule_of(manifest.head, manifest.nms_iou, manifest.agnostic)):
                    self._nms = NmsKernels(stream, rule, variant.outputs, max(canvas.size), self._sizes[-1])
                self._resident = task.resident(stream, variant)
            except CudaError as error:
                self.notes.append(
                    f"Images are resized on the CPU, and NMS runs there, which is slower: {error}. "
                    "Run wtk doctor."
                )
            finally:
                stream.on_close(self._uploader.close)
            self._results = self._allocate_results()
            self._output, self._threshold = self._results.buffers, 1.0
            self._order(self._results, ())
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
        if self._nms:
            self._nms.enqueue(targets, handle)

    def record(self, enqueue: Launch, capture: Callable[[Launch], Launch] | None = None) -> Launch:
        """`enqueue` as a CUDA graph.

        Another thread's device-wide wait spoils a capture, so it is tried again.
        """
        for pause_s in _PAUSES_S:
            with suppress(WtkError, RuntimeError):
                return (capture or self.stream.capture)(enqueue)
            time.sleep(pause_s)
        return (capture or self.stream.capture)(enqueue)

    def run(self, batch: Batch, thresholds: Thresholds = ()) -> Outputs | Final:
        size = self._padded[len(batch)]
        with self.stream:
            try:
                self._upload(batch, self._input.device, self.stream.handle)
                return self._launch(size, thresholds, self._results)
            finally:
                self.stream.wait()

    def submit(self, batch: Batch, thresholds: Thresholds, spins: bool = False) -> Pending:
        """The upload overlaps the batch before, and nothing waits for the result."""
        size, stream = self._padded[len(batch)], self.stream
        with stream:
            landing, results, events = held = self._spare.pop() if self._spare else self._allocate()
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
            arrays = self._launch(size, thresholds, results)
            call("cuEventRecord", done, stream.handle)

        def outputs() -> Outputs | Final:
            with stream:
                call("cuEventSynchronize", done)
            return arrays

        return Pending(outputs, lambda: self._spare.append(held))

    def _launch(self, size: int, thresholds: Thresholds, results: _Results) -> Outputs | Final:
        self._order(results, thresholds)
        self.launches[size]()
        arrays, final = results.buffers.download(self._output.device, size), results.final
        return Final(final.counts, final.passed, [*final.arrays, *arrays]) if final else arrays

    def _order(self, results: _Results, thresholds: Thresholds) -> None:
        if self._nms and results.final:
            self._nms.order(results.final, thresholds)
            self._threshold = thresholds[0] if thresholds else self._threshold

    def _allocate(self) -> _Spare:
        stream = self.stream
        events = stream.event(sleeps=True), stream.event()
        return stream.device_memory(self._staged.nbytes), self._allocate_results(), events

    def _allocate_results(self) -> _Results:
        nms, outputs = self._nms, self.variant.outputs
        buffers = Buffers(self.stream, outputs, self._sizes, self._resident, nms.reads if nms else 0)
        return _Results(buffers, nms.allocate() if nms else None)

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
            self._order(self._results, [self._threshold] * size)
            return (
                round(self.stream.time_ms(self.launches[self._padded[size]]), 4) if self.has_graphs else None
            )

    def close(self) -> None:
        self.stream.drain()
        with self.stream:
            self.launches.clear()
            self.release()
        self.workspace.leave()
