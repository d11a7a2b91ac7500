"""The bytes that every row gets, and the files in which rows hand back their results."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from toolkit.accuracy.matching import Result
from toolkit.accuracy.reference import random_inputs
from toolkit.errors import BadInput
from toolkit.images.decoding import read_image, upright_size
from toolkit.images.fitting import best_size
from toolkit.images.tiling import MUCH_SHRUNK, shrinking
from toolkit.package.literals import Size
from toolkit.package.manifest import Manifest
from toolkit.records.schema import Shrunk
from toolkit.runtime.preparing import prepare_input
from toolkit.runtime.tasks import task_behind, task_of
from toolkit.system.files import sha256
from toolkit.system.privacy import shareable
from toolkit.system.progress import Progress
from toolkit.system.threads import ahead, default_workers

TIMED_IMAGES = 80
TURNS = 101  # a prime, so that no input size keeps meeting the same batch size


def items(manifest: Manifest, paths: Sequence[str]) -> Sequence[str | np.ndarray]:
    """What the rows' results are compared on."""
    return paths if manifest.sizes else list(random_inputs(manifest.variants[0].input, len(paths)))


def readable(images: Sequence[Path], progress: Progress) -> tuple[dict[str, int], tuple[str, ...]]:
    """The pixels of each readable file, and the errors of the rest. It also fills the page cache."""
    pixels, errors, threads = {}, [], default_workers()
    for done, future in enumerate(ahead(lambda path: read_image(path).size // 3, images, threads, threads)):
        progress("reading the images", done / len(images))
        try:
            pixels[str(images[done].resolve())] = future.result()
        except BadInput as error:
            errors.append(shareable(str(error).replace(str(images[done]), images[done].name)))
    if not pixels:
        raise BadInput(f"No image could be read. {errors[0]}")
    return pixels, tuple(errors)


def routes(manifest: Manifest, paths: Sequence[str]) -> list[int]:
    """The index of the input size that each image goes to."""
    if len(manifest.variants) == 1:
        return [0] * len(paths)
    return [best_size(*upright_size(Path(path)), manifest.sizes) for path in paths]


def size_mix(manifest: Manifest, paths: Sequence[str]) -> tuple[int, ...]:
    """How many of the images go to each input size. Empty if there is only one."""
    counts, variants = Counter(routes(manifest, paths)), len(manifest.variants)
    return tuple(counts[variant] for variant in range(variants)) if variants > 1 else ()


def shrunk(manifest: Manifest, paths: Sequence[str], tile: Size | None) -> Shrunk | None:
    canvases = [each.canvas for each in manifest.variants if each.canvas]
    if not (canvases and task_of(manifest.head).has_boxes):
        return None
    factors = [shrinking(*upright_size(Path(path)), canvases, tile) for path in paths]
    large = [each for each in factors if each >= MUCH_SHRUNK]
    return Shrunk(images=len(large), factor=round(float(np.median(large)), 1)) if large else None


class Digests(NamedTuple):
    with_canvas: str  # of the files, and of their pixels on the canvas
    files: str


def write_pool(path: Path, manifest: Manifest, paths: Sequence[str], count: int) -> Digests:
    """Save the inputs that calls of up to `count` are timed on. Returns hashes of all the images."""
    timed = items(manifest, paths)[: max(count, TIMED_IMAGES)]
    threads, arrays = default_workers(), {}
    prepared = [
        each.result() for each in ahead(lambda item: prepare_input(item, manifest), timed, threads, threads)
    ]
    for variant, alone in enumerate(manifest.variants):
        places = [place for place, each in enumerate(prepared) if each[2] == variant]
        # A size that none of these images goes to is timed on some of the others.
        fitted = [prepared[place][0] for place in places] or [
            prepare_input(item, manifest.with_variants([alone]))[0] for item in timed[:count]
        ]
        # The first ones come again, so that a batch from any start is one slice.
        arrays[f"inputs{variant}"] = np.stack(list(islice(cycle(fitted), len(fitted) + count - 1)))
        arrays[f"places{variant}"] = np.array(places or range(len(fitted)))
    shares = np.cumsum(size_mix(manifest, paths) or [1])
    turns = np.searchsorted(shares / shares[-1], (np.arange(TURNS) + 0.5) / TURNS)
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, turns=np.random.default_rng(0).permutation(turns), **arrays)
    hashes = "".join(sha256(Path(each)) for each in paths).encode()
    digest = hashlib.sha256(arrays["inputs0"][:count].data)
    digest.update(hashes)
    return Digests(digest.hexdigest(), hashlib.sha256(hashes).hexdigest())


class InputPool:
    """What `write_pool` saved, a batch at a time and in turn."""

    def __init__(self, path: Path) -> None:
        with np.load(path) as saved:
            variants = range(len(saved) // 2)
            self.inputs = [saved[f"inputs{variant}"] for variant in variants]
            self.places = [saved[f"places{variant}"].tolist() for variant in variants]  # among the images
            turns = saved["turns"].tolist()
        self.busiest: int = max(variants, key=turns.count)
        self._turns, self._next = cycle(turns), [0] * len(variants)

    def take(self, batch: int, variant: int | None = None) -> np.ndarray:
        """All of one input size. Unless it is given, each size comes as often as the images have it."""
        variant = next(self._turns) if variant is None else variant
        start = self._next[variant]
        self._next[variant] = (start + batch) % len(self.places[variant])
        return self.inputs[variant][start : start + batch]


def write_results(path: Path, results: Iterable[Result]) -> None:
    with path.open("wb") as file:
        for result in results:
            for array in task_behind(result).saved(result):
                np.save(file, array)


def read_results(path: Path, manifest: Manifest) -> Iterator[Result]:
    """An image at a time, so that memory does not grow with their number."""
    with path.open("rb") as file:
        while file.peek(1):
            yield task_of(manifest.head).restored(manifest, lambda: np.load(file))
