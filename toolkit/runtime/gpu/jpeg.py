"""Decoding JPEG files on the GPU. The threads in jpeg_decoders.c do all but the bookkeeping."""

import ctypes
import functools
import io
import mmap
import os
import random
import threading
from array import array
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from PIL import Image

from toolkit.errors import Unavailable, summarise
from toolkit.images.decoding import Encoded, orientation, read_file
from toolkit.runtime.gpu import cuda, jpeg_check, native, nvjpeg
from toolkit.runtime.gpu.calls import Calls, address_of, address_of_bytes
from toolkit.runtime.gpu.memory import Block, MemoryPool
from toolkit.runtime.gpu.pixels import DevicePixels, Pixels, upright
from toolkit.system.threads import daemons, join_briefly

SOURCE = Path(__file__).with_name("jpeg_decoders.c")
THREAD_NAME = "wtk-jpeg"
DECODERS = 8
MOST_STARTED = 4 * DECODERS  # each has its pixels' memory from the start
MAX_PIXELS = 13_000_000  # some 70 decoded images may wait. This admits a phone's 12 million.

_ROOM = 64 << 20  # for a file, and again for its check. Only what they use of it takes memory.
_LEAST_GUESS = 2 << 20  # bytes of pixels. A guess that is too low sends the file round again.
_DECODED, _NEEDS_ROOM = 1, 3


@functools.cache
def sample_files() -> list[Encoded]:
    """One that is large in pixels and in bytes, and one of each other kind.

    A decoder stalls when it enlarges its buffers, and when it first needs the kernel for a kind of file.
    """

    def saved(image: Image.Image, **options: object) -> Encoded:
        image.save(file := io.BytesIO(), "JPEG", quality=92, **options)
        return Encoded("A sample", file.getvalue())

    noise = Image.frombytes("RGB", (1920, 128), random.Random(0).randbytes(1920 * 128 * 3))
    large, small = noise.crop((0, 0, 1920, 1080)), noise.crop((0, 0, 128, 128))
    others = [saved(small, subsampling="4:2:2"), saved(small, subsampling="4:2:0"), saved(small.convert("L"))]
    return [saved(large, subsampling="4:4:4"), *others]


class _Ticket:
    """One file's way through C. It holds all the memory that C reads and writes for that."""

    __slots__ = "_words", "address", "block", "content", "file", "needed"

    def __init__(self, file: Any, content: bytes, needed: int, *options: int) -> None:
        self.file, self.content, self.needed = file, content, needed
        self.block: Block | None = None
        size = len(content) if type(file) is Encoded else 0
        self._words = array("q", (address_of_bytes(content), size, 0, 0, *options, 0, 0, 0, 0, 0, 0, 0))
        self.address = self._words.buffer_info()[0]

    def give(self, block: Block | None) -> None:
        if block:
            self.block, self._words[2], self._words[3] = block, block.address, block.size

    def wants_room(self) -> bool:
        """Once it has finished. It is then to be given `needed` bytes, and posted again."""
        outcome, width, height = self._words[7:10]
        self.needed = 3 * width * height
        return outcome == _NEEDS_ROOM

    def pixels(self, gpu: int) -> Pixels | None:
        outcome, width, height, may_be_turned = self._words[7:11]
        if outcome != _DECODED or self.block is None:
            return None
        stored = DevicePixels(self.block.address, (height, width, 3), (width * 3, 3, 1), self.block, gpu)
        if not may_be_turned:
            return stored
        with suppress(Exception):  # the CPU's decoder then says what is wrong with it
            file = self.file if type(self.file) is Encoded else read_file(self.file)
            return upright(stored, orientation(file)) if isinstance(file, Encoded) else None
        return None


