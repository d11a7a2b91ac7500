"""From a job's image to what a backend takes: decoded, and fitted to the canvas unless the GPU does that."""

import functools
import os
from collections.abc import Sequence

import numpy as np

from toolkit.errors import BadInput
from toolkit.images.admission import UNSHARED, Admission
from toolkit.images.decoding import Encoded, ImageLike, as_array, decoded, read_file, read_image
from toolkit.images.fitting import Placement, best_size, fit, normalise, place, read_fitted
from toolkit.images.jpeg import DirectDecoder
from toolkit.images.tiling import MOST_TILES, Grid, grid_of
from toolkit.package.manifest import Manifest
from toolkit.runtime.gpu import jpeg
from toolkit.runtime.gpu.cuda import FIRST_GPU
from toolkit.runtime.gpu.jpeg_check import jpeg_check
from toolkit.runtime.gpu.memory import MemoryPool, shared_pool
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels, cropped, on_host, upright
from toolkit.runtime.gpu.resizing import MAX_SIDE, can_resize, uploaded
from toolkit.runtime.job import Job
from toolkit.runtime.tasks import task_of
from toolkit.runtime.tiles.splitting import split


class Preparer:
    """Thread-safe. It owns the decoder."""

    def __init__(
        self,
        manifest: Manifest,
        gpu_resizes: bool,
        decoder: jpeg.JpegDecoder | None = None,
        admission: Admission = UNSHARED,
        gpu: int = FIRST_GPU,
    ) -> None:
        self._manifest, self._decoder, self._admission = manifest, decoder, admission
        self._postponing, self._gpu = admission.postponing(), gpu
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
        self.decodes_on_gpu = decoder is not None
        self._most_on_gpu = min(admission.max_pixels, jpeg.MAX_PIXELS)

        @functools.lru_cache(4096)
        def route(height: int, width: int) -> tuple[Placement, int]:
            variant = best_size(width, height, manifest.sizes)
            return place(width, height, canvases[variant]), variant

        self._route, self._canvases = route, canvases
        self._pictures = MemoryPool(gpu)  # those that are uploaded to be tiled
        self._frames = shared_pool(gpu)  # held, so that the next video or tensor uses its memory again

    def at_once(self, job: Job) -> bool:
        """Prepare it if there is no work in that."""
        pixels = job.image
        if not isinstance(pixels, Pixels):
            return False
        if grid := job.options.tiling and _grid(job):
            if self._is_on_own_gpu(pixels) and grid.count <= MOST_TILES:
                split(job, grid, self._route, self._manifest)
        elif type(pixels) is np.ndarray and (whole := self.whole.get((pixels.dtype, pixels.shape))):
            job.placement, job.variant = whole
        elif self._is_on_own_gpu(pixels) or (self._gpu_resizes and can_resize(pixels)):
            job.placement, job.variant = self._route(*pixels.shape[:2])
        return job.variant is not None

    def _is_on_own_gpu(self, pixels: Pixels) -> bool:
        return type(pixels) is DevicePixels and self._gpu_resizes and pixels.gpu == self._gpu

    def cut(self, job: Job) -> Pixels:
        """A job's region, as a backend takes it. All of a picture's at once could take gigabytes."""
        assert job.region and job.variant is not None
        pixels = cropped(job.image, job.region)
        if isinstance(pixels, DevicePixels) or (self._gpu_resizes and can_resize(pixels)):
            return pixels
        return fit(pixels, self._canvases[job.variant])[0]

    def start_on_gpu(self, job: Job) -> bool:
        """Whether the GPU's decoders have taken its file. This never waits."""
        options, most = job.options, self._most_on_gpu
        if self._decoder is None:
            return False
        return self._decoder.start(job.image, job, most, options.workers, not options.is_streamed)

    def finished_on_gpu(self) -> list[Job]:
        """Wait for some of those. Each is prepared, unless it is one for the CPU after all."""
        assert self._decoder
        return [self._with_pixels(*each) for each in self._decoder.finished()]

    def _with_pixels(self, job: Job, pixels: Pixels | None) -> Job:
        if pixels is not None:
            job.image = pixels
            self.at_once(job)
        return job

    def on_cpu(self, job: Job, postpones_large: bool = False) -> None:
        """Prepare it, or raise. With `postpones_large`, a large file raises `Postponed` after its header."""
        admission = self._postponing if postpones_large else self._admission
        if not isinstance(job.image, Pixels) and (self._gpu_resizes or job.options.tiling):
            job.image = self._decoded(job.image, admission, job.options.tiling is not None)
        if job.variant is not None or self.at_once(job):
            return
        image, grid = job.image, _grid(job)
        if grid and grid.count > MOST_TILES:
            raise BadInput(
                f"A picture of {grid.width:,} by {grid.height:,} pixels makes {grid.count:,} tiles, and the "
                f"limit is {MOST_TILES:,}. Use larger tiles, or less overlap."
            )
        if isinstance(image, DevicePixels):
            if self._gpu_resizes:
                raise BadInput(
                    f"An image is on cuda:{image.gpu}, and this detector runs on cuda:{self._gpu}. "
                    "Move it, or pass that device to toolkit.load."
                )
            image = on_host(image)
        if grid:
            image = read_image(image)
            can_upload = self._gpu_resizes and max(grid.width, grid.height) <= MAX_SIDE
            job.image = uploaded(image, self._pictures) if can_upload else image
            split(job, grid, self._route, self._manifest)
        else:
            job.image, job.placement, job.variant = prepare_input(image, self._manifest, admission)

    def in_turn(self, jobs: Sequence[Job]) -> None:
        """Prepare them all before this returns, or raise."""
        if self._decoder:
            decoded = self._decoder.decode([job.image for job in jobs], self._most_on_gpu)
            for job, pixels in zip(jobs, decoded, strict=True):
                self._with_pixels(job, pixels)
        for job in jobs:
            self.on_cpu(job)

    def _decoded(
        self, file: Encoded | str | os.PathLike[str], admission: Admission, is_tiled: bool
    ) -> Pixels:
        file = file if isinstance(file, Encoded) else read_file(file)
        if self._check and isinstance(file, Encoded) and (header := self._check.header(file)):
            with admission.admit(file.name, header.width, header.height):
                # Few such pictures wait, since each makes many jobs, so the GPU has room for them.
                if is_tiled and self._decoder and header.width * header.height > self._most_on_gpu:
                    (pixels,) = self._decoder.decode([file], admission.max_pixels)
                    if pixels is not None:
                        return pixels
                if (stored := self._direct.decode(file, header)) is not None:
                    return upright(stored, header.orientation)
        with decoded(file, admission) as rgb:
            return as_array(rgb)

    def close(self) -> None:
        if self._decoder:
            self._decoder.close()
        del self._pictures, self._frames


def _grid(job: Job) -> Grid | None:
    """None unless its image is pixels that make several tiles."""
    if not (job.options.tiling and isinstance(job.image, Pixels) and len(job.image.shape) == 3):
        return None
    height, width, _ = job.image.shape
    grid = grid_of(width, height, job.options.tiling) if width and height else None
    return grid if grid and grid.count > 1 else None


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
