"""The object that `toolkit.load` returns."""

import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from numbers import Real
from typing import Any, Literal, Self, SupportsIndex

import numpy as np
from PIL import Image

from toolkit.errors import BadInput, Unavailable
from toolkit.images.admission import MAX_PIXELS, Admission
from toolkit.images.decoding import Encoded
from toolkit.images.tiling import OVERLAP, TileSize, tiling_of
from toolkit.package.devices import check_decode
from toolkit.package.literals import BackendName, Decode, Device, Precision
from toolkit.package.manifest import Manifest
from toolkit.runtime.cameras.watch import VideoSources, Watch, links_of
from toolkit.runtime.detections import Detections
from toolkit.runtime.frame import AnyImage, Frame, Frames, as_frames, encoded, is_one
from toolkit.runtime.gpu.cuda import FIRST_GPU
from toolkit.runtime.gpu.jpeg import JpegDecoder
from toolkit.runtime.job import Job, Options
from toolkit.runtime.limits import Limits
from toolkit.runtime.preparing import Preparer
from toolkit.runtime.scheduling.lane import Lane
from toolkit.runtime.scheduling.queue import MAX_QUEUE
from toolkit.runtime.scheduling.request import DetectionsFuture
from toolkit.runtime.scheduling.scheduler import Scheduler
from toolkit.runtime.scheduling.window import Results, Supply, Window
from toolkit.runtime.stats import Stats
from toolkit.runtime.tasks import task_of
from toolkit.system.threads import MAX_WORKERS, batches, default_workers

Classes = Iterable[int | str] | int | str | None


