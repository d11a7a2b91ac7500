"""From frames to what a backend takes: decoded, and fitted to the canvas unless the GPU does that."""

import functools
import os
from collections.abc import Sequence

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.admission import UNSHARED, Admission
from toolkit.images.decoding import Encoded, ImageLike, decoded, read_file
from toolkit.images.fitting import Placement, best_size, normalise, place, read_fitted
from toolkit.images.jpeg import DirectDecoder
from toolkit.package.manifest import Manifest
from toolkit.runtime.frame import Frame
from toolkit.runtime.gpu import jpeg
from toolkit.runtime.gpu.jpeg_check import jpeg_check
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels, on_host, upright
from toolkit.runtime.gpu.resizing import can_resize
from toolkit.runtime.tasks import task_of

# An input for the graph, where the image lies on it, and the index of its size in the package.
Prepared = tuple[Pixels, Placement | None, int]


class Preparer:
    """Thread-safe."""

    def __init__(
        self,
        manifest: Manifest,
        gpu_resizes: bool,
        decoder: jpeg.JpegDecoder | None = None,
        admission: Admission = UNSHARED,
    ) -> None:
        self._manifest, self._decoder, self._admission = manifest, decoder, admission
        self._postponing = admission.postponing()
        self._gpu_resizes, canvases = gpu_resizes, [each.canvas for each in manifest.variants if each.canvas]
        self._check, self._direct = jpeg_check() if gpu_resizes else None, DirectDecoder()
        # An array of such a type and shape is a graph's input already, and fills its canvas.
        self.whole = {
            (np.dtype(each.input.dtype), each.input.shape): (
                Placement(each.canvas.width, each.canvas.height) if each.canvas else None,
                variant,
            )
            for variant, each in enumerate(manifest.variants)
        }
        self.variants = len(manifest.variants)
        # How many frames a worker takes at once. Where the GPU waits, handing out each is too slow.
        self.chunk = jpeg.CHUNK if decoder else 4 if gpu_resizes else 1

        @functools.lru_cache(4096)
        def route(height: int, width: int) -> tuple[Placement, int]:
            variant = best_size(width, height, manifest.sizes)
            return place(width, height, canvases[variant]), variant

        self._route = route

    def at_once(self, frame: Frame) -> Prepared | None:
        """If there is no work in it."""
        pixels = frame.content
        if type(pixels) is np.ndarray and (whole := self.whole.get((pixels.dtype, pixels.shape))):
            return pixels, *whole
        if (
            self._gpu_resizes
            and isinstance(pixels, Pixels)
            and (type(pixels) is DevicePixels or can_resize(pixels))
        ):
            return pixels, *self._route(*pixels.shape[:2])
        return None

    def __call__(self, frames: Sequence[Frame], postpones_large: bool = False) -> list[Prepared | BadInput]:
        """With `postpones_large`, a large file gives `Postponed` once its header is read."""
        admission = self._postponing if postpones_large else self._admission
        contents = [frame.content for frame in frames]
        if self._gpu_resizes:
            contents = [read_file(each) if isinstance(each, str | os.PathLike) else each for each in contents]
        if self._decoder:
            pairs = zip(contents, self._decoder.decode(contents, admission.max_pixels), strict=True)
            contents = [content if pixels is None else pixels for content, pixels in pairs]
        results: list[Prepared | BadInput] = []
        for content in contents:
            try:
                results.append(self._on_cpu(content, admission))
            except BadInput as error:
                error.__cause__ = error.__context__ = None  # their frames would keep the image's pixels
                results.append(error.with_traceback(None))
        return results

    def _on_cpu(self, content: Pixels | Encoded | str | os.PathLike[str], admission: Admission) -> Prepared:
        if isinstance(content, Pixels):
            return self._of_pixels(content)
        if not self._gpu_resizes:
            return prepare_input(content, self._manifest, admission)
        if self._check and isinstance(content, Encoded) and (header := self._check.header(content)):
            with admission.admit(content.name, header.width, header.height):
                if (stored := self._direct.decode(content, header)) is not None:
                    return self._of_pixels(upright(stored, header.orientation))
        with decoded(content, admission) as rgb:
            return self._of_pixels(np.asarray(rgb))

    def _of_pixels(self, pixels: Pixels) -> Prepared:
        return self.at_once(Frame(pixels)) or prepare_input(
            on_host(pixels) if isinstance(pixels, DevicePixels) else pixels, self._manifest
        )


def prepare_input(
    image: ImageLike, manifest: Manifest, admission: Admission = UNSHARED
) -> tuple[np.ndarray, Placement | None, int]:
    """On the CPU, at the input size that suits it best."""
    variants = manifest.variants
    is_raw, spec = not task_of(manifest.head).has_boxes, variants[0].input
    for variant, each in enumerate(variants if is_raw else ()):
        if isinstance(image, np.ndarray) and (image.dtype, image.shape) == (spec.dtype, each.input.shape):
            return image, None, variant
    canvases = [each.canvas for each in variants if each.canvas]
    if not canvases:
        raise BadInput(f"This graph takes no images. Pass {spec.dtype} arrays of shape {list(spec.shape)}.")
    fitted, placement, variant = read_fitted(image, canvases, admission)
    return (normalise(fitted, canvases[variant]) if is_raw else fitted), placement, variant
