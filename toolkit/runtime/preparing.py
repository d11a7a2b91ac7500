"""From frames to what a backend takes: decoded, and fitted to the canvas unless the GPU does that."""

import os
from collections.abc import Sequence

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.decoding import Encoded, ImageLike, read_file, read_image
from toolkit.images.fitting import Placement, normalise, place, read_fitted
from toolkit.images.jpeg import DirectDecoder
from toolkit.package.manifest import Manifest
from toolkit.runtime.frame import Frame
from toolkit.runtime.gpu import jpeg
from toolkit.runtime.gpu.jpeg_check import jpeg_check
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels, on_host, upright
from toolkit.runtime.gpu.resizing import can_resize

Prepared = tuple[Pixels, Placement | None]


class Preparer:
    """Thread-safe."""

    def __init__(
        self, manifest: Manifest, gpu_resizes: bool, decoder: jpeg.JpegDecoder | None = None
    ) -> None:
        self._manifest, self._decoder = manifest, decoder
        self._gpu_canvas = manifest.canvas if gpu_resizes else None
        self._check, self._direct = jpeg_check() if gpu_resizes else None, DirectDecoder()
        # An array of this type and shape is the graph's input already, and fills the canvas.
        self.input_type = np.dtype(manifest.input.dtype), manifest.input.shape
        self.whole = Placement(manifest.canvas.width, manifest.canvas.height) if manifest.canvas else None
        # How many frames a worker takes at once. Where the GPU waits, handing out each is too slow.
        self.chunk = jpeg.CHUNK if decoder else 4 if gpu_resizes else 1

    def at_once(self, frame: Frame) -> Prepared | None:
        """If there is no work in it."""
        pixels = frame.content
        if type(pixels) is np.ndarray and (pixels.dtype, pixels.shape) == self.input_type:
            return pixels, self.whole
        if (
            self._gpu_canvas
            and isinstance(pixels, Pixels)
            and (type(pixels) is DevicePixels or can_resize(pixels))
        ):
            return pixels, place(pixels.shape[1], pixels.shape[0], self._gpu_canvas)
        return None

    def __call__(self, frames: Sequence[Frame]) -> list[Prepared | BadInput]:
        contents = [frame.content for frame in frames]
        if self._gpu_canvas:
            contents = [read_file(each) if isinstance(each, str | os.PathLike) else each for each in contents]
        if self._decoder:
            pairs = zip(contents, self._decoder.decode(contents), strict=True)
            contents = [content if pixels is None else pixels for content, pixels in pairs]
        results: list[Prepared | BadInput] = []
        for content in contents:
            try:
                results.append(self._on_cpu(content))
            except BadInput as error:
                results.append(error.with_traceback(None))  # or a cycle would keep the batch's pixels
        return results

    def _on_cpu(self, content: Pixels | Encoded | str | os.PathLike[str]) -> Prepared:
        if self._gpu_canvas and not isinstance(content, Pixels):
            content = self._decoded(content)
        return self.at_once(Frame(content)) or prepare_input(
            on_host(content) if isinstance(content, DevicePixels) else content, self._manifest
        )

    def _decoded(self, file: Encoded | str | os.PathLike[str]) -> Pixels:
        if self._check and isinstance(file, Encoded) and (header := self._check.header(file)):
            stored = self._direct.decode(file, header)
            if stored is not None:
                return upright(stored, header.orientation)
        return read_image(file)


def prepare_input(image: ImageLike, manifest: Manifest) -> tuple[np.ndarray, Placement | None]:
    """One image as the graph takes it, and where it lies on the canvas."""
    spec, canvas, is_raw = manifest.input, manifest.canvas, manifest.head == "raw"
    if is_raw and isinstance(image, np.ndarray) and (image.dtype, image.shape) == (spec.dtype, spec.shape):
        return image, None
    if canvas is None:
        raise BadInput(f"This graph takes no images. Pass {spec.dtype} arrays of shape {list(spec.shape)}.")
    fitted, placement = read_fitted(image, canvas)
    return (normalise(fitted, canvas) if is_raw else fitted), placement
