"""The object that `toolkit.load` returns."""

import functools
import threading
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Self

import numpy as np

from toolkit.errors import BadInput
from toolkit.images import ImageLike, Placement, normalise, read_fitted
from toolkit.manifest import Manifest, Precision
from toolkit.runtime.backend import Backend, BackendName, Device
from toolkit.runtime.detections import Detections, unpack
from toolkit.runtime.streaming import Prepared, Results
from toolkit.threads import MAX_WORKERS, default_workers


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
        self._runner: Backend | None = runner
        self._manifest = manifest
        self._lock = threading.Lock()

    def __call__(self, images: Iterable[ImageLike] | ImageLike, threshold: float = 0.5) -> list[Any]:
        """One `Detections` for each image, in that image's pixels.

        A package exported with `--head raw` gives a dict of the model's outputs for each instead.
        """
        _check_threshold(threshold)
        remaining = iter(self._as_many(images))
        results: list[Any] = []
        # A batch at a time, so that a long list of paths is never all in memory.
        while prepared := [
            prepare_input(image, self._manifest) for image in islice(remaining, self.max_batch)
        ]:
            results += self._run(prepared, threshold)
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
        return Results(
            self._as_many(images),
            functools.partial(prepare_input, manifest=self._manifest),
            functools.partial(self._run, threshold=threshold),
            default_workers() if workers is None else whole_number("workers", workers, MAX_WORKERS),
            self.max_batch if batch is None else whole_number("batch", batch, self.max_batch),
        )

    def _run(self, prepared: Sequence[Prepared], threshold: float) -> list[Any]:
        inputs, placements = zip(*prepared, strict=True)
        with self._lock:
            if self._runner is None:
                raise BadInput("This detector is closed. Call toolkit.load again.")
            outputs = self._runner.run(inputs)
            return [self._result(outputs, *slot, threshold) for slot in enumerate(placements)]

    def _as_many(self, images: Any) -> Iterable[ImageLike]:
        if isinstance(images, np.ndarray):
            return images if images.ndim > len(self._manifest.input.shape) else [images]
        return images if isinstance(images, Iterable) and not isinstance(images, str | bytes) else [images]

    def _result(
        self, outputs: Sequence[np.ndarray], slot: int, placement: Placement | None, threshold: float
    ) -> Detections | dict[str, np.ndarray]:
        manifest = self._manifest
        if manifest.head == "raw":
            return {
                spec.name: np.array(out[slot]) for spec, out in zip(manifest.outputs, outputs, strict=True)
            }
        assert placement
        boxes, scores, labels = outputs
        found = unpack(Detections(boxes[slot], scores[slot], labels[slot]), threshold, manifest.nms_iou)
        found = found.take(slice(manifest.max_detections))
        return Detections(placement.to_image(found.boxes), found.scores.copy(), found.labels.copy())

    def close(self) -> None:
        """Free the GPU's memory. Results already returned stay valid."""
        with self._lock:
            runner, self._runner = self._runner, None
            if runner:
                runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        if getattr(self, "_runner", None):
            self.close()

    def __repr__(self) -> str:
        return f"<Detector {self.backend} {self.precision} on {self.device}, max_batch={self.max_batch}>"


def _check_threshold(threshold: float) -> None:
    if not 0 <= threshold <= 1:
        raise BadInput(f"threshold is {threshold}. Use a score from 0 to 1.")


def whole_number(name: str, value: Any, most: int) -> int:
    if not (hasattr(value, "__index__") and 1 <= value <= most):
        raise BadInput(f"{name} is {value!r}. Use a whole number from 1 to {most}.")
    return int(value)


def prepare_input(image: ImageLike, manifest: Manifest) -> Prepared:
    """One slot of the graph's input, and where the image lies in it."""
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