class Detector:
    """Call it with a list of images. Get one from `toolkit.load`."""

    def __init__(
        self,
        lanes: Sequence[Lane],
        manifest: Manifest,
        *,
        backend: BackendName,
        precision: Precision,
        device: Device,
        max_batch: int,
        gpu: int = FIRST_GPU,
        decoder: JpegDecoder | None = None,
        max_queue: int = MAX_QUEUE,
        max_pixels: int = MAX_PIXELS,
        notes: Sequence[str] = (),
    ) -> None:
        self.backend = backend
        self.precision = precision
        self.device = device if gpu == FIRST_GPU else f"{device}:{gpu}"
        self.max_batch = max_batch
        self.labels = manifest.labels
        self.sizes = manifest.sizes  # the height and the width of each input size
        said = [*(note for lane in lanes for note in lane.backends.notes), *notes]
        self._notes, self._limits = tuple(dict.fromkeys(said)), Limits(manifest)
        self.decode: Literal["cpu", "gpu"] = "gpu" if decoder else "cpu"  # where JPEG files are decoded
        self._manifest, self._input_axes = manifest, len(manifest.variants[0].input.shape)
        admission = Admission.shared(max_pixels)
        self._as_frames = functools.partial(as_frames, admission=admission)
        self._preparer = Preparer(manifest, lanes[0].backends.resizes, decoder, admission, gpu)
        self._gpu = gpu
        self._task = task = task_of(manifest.head)
        unpack, self._workers = functools.partial(task.unpack, manifest, self._limits), default_workers()
        self._scheduler = Scheduler(lanes, self._preparer, unpack, max_batch, max_queue)

    @property
    def notes(self) -> tuple[str, ...]:
        """Where it runs less well than it could, and each limit that has cost boxes so far."""
        return *self._notes, *self._limits.said.values()

    def stats(self) -> Stats:
        """The batches and images of every call, `stream` and `submit` since `load`."""
        return self._scheduler.counts.stats(len(self._scheduler.queue.waiting))

    def __call__(
        self,
        images: Iterable[AnyImage] | AnyImage,
        threshold: float = 0.5,
        *,
        bgr: bool = False,
        classes: Classes = None,
        tile: TileSize = None,
        overlap: float = OVERLAP,
    ) -> list[Detections]:
        """One `Detections` for each image, in that image's pixels.

        bgr: arrays and tensors are in OpenCV's order of colours. Files and `Frame`s are not affected.
        classes: the names or numbers of the labels to keep.
        tile: a side, or `(height, width)`, in the image's pixels. A larger image runs in tiles of that size.
        overlap: the least share of a tile that its neighbour sees too.

        A package exported with `--head raw` gives a dict of the model's outputs for each instead.
        """
        options = self._options(threshold, classes, tile, overlap)
        (many, is_held), scheduler = self._as_many(images), self._scheduler
        if options.tiling:  # its batches are shared out among the lanes, as a stream's are
            scheduler.crew.check()
            pictures = self._as_frames(many, bgr, is_held or isinstance(many, Frames))
            return list(Window(pictures, scheduler, options, "held" if is_held else "bound").results(None))
        if isinstance(many, np.ndarray) and not bgr and (many.dtype, many.shape[1:]) in self._preparer.whole:
            return self._call_stacked(many, options)
        results: dict[int, Detections] = {}
        waiting: dict[int | None, dict[int, Job]] = defaultdict(dict)  # by input size, and then by place

        def run(jobs: dict[int, Job]) -> None:
            results.update(zip(jobs, scheduler.crew.visit(scheduler.call, [*jobs.values()]), strict=True))

        # A batch at a time, so that a long list of paths is never all in memory.
        read = 0
        for frames in batches(
            self._as_frames(many, bgr, is_held or isinstance(many, Frames)), self.max_batch
        ):
            for job in self._prepare(frames, options):
                waiting[job.variant][read] = job
                read += 1
                if len(waiting[job.variant]) == self.max_batch:
                    run(waiting.pop(job.variant))
        for jobs in waiting.values():
            run(jobs)
        return [results[place] for place in range(read)]

    def _options(
        self,
        threshold: float,
        classes: Classes,
        tile: TileSize,
        overlap: float,
        workers: int | None = None,
        is_streamed: bool = False,
    ) -> Options:
        selection, tiling = self._task.select(self._manifest, threshold, classes), tiling_of(tile, overlap)
        if tiling and not self._task.has_boxes:
            raise BadInput("tile needs boxes to merge, and this package has a raw head. Drop it.")
        workers = self._workers if workers is None else whole_number("workers", workers, MAX_WORKERS)
        return Options(selection, self.max_batch, workers, is_streamed, tiling)

    def _call_stacked(self, stack: np.ndarray, options: Options) -> list[Detections]:
        """Each batch goes to the backend whole, so that one copy uploads it."""
        (placement, variant), scheduler = self._preparer.whole[stack.dtype, stack.shape[1:]], self._scheduler
        results = []
        for start in range(0, len(stack), self.max_batch):
            batch = stack[start : start + self.max_batch]
            jobs = [Job(image, options, variant=variant, placement=placement) for image in batch]
            results += scheduler.crew.visit(scheduler.call, jobs, batch)
        return results

    def _prepare(self, frames: Sequence[Frame | BadInput], options: Options) -> list[Job]:
        """On the caller's thread, so that callers decode side by side."""
        try:
            jobs = [Job(frame.content, options) for frame in _raising(frames)]
            if files := [job for job in jobs if not self._preparer.at_once(job)]:
                self._scheduler.crew.visit(self._preparer.in_turn, files)
        except BadInput:
            self._scheduler.counts.add_failed(len(frames))
            raise
        return jobs

    def submit(
        self,
        image: AnyImage,
        threshold: float = 0.5,
        *,
        bgr: bool = False,
        classes: Classes = None,
        tile: TileSize = None,
        overlap: float = OVERLAP,
    ) -> Future[Detections]:
        """Queue one image, to run in a batch with whatever else is waiting when the GPU comes free.

        Bad input fails through the future. This raises `Overloaded` if the queue is full.
        Leave an array or a tensor unchanged until its future is done.
        """
        scheduler = self._scheduler
        scheduler.crew.check()
        request = DetectionsFuture(scheduler)
        try:
            options = self._options(threshold, classes, tile, overlap)
            content = encoded(image) if type(image) is bytes else self._one_image(image, bgr)
        except (ValueError, TypeError) as error:
            scheduler.counts.add_failed(1)
            request.set_exception(
                error if isinstance(error, BadInput) else BadInput(f"A bad option: {error}.")
            )
            return request
        job = Job(content, options, request, bytes=_bytes_kept(image, content))
        self._preparer.at_once(job)
        scheduler.crew.visit(scheduler.offer, job)
        request.job = weakref.ref(job)
        return request

    def _one_image(self, image: AnyImage, bgr: bool) -> object:
        if type(image) is np.ndarray and image.ndim == self._input_axes and not bgr:
            return image
        many, is_held = self._as_many(image)
        frames = _raising(list(self._as_frames(many, bgr, True))) if is_held else []
        if len(frames) != 1:
            raise BadInput("submit takes one image. Submit each by itself, or call the detector with a list.")
        return frames[0].content

    def stream(
        self,
        images: Iterable[AnyImage] | AnyImage,
        threshold: float = 0.5,
        *,
        workers: int | None = None,
        batch: int | None = None,
        prefetch: bool = True,
        bgr: bool = False,
        classes: Classes = None,
        tile: TileSize = None,
        overlap: float = OVERLAP,
    ) -> Results:
        """Yield each image's result in order, while `workers` threads decode a few batches ahead.

        An image that cannot be read is logged, and gives `Detections` with no boxes and an `error`.
        An iterator is read on another thread, and what it has given never waits for a batch to fill.
        With `prefetch=False` it is read on this thread, as one over sqlite3 or `itertools.tee` must be.
        """
        options = self._options(threshold, classes, tile, overlap, workers, is_streamed=True)
        if batch is not None:
            options = options._replace(batch=whole_number("batch", batch, self.max_batch))
        self._scheduler.crew.check()
        many, is_held = self._as_many(images)
        supply: Supply = "held" if is_held else "free" if prefetch else "bound"
        if isinstance(many, Frames):  # each has memory of its own, and needs no copy
            supply = "file" if prefetch and not many.is_live else supply
            many, is_held = many.for_stream(), True
        window = Window(self._as_frames(many, bgr, is_held), self._scheduler, options, supply)
        return Results(window, self._task.nothing(self._manifest), self)

    def watch(
        self,
        sources: VideoSources,
        threshold: float = 0.5,
        *,
        classes: Classes = None,
        fps: float | None = None,
        decode: Decode = "auto",
        timeout: float = 5,
        workers: int | None = None,
        bgr: bool = False,
        tile: TileSize = None,
        overlap: float = OVERLAP,
    ) -> Watch:
        """Yield `(frame, found)` for cameras and video files together, each source's in order.

        sources: a dict or a list of URLs, devices and files. `frame.source` is the key or the index.
        fps: the most frames a second from each. A camera's others are left out, and a file is slowed.
        decode: "gpu", "cpu" or "auto", as in `toolkit.frames`.
        timeout: a camera that sends nothing for so many seconds is connected again.
        workers: the threads that decode on the CPU.
        bgr: as in a call, it does not affect frames.

        A camera's stale frames are dropped, and a file loses none. A source that fails for good is logged,
        and raises once the others have ended.
        """
        options = self._options(threshold, classes, tile, overlap, workers, is_streamed=True)
        for name, value in ("fps", 1 if fps is None else fps), ("timeout", timeout):
            if not (isinstance(value, Real) and 0 < value < math.inf):
                raise BadInput(f"{name} is {value!r}. Use a number above 0.")
        check_decode(decode)
        if decode == "gpu" and self.device == "cpu":
            raise Unavailable(
                "Decoding on the GPU was asked for, and the model runs on the CPU. Decode on the cpu."
            )
        self._scheduler.crew.check()
        decode = "cpu" if self.device == "cpu" else decode
        return Watch(links_of(sources), self._scheduler, options, fps, decode, self._gpu, timeout, self)

    def _as_many(self, images: Any) -> tuple[Iterable[AnyImage], bool]:
        """With whether the caller holds them all."""
        if isinstance(images, list | tuple):
            return images, True
        if isinstance(images, np.ndarray):
            return images if images.ndim > self._input_axes else [images], True
        return ([images], True) if is_one(images) else (images, False)

    def close(self) -> None:
        """Finish the requests that were submitted, and free the GPU's memory. Results stay valid."""
        self._scheduler.crew.close(finish=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._scheduler.crew.close(finish=not any(exception[:1]))

    def __del__(self) -> None:
        if hasattr(self, "_scheduler"):
            self.close()

    def __repr__(self) -> str:
        return f"<Detector {self.backend} {self.precision} on {self.device}, max_batch={self.max_batch}>"


def _bytes_kept(given: AnyImage, content: object) -> int:
    """Of a file, or of a PIL image's pixels. An array or a tensor is in the caller's own memory."""
    if isinstance(content, Encoded):
        return len(content.content)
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
