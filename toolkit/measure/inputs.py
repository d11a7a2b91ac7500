"""The bytes that every row gets, and the files in which rows hand back their results."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from toolkit.accuracy.matching import Result
from toolkit.accuracy.reference import random_inputs
from toolkit.errors import BadInput
from toolkit.images.decoding import read_image
from toolkit.package.manifest import Manifest
from toolkit.runtime.detections import Detections
from toolkit.runtime.preparing import prepare_input
from toolkit.system.files import sha256
from toolkit.system.progress import Progress
from toolkit.system.threads import ahead, default_workers

TIMED_IMAGES = 80


def items(manifest: Manifest, paths: Sequence[str]) -> Sequence[str | np.ndarray]:
    """What the rows' results are compared on."""
    return paths if manifest.canvas else list(random_inputs(manifest.input, len(paths)))


def readable(images: Sequence[Path], progress: Progress) -> tuple[dict[str, int], tuple[str, ...]]:
    """The pixels of each readable file, and the errors of the rest. It also fills the page cache."""
    pixels, errors, threads = {}, [], default_workers()
    for done, future in enumerate(ahead(lambda path: read_image(path).size // 3, images, threads, threads)):
        progress("reading the images", done / len(images))
        try:
            pixels[str(images[done].resolve())] = future.result()
        except BadInput as error:
            errors.append(str(error).encode(errors="replace").decode())
    if not pixels:
        raise BadInput(f"No image could be read. {errors[0]}")
    return pixels, tuple(errors)


def write_pool(path: Path, manifest: Manifest, paths: Sequence[str], count: int) -> str:
    """Save the inputs that calls of up to `count` are timed on. Returns a hash of all the images."""
    fitted = [prepare_input(item, manifest)[0] for item in items(manifest, paths)[: max(count, TIMED_IMAGES)]]
    # The first ones come again, so that a batch from any start is one slice.
    pool = np.stack(list(islice(cycle(fitted), len(fitted) + count - 1)))
    np.save(path, pool)
    digest = hashlib.sha256(pool[:count].data)
    for image in paths:
        digest.update(sha256(Path(image)).encode())
    return digest.hexdigest()


class Pool:
    """What `write_pool` saved, a batch at a time and in turn."""

    def __init__(self, path: Path, count: int) -> None:
        self._inputs, self._next = np.load(path), 0
        self.images = self._inputs[: len(self._inputs) - count + 1]

    def take(self, size: int) -> np.ndarray:
        start, self._next = self._next, (self._next + size) % len(self.images)
        return self._inputs[start : start + size]


def write_results(path: Path, results: Iterable[Result]) -> None:
    with path.open("wb") as file:
        for result in results:
            for array in (vars(result) if isinstance(result, Detections) else result).values():
                np.save(file, array)


def read_results(path: Path, manifest: Manifest) -> Iterator[Result]:
    """An image at a time, so that memory does not grow with their number."""
    with path.open("rb") as file:
        while file.peek(1):
            arrays = {spec.name: np.load(file) for spec in manifest.outputs}
            yield arrays if manifest.head == "raw" else Detections(**arrays)
