"""Decoding JPEG files on the GPU, with nvJPEG."""

import ctypes
import functools
import io
import random
from array import array
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import SimpleQueue

import numpy as np
from PIL import Image

from toolkit.errors import Unavailable, summarise
from toolkit.images.decoding import Encoded
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import Calls, address_of
from toolkit.runtime.gpu.jpeg_check import Found, JpegCheck, jpeg_check
from toolkit.runtime.gpu.pixels import Block, DevicePixels, Pixels, Pool, upright
from toolkit.runtime.gpu.resizing import MAX_SIDE

CHUNK = 8  # files a call, which keeps the GPU's several engines busy
DECODERS = 6
MAX_PIXELS = 13_000_000  # some 70 decoded images may wait. This admits a phone's 12 million.
_ROOM = 128 << 20  # for the files of one call. Only what they use of it takes memory.

# From nvjpeg.h. The A100, the H100 and later data centre GPUs have the hardware; any other runs kernels.
BACKENDS = _HARDWARE, _KERNELS = 3, 2
_SMOOTH_CHROMA, _INTERLEAVED_RGB, _FULL_CHROMA = 1 << 5, 5, 0


@functools.cache
def _library() -> ctypes.CDLL:
    for path in cuda.preload("nvjpeg"):
        return ctypes.CDLL(path)
    raise Unavailable("nvJPEG is not installed. Install it: pip install 'wtk[gpu-decode]'")


def _call(name: str, *arguments: object) -> None:
    cuda.check(name, getattr(_library(), name)(*arguments))


@functools.cache
def sample_files() -> list[bytes]:
    """One that is large in pixels and in bytes, and one of each other kind.

    A decoder stalls when it enlarges its buffers, and when it first needs the kernel for a kind of file.
    """

    def saved(image: Image.Image, **options: object) -> bytes:
        image.save(file := io.BytesIO(), "JPEG", quality=92, **options)
        return file.getvalue()

    noise = Image.frombytes("RGB", (1920, 128), random.Random(0).randbytes(1920 * 128 * 3))
    large, small = noise.crop((0, 0, 1920, 1080)), noise.crop((0, 0, 128, 128))
    others = [saved(small, subsampling="4:2:2"), saved(small, subsampling="4:2:0"), saved(small.convert("L"))]
    return [saved(large, subsampling="4:4:4"), *others]


class _Decoder:
    """nvJPEG's state and a stream, for one thread at a time."""

    def __init__(self, gpu: int, check: JpegCheck, pool: Pool) -> None:
        self._check, self._pool, self._stream = check, pool, cuda.Stream(gpu)
        self._room = np.empty(_ROOM, np.uint8)
        self._handle, self._state = ctypes.c_void_p(), ctypes.c_void_p()
        self._initialize = address_of(_library().nvjpegDecodeBatchedInitialize)
        self._decode = address_of(_library().nvjpegDecodeBatched)

    def open(self) -> None:
        library, stream, handle, state = _library(), self._stream, self._handle, self._state
        with stream:
            for backend in BACKENDS:
                if not (
                    status := library.nvjpegCreateEx(
                        backend, None, None, _SMOOTH_CHROMA, ctypes.byref(handle)
                    )
                ):
                    break
            cuda.check("nvjpegCreateEx", status)
            stream.on_close(functools.partial(library.nvjpegDestroy, handle))
            _call("nvjpegJpegStateCreate", handle, ctypes.byref(state))
            stream.on_close(functools.partial(library.nvjpegJpegStateDestroy, state))
            if backend == _HARDWARE:  # whatever the size, this makes it keep its buffers between calls
                _call(
                    "nvjpegDecodeBatchedPreAllocate", handle, state, 1, 1, 1, _FULL_CHROMA, _INTERLEAVED_RGB
                )

    def decode(self, images: Sequence[object], max_pixels: int, spins: bool) -> list[Pixels | None]:
        chosen = {
            at: file
            for at, file in enumerate(self._check.survey(images, self._room))
            if file and file[2].width * file[2].height <= max_pixels and max(file[2][:2]) <= MAX_SIDE
        }
        try:
            decoded = dict(zip(chosen, self.decode_all(list(chosen.values()), spins), strict=True))
        except cuda.CudaError:  # such as a file that it cannot parse, or no memory. Nothing says which file.
            decoded = {}
            for at, file in chosen.items():
                with suppress(cuda.CudaError):
                    (decoded[at],) = self.decode_all([file], spins)
        return list(map(decoded.get, range(len(images))))

    def decode_all(self, files: Sequence[Found], spins: bool = True) -> list[Pixels | None]:
        """None for each that is damaged."""
        if not files:
            return []
        stream, calls, count = self._stream, Calls(), len(files)
        addresses, sizes, headers = zip(*files, strict=True)
        images, targets = [], list[int]()
        for width, height, _, _ in headers:
            block = Block(self._pool, height * width * 3)
            images.append(
                DevicePixels(block.address, (height, width, 3), (width * 3, 3, 1), block, stream.gpu)
            )
            targets += (block.address, 0, 0, 0, width * 3, 0, 0, 0)  # four channels, and their pitches
        decoder, sources = (
            (self._handle.value or 0, self._state.value or 0),
            (calls.table(addresses), calls.table(sizes)),
        )
        calls.add(self._initialize, *decoder, count, 1, _INTERLEAVED_RGB)
        calls.add(self._decode, *decoder, *sources, calls.table(targets), stream.handle)
        are_whole = array("B", bytes(count))
        calls.add(self._check.function, count, *sources, are_whole.buffer_info()[0])  # while the GPU works
        calls.finish(stream, spins)
        return [
            upright(image, header.orientation) if is_whole else None
            for image, header, is_whole in zip(images, headers, are_whole, strict=True)
        ]

    def close(self) -> None:
        self._stream.close()


class JpegDecoder:
    """Thread-safe. Making one raises `Unavailable` with the cause if the GPU cannot decode."""

    def __init__(self, gpu: int = cuda.FIRST_GPU) -> None:
        _library()
        if (check := jpeg_check()) is None:
            raise Unavailable("wtk's check for damaged files is not compiled. Install a C compiler")
        self._idle, pool = SimpleQueue[_Decoder](), Pool(gpu)
        samples = list(filter(None, check.survey([Encoded("", each) for each in sample_files()])))
        with ExitStack() as opened:
            try:
                for _ in range(DECODERS):
                    decoder = _Decoder(gpu, check, pool)
                    opened.callback(decoder.close)
                    decoder.open()
                    decoder.decode_all(samples[:1] * CHUNK)
                    decoder.decode_all(samples[1:])
                    self._idle.put(decoder)
            except cuda.CudaError as error:
                raise Unavailable(f"nvJPEG does not start ({summarise(error)}). Run wtk doctor") from error
            self._opened = opened.pop_all()

    def decode(
        self, files: Sequence[object], max_pixels: int = MAX_PIXELS, spins: bool = True
    ) -> list[Pixels | None]:
        """Upright pixels of paths and `Encoded` files. None for other formats and damaged files."""
        decoder = self._idle.get()
        try:
            return decoder.decode(files, min(max_pixels, MAX_PIXELS), spins)
        finally:
            self._idle.put(decoder)

    def close(self) -> None:
        """No thread may be decoding."""
        self._opened.close()
        self._idle = SimpleQueue()  # and with them the pool
