"""Decoding JPEG files on the GPU, with nvJPEG."""

import ctypes
import functools
import io
import random
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import SimpleQueue

from PIL import Image

from toolkit.errors import Unavailable, summarise
from toolkit.images.decoding import Encoded
from toolkit.images.jpeg import JpegHeader
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import Calls, address_of
from toolkit.runtime.gpu.jpeg_check import JpegCheck, jpeg_check
from toolkit.runtime.gpu.pixels import Block, DevicePixels, Pixels, Pool, upright
from toolkit.runtime.gpu.resizing import MAX_SIDE

CHUNK = 8  # files a call, which keeps the GPU's several engines busy
DECODERS = 4
MAX_PIXELS = 13_000_000  # some 70 decoded images may wait. This admits a phone's 12 million.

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

    def decode(self, files: Sequence[tuple[bytes, JpegHeader]], spins: bool) -> list[Pixels | None]:
        stream, calls, count = self._stream, Calls(), len(files)
        decoder = self._handle.value or 0, self._state.value or 0
        with stream:
            images = [self._blank(header) for _, header in files]
            calls.keep(contents := (ctypes.c_char_p * count)(*(content for content, _ in files)))
            sources = ctypes.addressof(contents), calls.table([len(content) for content, _ in files])
            # An nvjpegImage_t is the addresses of four channels, and then their pitches.
            targets = [word for each in images for word in (each.address, 0, 0, 0, each.strides[0], 0, 0, 0)]
            calls.add(self._initialize, *decoder, count, 1, _INTERLEAVED_RGB)
            calls.add(self._decode, *decoder, *sources, calls.table(targets), stream.handle)
            are_whole = (ctypes.c_bool * count)()
            calls.add(
                self._check.function, count, *sources, ctypes.addressof(are_whole)
            )  # while the GPU works
            calls.finish(stream, spins)
        return [
            upright(image, header.orientation) if is_whole else None
            for image, (_, header), is_whole in zip(images, files, are_whole, strict=True)
        ]

    def _blank(self, header: JpegHeader) -> DevicePixels:
        block, pitch = Block(self._pool, header.height * header.width * 3), header.width * 3
        return DevicePixels(
            block.address, (header.height, header.width, 3), (pitch, 3, 1), block, self._pool.gpu
        )

    def close(self) -> None:
        self._stream.close()


class JpegDecoder:
    """Thread-safe. Making one raises `Unavailable` with the cause if the GPU cannot decode."""

    def __init__(self, gpu: int = cuda.FIRST_GPU) -> None:
        _library()
        if (check := jpeg_check()) is None:
            raise Unavailable("wtk's check for damaged files is not compiled. Install a C compiler")
        self._check, self._idle, pool = check, SimpleQueue[_Decoder](), Pool(gpu)
        samples = [(each, header) for each in sample_files() if (header := check.header(Encoded("", each)))]
        with ExitStack() as opened:
            try:
                for _ in range(DECODERS):
                    decoder = _Decoder(gpu, check, pool)
                    opened.callback(decoder.close)
                    decoder.open()
                    decoder.decode(samples[:1] * CHUNK, spins=True)
                    decoder.decode(samples[1:], spins=True)
                    self._idle.put(decoder)
            except cuda.CudaError as error:
                raise Unavailable(f"nvJPEG does not start ({summarise(error)}). Run wtk doctor") from error
            self._opened = opened.pop_all()

    def decode(
        self, files: Sequence[object], max_pixels: int = MAX_PIXELS, spins: bool = True
    ) -> list[Pixels | None]:
        """Upright pixels, or None for each that is left to the CPU: other formats, and damaged files."""
        chosen = {
            at: (file.content, header)
            for at, file in enumerate(files)
            if isinstance(file, Encoded)
            and (header := self._check.header(file))
            and header.width * header.height <= min(max_pixels, MAX_PIXELS)
            and max(header.width, header.height) <= MAX_SIDE
        }
        decoded = dict(zip(chosen, self._decode(list(chosen.values()), spins), strict=True)) if chosen else {}
        return list(map(decoded.get, range(len(files))))

    def _decode(self, files: Sequence[tuple[bytes, JpegHeader]], spins: bool) -> list[Pixels | None]:
        decoder = self._idle.get()
        try:
            with suppress(cuda.CudaError):  # such as a file that it cannot parse, or no memory
                return decoder.decode(files, spins)
        finally:
            self._idle.put(decoder)
        # Nothing says which file was at fault.
        return [None] if len(files) == 1 else [self._decode([file], spins)[0] for file in files]

    def close(self) -> None:
        """No thread may be decoding."""
        self._opened.close()
        self._idle = SimpleQueue()  # and with them the pool