class JpegDecoder:
    """Thread-safe. Making one raises `Unavailable` with the cause if the GPU cannot decode.

    It takes paths and `Encoded` files, and gives upright pixels, or None for other formats and damaged files.
    """

    def __init__(self, gpu: int = cuda.FIRST_GPU) -> None:
        nvjpeg.library()
        library, check = native.library(SOURCE), jpeg_check.jpeg_check()
        if library is None or check is None:
            raise Unavailable("wtk's C code is not compiled. Install a C compiler")
        self._library, self._check, self._gpu, self._memory = library, check, gpu, MemoryPool(gpu)
        self._pool = (ctypes.c_uint64 * (library.pool_bytes() // 8))()
        # It never waits, so it keeps the GIL.
        self._post = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64)(("pool_post", library))
        self._decode, self._finished = address_of(library.pool_decode), (ctypes.c_uint64 * MOST_STARTED)()
        self._started: dict[int, tuple[_Ticket, Any]] = {}  # by address, each with its caller's key
        self._guess = _LEAST_GUESS  # for a path, whose header only C reads
        with ExitStack() as opened:
            try:
                self._open(opened)
            except cuda.CudaError as error:
                raise Unavailable(f"nvJPEG does not start ({summarise(error)}). Run wtk doctor") from error
            self._opened = opened.pop_all()

    def _open(self, opened: ExitStack) -> None:
        self._stream = cuda.Stream(self._gpu)
        opened.callback(self._stream.close)
        shared, decoders = nvjpeg.open_library(self._stream), []
        for _ in range(DECODERS + 1):  # the last is for callers' own threads
            opened.callback((stream := cuda.Stream(self._gpu)).close)
            memory = opened.enter_context(mmap.mmap(-1, 2 * _ROOM, mmap.MAP_PRIVATE))
            start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
            further = *self._check.functions, start, start + _ROOM, _ROOM
            self._own = nvjpeg.open_decoder(stream, shared) + array("q", further)
            if any(self.decode([file])[0] is None for file in sample_files()):
                raise cuda.CudaError("it cannot decode a plain file")
            decoders.append(self._own)
        threads: list[threading.Thread] = []
        opened.callback(join_briefly, threads)
        opened.callback(self._library.pool_stop, self._pool)
        for decoder in decoders[:-1]:
            threads += daemons(1, THREAD_NAME, _serve, self._library, self._pool, decoder, self._gpu)
        self.decode(sample_files()[1:2] * MOST_STARTED)  # each thread's first calls

    def _ticket(self, file: Any, most: int, workers: int, is_urgent: bool) -> _Ticket | None:
        if type(file) is Encoded:
            content, needed = file.content, 3 * self._check.pixels(file.content)
        else:
            content, needed = _path(file), self._guess
        if not (content and needed) or (type(file) is Encoded and needed > 3 * most):
            return None
        return _Ticket(file, content, needed, most, workers, is_urgent)

    def _make_room(self, ticket: _Ticket) -> bool:
        with suppress(cuda.CudaError):
            ticket.give(self._memory.block(ticket.needed))
            return True
        return False

    def _is_to_be_repeated(self, ticket: _Ticket) -> bool:
        wants_room = ticket.wants_room()
        if ticket.needed:
            self._guess = max(_LEAST_GUESS, min(ticket.needed, 3 * MAX_PIXELS))
        return wants_room and self._make_room(ticket)

    def decode(self, files: Sequence[object], max_pixels: int = MAX_PIXELS) -> list[Pixels | None]:
        """Side by side: the first on this thread, if no other caller is decoding."""
        tickets = [self._ticket(file, max_pixels, DECODERS, is_urgent=True) for file in files]
        left = [ticket for ticket in tickets if ticket and self._make_room(ticket)]
        while left:
            calls, own = Calls(), self._own.buffer_info()[0]
            table = calls.table([ticket.address for ticket in left])
            calls.add(self._decode, ctypes.addressof(self._pool), own, table, len(left))
            calls.run(self._stream)
            left = [ticket for ticket in left if self._is_to_be_repeated(ticket)]
        return [ticket.pixels(self._gpu) if ticket else None for ticket in tickets]

    def start(self, file: object, key: object, max_pixels: int, workers: int, is_urgent: bool) -> bool:
        """Whether `finished` will give it, with its key. This never waits, not even to allocate."""
        if ticket := self._ticket(file, max_pixels, workers, is_urgent):
            ticket.give(self._memory.idle_block(ticket.needed))
            self._started[ticket.address] = ticket, key
            self._post(self._pool, ticket.address)
        return ticket is not None

    def finished(self) -> list[tuple[Any, Pixels | None]]:
        """For one thread, while a file is started. It waits for C, and may give none."""
        done = []
        for address in self._finished[: self._library.pool_collect(self._pool, self._finished, MOST_STARTED)]:
            ticket, key = self._started[address]
            if self._is_to_be_repeated(ticket):
                self._post(self._pool, address)
            else:
                done.append((key, ticket.pixels(self._gpu)))
                del self._started[address]
        return done

    def close(self) -> None:
        """No thread may be decoding."""
        self._opened.close()
        self._memory = MemoryPool(self._gpu)  # which lets go of the old one's slabs


def _serve(library: ctypes.CDLL, pool: ctypes.Array, decoder: array, gpu: int) -> None:
    with cuda.context(gpu):
        library.pool_serve(pool, ctypes.c_void_p(decoder.buffer_info()[0]))


def _path(image: Any) -> bytes:
    """Empty for anything that C cannot take as one."""
    try:
        path = os.fsencode(image)
    except Exception:  # the CPU's decoder then says what is wrong with it
        return b""
    return b"" if b"\0" in path else path
