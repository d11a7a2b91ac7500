"""Decoding JPEG files on the GPU, with nvImageCodec."""

import functools
import io
import os
import random
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from PIL import Image

from toolkit.errors import Unavailable, summarise
from toolkit.images.decoding import Encoded
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.jpeg_check import jpeg_check
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels, upright
from toolkit.runtime.gpu.resizing import MAX_SIDE

CHUNK = 8  # files a call, which keeps the GPU's several engines busy
DECODERS = 4
MAX_PIXELS = 13_000_000  # a stream holds some 70 decoded images. This admits a phone's 12 million.


@functools.cache
def _library() -> Any:
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")  # or it reports each codec that is not installed
    try:
        from nvidia import nvimgcodec
    except ImportError as error:
        raise Unavailable(
            "nvImageCodec is not installed. Install it: pip install 'wtk[gpu-decode]'"
        ) from error
    return nvimgcodec


@functools.cache
def sample_file() -> bytes:
    """Large in pixels and in bytes, since a decoder likely stalls each time that it enlarges its buffers."""
    image = Image.new("RGB", (1920, 1080))
    image.paste(Image.frombytes("RGB", (1920, 128), random.Random(0).randbytes(1920 * 128 * 3)))
    image.save(file := io.BytesIO(), "JPEG", quality=92, subsampling="4:4:4")
    return file.getvalue()


class JpegDecoder:
    """Thread-safe. Making one raises `Unavailable` with the cause if the GPU cannot decode."""

    def __init__(self) -> None:
        library, check = _library(), jpeg_check()
        if check is None:
            raise Unavailable("wtk's check for damaged files is not compiled. Install a C compiler")
        self._check = check
        self._idle: list[tuple[Any, cuda.Stream]] = []
        self._turns, self._is_closed = threading.Semaphore(DECODERS), False
        kinds = library.BackendKind
        backends = [
            library.Backend(kind) for kind in (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)
        ]
        try:
            self._settings = library.DecodeParams(apply_exif_orientation=False)
            for _ in range(DECODERS):
                decoder = library.Decoder(device_id=0, max_num_cpu_threads=1, backends=backends)
                self._idle.append((decoder, cuda.Stream()))
                # The first use of each takes tenths of a second.
                if None in self._decode([sample_file()] * CHUNK):
                    raise RuntimeError("it decoded nothing")
        except (RuntimeError, cuda.CudaError) as error:
            self.close()
            raise Unavailable(f"nvImageCodec does not start ({summarise(error)}). Run wtk doctor") from error

    def decode(self, files: Sequence[object], max_pixels: int = MAX_PIXELS) -> list[Pixels | None]:
        """Upright pixels, or None for each that is left to the CPU: other formats, and damaged files."""
        chosen = [
            (at, file.content, header.orientation)
            for at, file in enumerate(files)
            if isinstance(file, Encoded)
            and (header := self._check.header(file))
            and header.width * header.height <= min(max_pixels, MAX_PIXELS)
            and max(header.width, header.height) <= MAX_SIDE
        ]
        results: list[Pixels | None] = [None] * len(files)
        if chosen:
            with suppress(RuntimeError, IndexError):  # such as a file that it cannot parse, or no memory
                images = self._decode([content for _, content, _ in chosen])
                for (at, _, turn), image in zip(chosen, images, strict=True):
                    if image is not None:
                        results[at] = upright(_pixels(image), turn)
        return results

    def _decode(self, contents: list[bytes]) -> list[Any]:
        with self._turns:
            decoder, stream = held = self._idle.pop()  # an IndexError once closed
            try:
                with stream:
                    images = decoder.decode(contents, params=self._settings, cuda_stream=stream.handle)
                    are_whole = self._check.are_whole(contents)  # while the GPU works
                    stream.wait()
            finally:
                if not self._is_closed:
                    self._idle.append(held)
        if len(images) != len(contents):  # it may drop a file that failed, and nothing says which
            return [None] * len(contents)
        return [image if is_whole else None for image, is_whole in zip(images, are_whole, strict=True)]

    def close(self) -> None:
        """It waits for no decoder, since a signal handler may have interrupted one."""
        self._is_closed = True
        # The streams stay: an image that a stopped stream still holds is freed on its own.
        with cuda.context():
            self._idle.clear()


def _pixels(image: Any) -> DevicePixels:
    interface = image.__cuda_array_interface__
    shape = tuple(interface["shape"])
    return DevicePixels(interface["data"][0], shape, interface["strides"] or (shape[1] * 3, 3, 1), image)
