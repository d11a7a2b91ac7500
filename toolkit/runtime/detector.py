"""The object that `toolkit.load` returns."""

import functools
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from itertools import chain, islice
from typing import Any, Literal, Self, SupportsIndex

import numpy as np
from PIL import Image

from toolkit.errors import BadInput, Overloaded, Unavailable
from toolkit.images.admission import MAX_PIXELS, Admission
from toolkit.images.decoding import Encoded
from toolkit.package.literals import BackendName, Device, Precision
from toolkit.package.manifest import Manifest
from toolkit.runtime.backends.interface import Batch
from toolkit.runtime.backends.variants import Backends
from toolkit.runtime.batcher import Batcher, Unpack
from toolkit.runtime.conveyor import Conveyor, Source
from toolkit.runtime.detections import Detections, Selection
from toolkit.runtime.frame import Frame, Frames, Input, as_frames, is_one
from toolkit.runtime.gpu.jpeg import DECODERS, JpegDecoder
from toolkit.runtime.grouping import by_size
from toolkit.runtime.limits import Limits
from toolkit.runtime.preparing import Prepared, Preparer
from toolkit.runtime.requests import MAX_QUEUE, Request, RequestQueue
from toolkit.runtime.stats import Counts, Stats
from toolkit.runtime.streaming import Results, Started, for_another_thread
from toolkit.runtime.tasks import task_of
from toolkit.runtime.turns import CLOSED, Turns
from toolkit.system.threads import MAX_WORKERS, default_workers

Classes = Iterable[int | str] | int | str | None


