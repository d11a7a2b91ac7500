"""The half that the GPU backends share: buffers, upload, replay and download."""

import time
from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np

from toolkit.errors import WtkError
from toolkit.package.manifest import Manifest, Variant
from toolkit.runtime.backends.interface import PLAIN, Backend, Batch, Order, Outputs
from toolkit.runtime.gpu.buffers import Binding, Buffers
from toolkit.runtime.gpu.calls import Calls, driver
from toolkit.runtime.gpu.cuda import CudaError, CudaGraph
from toolkit.runtime.gpu.nms import NmsKernels
from toolkit.runtime.gpu.resizing import Resizer, room_bytes
from toolkit.runtime.gpu.uploading import Uploader
from toolkit.runtime.gpu.workspace import Workspace
from toolkit.runtime.nms import Final, rule_in
from toolkit.runtime.tasks import task_of
from toolkit.system.progress import Progress

Launch = Callable[[], None]  # enqueues one run on the runner's stream

_PAUSES_S = [0.002 * 1.15**turn for turn in range(30)]  # under a second in all


class GraphRunner(Backend):
    has_graphs = True  # False once the model has refused to be captured
    twin_steps: Sequence[int] = (1,)  # each twin has so many batch sizes, evenly spaced up to the largest

    def __init__(self, manifest: Manifest, variant: Variant, workspace: Workspace) -> None:
        super().__init__()
        self.manifest, self.variant = manifest, variant
        self.workspace, self.stream = workspace, workspace.join()
        self.launches: dict[int, Launch] = {}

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
        return [self.variant.fixed_batch] if self.variant.fixed_batch else sorted(sizes)

    def prepare(self, sizes: Sequence[int], progress: Progress) -> None:
        stream, manifest, captured = self.stream, self.manifest, self.sizes_to_capture(sizes)
        self._sizes = sorted({_padded(size, captured) for size in sizes})
        self._largest, self._threshold = max(sizes), 1.0
        task, variant = task_of(manifest.head), self.variant
        canvas = variant.canvas if task.has_boxes else None
        with stream:
            self._input = Buffers(stream, [variant.input], self._sizes)
            staged = self._input.bindings[self._sizes[-1]][0].host
            self._uploader = Uploader(stream, staged, room_bytes(canvas) if canvas else 0)
            self._resizer = self._nms = resident = None
            try:
                self._resizer = Resizer(stream, canvas, self._uploader) if canvas else None
                if canvas and (rule := rule_in(manifest)):
                    self._nms = NmsKernels(stream, rule, variant.outputs, max(canvas.size), self._sizes[-1])
                resident = task.resident(stream, variant)
            except CudaError as error:
                self.notes.append(
                    f"Images are resized on the CPU, and NMS runs there, which is slower: {error}. "
                    "Run wtk doctor."
                )
            finally:
                stream.on_close(self._uploader.close)
            self._output = Buffers(
                stream, variant.outputs, self._sizes, resident, self._nms.reads if self._nms else 0
            )
            self.resizes = self._resizer is not None
            self._order_alike(0)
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

    def twin_sizes(self) -> Sequence[Sequence[int]]:
        """Each runs as it does here, so a batch's results do not depend on its stream."""
        # Without graphs, the CPU is the limit.
        return [self._evenly_spaced(steps) for steps in self.twin_steps if self.has_graphs]

    def _evenly_spaced(self, steps: int) -> list[int]:
        chosen = {_padded(self._largest * step // steps, self._sizes) for step in range(1, steps + 1)}
        return [size for size in range(1, self._largest + 1) if _padded(size, self._sizes) in chosen]

    def run(self, batch: Batch, order: Order = PLAIN) -> Outputs | Final:
        """With a CUDA graph, everything up to the end of the wait is one call that gives up the GIL."""
        stream, size, calls = self.stream, _padded(len(batch), self._sizes), Calls()
        final = self._nms.order(calls, order.thresholds, order.placements) if self._nms else None
        self._threshold = order.thresholds[0] if order.thresholds else self._threshold
        sender = self._uploader if self._resizer is None or self._is_laid_out(batch) else self._resizer
        sender.send(calls, batch, self._input.device, stream.handle)
        if isinstance(launch := self.launches[size], CudaGraph):
            calls.add(driver("cuGraphLaunch"), launch.executable, stream.handle)
        else:
            self._launch_from_python(calls, launch)
        arrays = self._output.download(calls, size)
        calls.finish(stream, order.spins)
        if final is None:
            return arrays
        return replace(final, arrays=[*final.arrays, *arrays]) if arrays else final

    def _launch_from_python(self, calls: Calls, launch: Launch) -> None:
        try:
            with self.stream:
                calls.run()
                launch()
        except BaseException:
            self.stream.drain()
            raise

    def _order_alike(self, images: int) -> None:
        """For runs outside a call: at the last call's threshold."""
        calls = Calls()
        if self._nms:
            self._nms.order(calls, [self._threshold] * images)
        calls.finish(self.stream)

    def _is_laid_out(self, batch: Batch) -> bool:
        shape = self.variant.input.shape
        if isinstance(batch, np.ndarray) and batch.flags.c_contiguous:
            return batch.shape[1:] == shape
        return all(
            isinstance(each, np.ndarray) and each.shape == shape and each.flags.c_contiguous for each in batch
        )

    def device_ms(self, size: int) -> float | None:
        with self.stream:
            self._order_alike(size)
            launch = self.launches[_padded(size, self._sizes)]
            return round(self.stream.time_ms(launch), 4) if self.has_graphs else None

    def close(self) -> None:
        self.stream.drain()
        with self.stream:
            self.launches.clear()
            self.release()
        self.workspace.leave()


def _padded(size: int, captured: Sequence[int]) -> int:
    return captured[bisect_left(captured, size)]
