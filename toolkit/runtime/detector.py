"""The object that `toolkit.load` returns."""

import functools
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Self, SupportsIndex, TypeGuard

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.decoding import ImageLike
from toolkit.images.fitting import Placement, normalise, place, read_fitted
from toolkit.package.literals import BackendName, Device, Precision
from toolkit.package.manifest import Manifest
from toolkit.runtime.backends.interface import Backend, Batch
from toolkit.runtime.detections import Detections, unpack_batch
from toolkit.runtime.gpu.resizing import can_resize
from toolkit.runtime.streaming import Prepared, Results, Started
from toolkit.runtime.turns import Turns
from toolkit.system.threads import MAX_WORKERS, default_workers


class Detector:
    """Call it with a list of images. Get one from `toolkit.load`."""

    def __init__(
        self,
        runner: Backend,
        manifest: Manifest,
        *,
        backend: BackendName,
        precision: Precision,
        device: Device,
        max_batch: int,
    ) -> None:
        self.backend = backend
        self.precision = precision
        self.device = device
        self.max_batch = max_batch
        self.labels = manifest.labels
        self.notes = tuple(runner.notes)
        self._turns = Turns(runner)
        self._manifest = manifest
        # An array of this type and shape is the graph's input already, and fills the canvas.
        self._input_type = np.dtype(manifest.input.dtype), manifest.input.shape
        canvas = manifest.canvas
        self._gpu_canvas = canvas if runner.resizes else None
        self._whole = Placement(canvas.width, canvas.height) if canvas else None

    def __call__(self, images: Iterable[ImageLike] | ImageLike, threshold: float = 0.5) -> list[Detections]:
        """One `Detections` for each image, in that image's pixels.

        A package exported with `--head raw` gives a dict of the model's outputs for each instead.
        """
        _check_threshold(threshold)
        many, step = self._as_many(images), self.max_batch
        results: list[Detections] = []
        if isinstance(many, np.ndarray) and (many.dtype, many.shape[1:]) == self._input_type:
            # Whole, so that one copy uploads it.
            for start in range(0, len(many), step):
                batch = many[start : start + step]
                results += self._run(batch, [self._whole] * len(batch), threshold)
            return results
        # A batch at a time, so that a long list of paths is never all in memory.
        remaining, prepare = iter(many), self._prepare_held if self._gpu_resizes(many) else self._prepare
        while prepared := list(map(prepare, islice(remaining, step))):
            inputs, placements = zip(*prepared, strict=True)
            results += self._run(inputs, placements, threshold)
        return results

    def stream(
        self,
        images: Iterable[ImageLike] | ImageLike,
        threshold: float = 0.5,
        *,
        workers: int | None = None,
        batch: int | None = None,
    ) -> Results:
        """Yield each image's result in order, while `workers` threads decode a few batches ahead.

        An image that cannot be read is logged, and gives `Detections` with no boxes and an `error`.
        """
        _check_threshold(threshold)
        many = self._as_many(images)
        on_gpu = self._gpu_resizes(many)
        return Results(
            many,
            self._prepare_held if on_gpu else self._prepare,
            functools.partial(self._start, threshold=threshold),
            default_workers() if workers is None else whole_number("workers", workers, MAX_WORKERS),
            self.max_batch if batch is None else whole_number("batch", batch, self.max_batch),
            (lambda image: self._is_ready(image) or can_resize(image)) if on_gpu else self._is_ready,
        )

    def _gpu_resizes(self, many: Iterable[ImageLike]) -> bool:
        """Only arrays that the caller holds: a generator may reuse its buffer, or pile up whole frames."""
        if self._gpu_canvas is None:
            return False
        if isinstance(many, list | tuple):
            return all(isinstance(image, np.ndarray) for image in many)
        return isinstance(many, np.ndarray)

    def _is_ready(self, image: object) -> TypeGuard[np.ndarray]:
        return type(image) is np.ndarray and (image.dtype, image.shape) == self._input_type

    def _prepare(self, image: ImageLike) -> Prepared:
        return (image, self._whole) if self._is_ready(image) else prepare_input(image, self._manifest)

    def _prepare_held(self, image: Any) -> Prepared:
        if not self._is_ready(image) and can_resize(image):
            return image, place(image.shape[1], image.shape[0], self._gpu_canvas)
        return self._prepare(image)

    def _run(self, inputs: Batch, placements: Sequence[Any], threshold: float) -> list[Detections]:
        with self._turns as runner:
            return self._results(runner.run(inputs), placements, threshold)

    def _start(self, prepared: Sequence[Prepared], threshold: float) -> Started:
        inputs, placements = zip(*prepared, strict=True)
        with self._turns as runner:
            pending = runner.submit(inputs)

        def finish() -> list[Detections]:
            with self._turns:  # closing frees the outputs' memory
                return self._results(pending.outputs(), placements, threshold)

        return Started(finish, pending.release)

    def _as_many(self, images: Iterable[ImageLike] | ImageLike) -> Iterable[ImageLike]:
        if isinstance(images, np.ndarray):
            return images if images.ndim > len(self._manifest.input.shape) else [images]
        if isinstance(images, str | bytes) or not isinstance(images, Iterable):
            return [images]
        # Anything but a list may hand over the same buffer again, with the next frame in it.
        return images if isinstance(images, list | tuple) else map(_own, images)

    def _results(
        self, outputs: Sequence[np.ndarray], placements: Sequence[Any], threshold: float
    ) -> list[Any]:
        manifest = self._manifest
        if manifest.head != "raw":
            return unpack_batch(outputs, placements, threshold, manifest)
        named = list(zip(manifest.outputs, outputs, strict=True))
        return [{spec.name: np.array(out[slot]) for spec, out in named} for slot in range(len(placements))]

    def close(self) -> None:
        """Free the GPU's memory. Results already returned stay valid."""
        self._turns.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if hasattr(self, "_turns"):
            self.close()

    def __repr__(self) -> str:
        return f"<Detector {self.backend} {self.precision} on {self.device}, max_batch={self.max_batch}>"


def _own(image: ImageLike) -> ImageLike:
    return image.copy("K") if isinstance(image, np.ndarray) else image


def _check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise BadInput(f"threshold is {threshold}. Use a score from 0 to 1.")


def whole_number(name: str, value: SupportsIndex, most: int) -> int:
    if not (isinstance(value, SupportsIndex) and 1 <= int(value) <= most):
        raise BadInput(f"{name} is {value!r}. Use a whole number from 1 to {most}.")
    return int(value)


def prepare_input(image: ImageLike, manifest: Manifest) -> Prepared:
    """One image as the graph takes it, and where it lies on the canvas."""
    spec, canvas = manifest.input, manifest.canvas
    if (
        manifest.head == "raw"
        and isinstance(image, np.ndarray)
        and (image.dtype, image.shape)
        == (
            spec.dtype,
            spec.shape,
        )
    ):
        return image, None
    if canvas is None:
        raise BadInput(f"This graph takes no images. Pass {spec.dtype} arrays of shape {list(spec.shape)}.")
    fitted, placement = read_fitted(image, canvas)
    return (normalise(fitted, canvas) if manifest.head == "raw" else fitted), placement