class Detector:
    """Call it with a list of images. Get one from `toolkit.load`."""

    def __init__(
        self,
        runner: Backends,
        manifest: Manifest,
        *,
        backend: BackendName,
        precision: Precision,
        device: Device,
        max_batch: int,
        decoder: JpegDecoder | None = None,
        max_queue: int = MAX_QUEUE,
        max_pixels: int = MAX_PIXELS,
        notes: Sequence[str] = (),
        counts: Counts | None = None,
    ) -> None:
        self.backend = backend
        self.precision = precision
        self.device = device
        self.max_batch = max_batch
        self.labels = manifest.labels
        self.sizes = manifest.sizes  # the height and the width of each input size
        self._notes, self._limits = (*runner.notes, *notes), Limits(manifest)
        self.decode: Literal["cpu", "gpu"] = "gpu" if decoder else "cpu"  # where JPEG files are decoded
        self._turns = Turns(runner, decoder.close if decoder else tuple)
        self._manifest, self._input_axes = manifest, len(manifest.variants[0].input.shape)
        admission = Admission.shared(max_pixels)
        self._as_frames = functools.partial(as_frames, admission=admission)
        self._preparer = Preparer(manifest, runner.resizes, decoder, admission)
        self._task = task = task_of(manifest.head)
        self._select = functools.partial(task.select, manifest)
        self._counts = counts or Counts()
        unpack = functools.partial(task.unpack, manifest, self._limits)
        self._unpack = _counting(unpack, self._counts)
        self._queue = RequestQueue(self._preparer.variants, max_batch, max_queue, self._counts)
        decoders = DECODERS if decoder else default_workers()
        self._batcher = Batcher(self._turns, self._preparer, self._unpack, self._queue, decoders)

    @property
    def notes(self) -> tuple[str, ...]:
        """Where it runs less well than it could, and each limit that has cost boxes so far."""
        return *self._notes, *self._limits.said.values()

    def stats(self) -> Stats:
        """The batches and images of every call, `stream` and `submit` since `load`."""
        return self._counts.stats(self._queue.waiting)

    def __call__(
        self,
        images: Iterable[Input] | Input,
        threshold: float = 0.5,
        *,
        bgr: bool = False,
        classes: Classes = None,
    ) -> list[Detections]:
        """One `Detections` for each image, in that image's pixels.

        bgr: arrays and tensors are in OpenCV's order of colours. Files and `Frame`s are not affected.
        classes: the names or numbers of the labels to keep.

        A package exported with `--head raw` gives a dict of the model's outputs for each instead.
        """
        selection, preparer = self._select(threshold, classes), self._preparer
        (many, is_held), step = self._as_many(images), self.max_batch
        results: list[Detections] = []
        whole = isinstance(many, np.ndarray) and not bgr and preparer.whole.get((many.dtype, many.shape[1:]))
        if whole and isinstance(many, np.ndarray):
            # Whole, so that one copy uploads it.
            for start in range(0, len(many), step):
                batch = many[start : start + step]
                results += self._run(batch, [whole[0]] * len(batch), whole[1], selection)
            return results
        # A batch at a time, so that a long list of paths is never all in memory.
        remaining = self._as_frames(many, bgr, is_held)
        prepared = map(self._prepare, iter(lambda: list(islice(remaining, step)), []))
        if preparer.variants > 1:
            return self._run_mixed(chain.from_iterable(prepared), selection)
        for each in prepared:
            inputs, placements, _ = zip(*each, strict=True)
            results += self._run(inputs, placements, 0, selection)
        return results

    def submit(
        self, image: Input, threshold: float = 0.5, *, bgr: bool = False, classes: Classes = None
    ) -> Future[Detections]:
        """Queue one image, to run in a batch with whatever else is waiting when the GPU comes free.

        Bad input fails through the future. This raises `Overloaded` if the queue is full.
        Leave an array or a tensor unchanged until its future is done.
        """
        self._refuse_closed()
        try:
            selection, (many, is_held) = self._select(threshold, classes), self._as_many(image)
            frames = _raising(list(self._as_frames(many, bgr, True))) if is_held else []
            if len(frames) != 1:
                raise BadInput(
                    "submit takes one image. Submit each by itself, or call the detector with a list."
                )
        except (ValueError, TypeError) as error:
            self._counts.add_failed(1)
            failed: Future[Detections] = Future()
            failed.set_exception(
                error if isinstance(error, BadInput) else BadInput(f"A bad option: {error}.")
            )
            return failed
        if not self._batcher.start():
            self._refuse_closed()
            raise Unavailable("submit needs threads, and none can be started. Call the detector instead.")
        request = Request(self._queue, selection, self._preparer.at_once(frames[0]) or frames[0])
        request.bytes = _bytes_kept(image, frames[0])
        try:
            self._queue.put([request], is_bounded=True)
        except Overloaded:
            self._counts.add_refused()
            raise
        return request

    def stream(
        self,
        images: Iterable[Input] | Input,
        threshold: float = 0.5,
        *,
        workers: int | None = None,
        batch: int | None = None,
        prefetch: bool = True,
        bgr: bool = False,
        classes: Classes = None,
    ) -> Results:
        """Yield each image's result in order, while `workers` threads decode a few batches ahead.

        An image that cannot be read is logged, and gives `Detections` with no boxes and an `error`.
        An iterator is read on another thread, and what it has given never waits for a batch to fill.
        With `prefetch=False` it is read on this thread, as one over sqlite3 or `itertools.tee` must be.
        """
        start = functools.partial(self._start, selection=self._select(threshold, classes))
        workers = default_workers() if workers is None else whole_number("workers", workers, MAX_WORKERS)
        batch = self.max_batch if batch is None else whole_number("batch", batch, self.max_batch)
        self._turns.refuse_fork()
        many, is_held = self._as_many(images)
        source: Source = "held" if is_held else "free" if prefetch else "bound"
        if isinstance(many, Frames):  # each has memory of its own, and needs no copy
            many, is_held = many.for_stream(), True
        frames = self._as_frames(many, bgr, is_held)
        frames = for_another_thread(frames) if source == "free" else frames
        conveyor = Conveyor(frames, self._preparer, workers, batch, source)
        return Results(conveyor, start, self._task.nothing(self._manifest), self._counts)

    def _as_many(self, images: Any) -> tuple[Iterable[Input], bool]:
        """With whether the caller holds them all."""
        if isinstance(images, list | tuple):
            return images, True
        if isinstance(images, np.ndarray):
            return images if images.ndim > self._input_axes else [images], True
        return ([images], True) if is_one(images) else (images, False)

    def _prepare(self, inputs: Sequence[Frame | BadInput]) -> list[Prepared]:
        try:
            frames = _raising(inputs)
            ready = [each for frame in frames if (each := self._preparer.at_once(frame))]
            if len(ready) == len(frames):
                return ready
            self._turns.refuse_fork()
            return _raising(self._preparer(frames))
        except BadInput:
            self._counts.add_failed(len(inputs))
            raise

    def _run(
        self, inputs: Batch, placements: Sequence[Any], variant: int, selection: Selection
    ) -> list[Detections]:
        queue, batcher = self._queue, self._batcher
        self._refuse_closed()
        is_shared = self._turns.is_busy or queue.running or (queue.unsettled and queue.waiting)
        if is_shared and len(inputs) < self.max_batch and batcher.can_be_awaited() and batcher.start():
            pairs = zip(inputs, placements, strict=True)
            requests = [
                Request(queue, selection, (pixels, placement, variant)) for pixels, placement in pairs
            ]
            queue.put(requests, is_bounded=False)  # each caller waits, so the threads are the bound
            return [request.result() for request in requests]
        with self._turns as runner:
            try:
                outputs = runner.at(variant).run(inputs, [selection.threshold] * len(inputs))
                return self._unpack(outputs, placements, [selection] * len(inputs))
            except Exception:
                self._counts.add_failed(len(inputs))
                raise

    def _refuse_closed(self) -> None:
        """The backend stays open a little longer than this, for the requests that are in flight."""
        self._turns.refuse_fork()
        if self._batcher.is_closed:
            raise BadInput(CLOSED)

    def _run_mixed(self, prepared: Iterable[Prepared], selection: Selection) -> list[Detections]:
        results: dict[int, Detections] = {}
        for places, inputs, placements, variant in by_size(prepared, self.max_batch):
            results.update(zip(places, self._run(inputs, placements, variant, selection), strict=True))
        return [results[place] for place in range(len(results))]

    def _start(self, prepared: Sequence[Prepared], selection: Selection) -> Started:
        self._refuse_closed()
        with self._turns as runner:
            running = [
                (places, placements, runner.at(variant).submit(inputs, [selection.threshold] * len(inputs)))
                for places, inputs, placements, variant in by_size(prepared, self.max_batch)
            ]

        def finish() -> list[Detections]:
            results: dict[int, Detections] = {}
            with self._turns:  # closing frees the outputs' memory
                for places, placements, pending in running:
                    found = self._unpack(pending.outputs(), placements, [selection] * len(places))
                    results.update(zip(places, found, strict=True))
            return [results[place] for place in range(len(results))]

        return Started(finish, lambda: [pending.release() for *_, pending in running])

    def close(self) -> None:
        """Finish the requests that were submitted, and free the GPU's memory. Results stay valid."""
        self._batcher.close(finish=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._batcher.close(finish=not any(exception[:1]))

    def __del__(self) -> None:
        if hasattr(self, "_batcher"):
            self.close()

    def __repr__(self) -> str:
        return f"<Detector {self.backend} {self.precision} on {self.device}, max_batch={self.max_batch}>"


def _counting(unpack: Unpack, counts: Counts) -> Unpack:
    """Every batch ends by being unpacked, whichever way it came."""

    def counted(outputs: Any, placements: Sequence[Any], selections: Sequence[Selection]) -> list[Detections]:
        results = unpack(outputs, placements, selections)
        counts.add_batch(len(results))
        return results

    return counted


def _bytes_kept(given: Input, frame: Frame) -> int:
    """Of a file, or of a PIL image's pixels. An array or a tensor is in the caller's own memory."""
    if isinstance(frame.content, Encoded):
        return len(frame.content.content)
    return 3 * given.width * given.height if isinstance(given, Image.Image) else 0


def _raising(outcomes: Sequence[Any]) -> Any:
    for outcome in outcomes:
        if isinstance(outcome, BadInput):
            raise outcome
    return outcomes


def whole_number(name: str, value: SupportsIndex, most: int) -> int:
    if not (isinstance(value, SupportsIndex) and 1 <= int(value) <= most):
        raise BadInput(f"{name} is {value!r}. Use a whole number from 1 to {most}.")
    return int(value)
