"""Decoding JPEG files on the GPU, with nvImageCodec."""

import ctypes
import functools
import io
import os
import queue
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from PIL import Image

from toolkit.errors import BadInput, Unavailable, summarise
from toolkit.images.decoding import Encoded, orientation
from toolkit.runtime.gpu import cuda, native
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels, upright
from toolkit.runtime.gpu.resizing import MAX_SIDE
from toolkit.system.threads import submit

SOURCE = Path(__file__).with_name("jpeg_check.c")
CHUNK = 8  # files a call, which keeps the GPU's several engines busy
DECODERS = 4
MAX_PIXELS = 13_000_000  # a stream holds some 70 decoded images. This admits a phone's 12 million.


class JpegCheck:
    def __init__(self) -> None:
        library = native.installed(SOURCE) or native.compiled(SOURCE)
        if library is None:
            raise Unavailable("wtk's check for damaged files is not compiled. Install a C compiler")
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        # It takes a microsecond, and giving up the GIL takes many.
        self._header = ctypes.PYFUNCTYPE(ctypes.c_int, pointer, size, pointer)(("jpeg_header", library))
        self._check = ctypes.CFUNCTYPE(None, size, pointer, pointer, pointer)(("jpeg_check", library))

    def orientation(self, file: Encoded) -> int | None:
        """None for a file that is left to the CPU."""
        facts = (ctypes.c_int32 * 3)()
        if not self._header(file.content, len(file.content), facts):
            return None
        width, height, has_metadata = facts
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            return None
        with suppress(BadInput):
            return orientation(file) if has_metadata else 1
        return None

    def are_whole(self, files: Sequence[bytes]) -> list[bool]:
        count, whole = len(files), (ctypes.c_bool * len(files))()
        self._check(
            count, (ctypes.c_char_p * count)(*files), (ctypes.c_size_t * count)(*map(len, files)), whole
        )
        return list(whole)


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
    Image.new("RGB", (1920, 1080)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


class JpegDecoder:
    """Thread-safe. Making one raises `Unavailable` with the cause if the GPU cannot decode."""

    def __init__(self) -> None:
        library, self._check = _library(), JpegCheck()
        self._idle: queue.LifoQueue[tuple[Any, cuda.Stream] | None] = queue.LifoQueue()
        self._checkers = ThreadPoolExecutor(DECODERS, "wtk-jpeg")
        kinds = library.BackendKind
        backends = [
            library.Backend(kind) for kind in (kinds.HW_GPU_ONLY, kinds.GPU_ONLY, kinds.HYBRID_CPU_GPU)
        ]
        try:
            self._settings = library.DecodeParams(apply_exif_orientation=False)
            for _ in range(DECODERS):
                decoder = library.Decoder(device_id=0, max_num_cpu_threads=1, backends=backends)
                self._idle.put((decoder, cuda.Stream()))
                # The first use of each takes tenths of a second.
                if None in self._decode([sample_file()] * CHUNK):
                    raise RuntimeError("it decoded nothing")
        except (RuntimeError, cuda.CudaError) as error:
            self._free(self._idle.qsize())
            raise Unavailable(f"nvImageCodec does not start ({summarise(error)}). Run wtk doctor") from error

    def decode(self, files: Sequence[object]) -> list[Pixels | None]:
        """Upright pixels, or None for each that is left to the CPU: other formats, and damaged files."""
        chosen = [
            (at, file.content, turn)
            for at, file in enumerate(files)
            if isinstance(file, Encoded) and (turn := self._check.orientation(file)) is not None
        ]
        results: list[Pixels | None] = [None] * len(files)
        if chosen:
            contents = [content for _, content, _ in chosen]
            checked = submit(self._checkers, self._check.are_whole, contents)
            with suppress(RuntimeError):  # such as a file that it cannot parse, or no memory
                images = self._decode(contents)
                for (at, _, turn), image, is_whole in zip(chosen, images, checked.result(), strict=True):
                    if image is not None and is_whole:
                        results[at] = upright(_pixels(image), turn)
        return results

    def _decode(self, contents: list[bytes]) -> list[Any]:
        held = self._idle.get()
        try:
            if held is None:
                raise RuntimeError("closed")
            decoder, stream = held
            with stream:
                images = decoder.decode(contents, params=self._settings, cuda_stream=stream.handle)
                stream.wait()
        finally:
            self._idle.put(held)
        # It may drop a file that failed, and then nothing says which.
        return images if len(images) == len(contents) else [None] * len(contents)

    def close(self) -> None:
        self._free(DECODERS)

    def _free(self, count: int) -> None:
        # The streams stay: an image that a stopped stream still holds is freed on its own.
        with cuda.context():
            for _ in range(count):
                self._idle.get()
        self._idle.put(None)
        self._checkers.shutdown(wait=False)


def _pixels(image: Any) -> DevicePixels:
    interface = image.__cuda_array_interface__
    shape = tuple(interface["shape"])
    return DevicePixels(interface["data"][0], shape, interface["strides"] or (shape[1] * 3, 3, 1), image)
