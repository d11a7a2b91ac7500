"""The GPU's NVDEC engine, through the driver's own library."""

import ctypes
import functools
import math
import struct
from array import array
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.errors import Unavailable
from toolkit.runtime.gpu import cuda, native
from toolkit.runtime.gpu.calls import Calls, address_in, address_of, address_of_bytes, driver
from toolkit.runtime.gpu.kernels import Kernel
from toolkit.runtime.gpu.memory import Block, shared_pool
from toolkit.runtime.gpu.pixels import DevicePixels

SOURCE = Path(__file__).with_name("nvdec.c")
CODECS = {"h264": 4, "hevc": 8, "vp9": 10}  # the driver's numbers
DELAY = 4  # frames by which a file's decoding runs ahead. That is faster, and a camera cannot afford it.

_FUNCTIONS = ["CreateVideoParser", "ParseVideoData", "DestroyVideoParser", "CreateDecoder", "DecodePicture"]
_FUNCTIONS += ["MapVideoFrame64", "UnmapVideoFrame64", "DestroyDecoder"]
_CAPABILITIES = struct.Struct("ii16x?3x3I2H44x")
_END_OF_STREAM, _NUMBERED, _END_OF_PICTURE = 1, 2, 8
_MOST_HELD = 32  # frames that the parser can keep back
# The shares of red and blue in luma, by FFmpeg's number for the colour space. BT.601 is the default.
_SHARES = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}


Numbered = list[tuple[int, DevicePixels]]  # frames, each with its packet's number


class Format(NamedTuple):
    """Of a video in 8-bit 4:2:0."""

    codec: str
    width: int
    height: int
    shown_width: int  # once its pixels are square
    colour_space: int
    is_full_range: bool


def colour_fields(space: int, is_full_range: bool) -> list[int]:
    """The last numbers of nv12.cu's Job."""
    red, blue = _SHARES.get(space, (0.299, 0.114))
    black, gain, chroma = (0, 1.0, 1.0) if is_full_range else (16, 255 / 219, 255 / 224)
    red_v, blue_u, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    factors = gain, red_v, blue_u * blue / green, red_v * red / green, blue_u
    return [black, *(round(factor * 65536) for factor in factors)]


@functools.cache
def _drivers_library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libnvcuvid.so.1")
    except OSError as error:
        raise Unavailable(
            "the driver's libnvcuvid does not load; a container needs NVIDIA's video capability"
        ) from error


@functools.cache
def _limits(gpu: int, codec: str) -> tuple[range, range, int]:
    """The widths and the heights that this GPU decodes, and the most blocks of 16x16."""
    asked = ctypes.create_string_buffer(_CAPABILITIES.pack(CODECS[codec], 1, *[0] * 6), _CAPABILITIES.size)
    with cuda.context(gpu):
        cuda.check("cuvidGetDecoderCaps", _drivers_library().cuvidGetDecoderCaps(asked))
    *_, is_supported, widest, highest, blocks, narrowest, lowest = _CAPABILITIES.unpack(asked.raw)
    return range(narrowest, widest + 1), range(lowest, highest + 1), blocks if is_supported else 0


@functools.cache
def _kernel(gpu: int) -> int:
    """For the life of the process, since unloading it would make the whole device wait."""
    with (owner := cuda.Stream(gpu)):
        return Kernel(owner, "nv12", "to_rgb", 0).function


class Nvdec:
    """Decodes frames of one format. Making one raises `Unavailable` if the GPU cannot."""

    def __init__(self, form: Format, is_live: bool, gpu: int) -> None:
        widths, heights, blocks = _limits(gpu, form.codec)
        if form.width not in widths or form.height not in heights or form.width * form.height > 256 * blocks:
            raise Unavailable(f"this GPU does not decode {form.codec} at {form.width}x{form.height}")
        if (library := native.library(SOURCE)) is None:
            raise Unavailable("wtk's C code is not compiled; install a C compiler")
        self._decode, self._close = address_of(library.video_decode), address_of(library.video_close)
        self._shape, self._flags = (form.height, form.shown_width, 3), _NUMBERED | _END_OF_PICTURE * is_live
        self._pool, self._blocks = shared_pool(gpu), list[Block]()
        self._callback = ctypes.CFUNCTYPE(None, ctypes.POINTER(ctypes.c_uint64))(self._allocate_for_c)
        kernel, self.stream = _kernel(gpu), cuda.Stream(gpu)
        fields = [address_of(getattr(_drivers_library(), f"cuvid{name}")) for name in _FUNCTIONS]
        fields += driver("cuLaunchKernel"), address_in(self._callback)
        fields += kernel, self.stream.handle, CODECS[form.codec]
        fields += 0 if is_live else DELAY, 0, 0, 0, 0, form.width, form.height, form.shown_width
        fields += colour_fields(form.colour_space, form.is_full_range)
        self._video = (ctypes.c_int64 * (library.video_bytes() // 8))(*fields)

    def _allocate(self) -> int:
        self._blocks.append(self._pool.block(math.prod(self._shape)))
        return self._blocks[-1].address

    def _allocate_for_c(self, address: Any) -> None:
        """Any failure leaves the address at 0. A returned value would be rubbish after an exception."""
        with suppress(cuda.CudaError):
            address[0] = self._allocate()

    def order(self, calls: Calls, packets: Sequence[tuple[int, bytes]], ends: bool) -> Callable[[], Numbered]:
        """Once `run_together` has made the calls, this gives the frames that came due, or raises.

        If it `ends`, those are all the rest.
        """
        fields, strides = list[int](), (self._shape[1] * 3, 3, 1)
        room, outcome = len(packets) + _MOST_HELD, array("q", [0, 0])
        targets = array("q", bytes(16 * room))
        for at, (number, content) in enumerate(packets):
            fields += self._flags, len(content), address_of_bytes(content), number
            targets[2 * at] = self._allocate()
        fields += [_END_OF_STREAM, 0, 0, 0] if ends else []
        tables = (
            calls.table(fields),
            len(fields) // 4,
            targets.buffer_info()[0],
            room,
            outcome.buffer_info()[0],
        )
        calls.add(self._decode, ctypes.addressof(self._video), *tables)
        calls.keep((packets, targets, outcome))

        def frames() -> Numbered:
            filled, self._blocks = self._blocks[: outcome[0]], []
            cuda.check("video_decode", outcome[1])
            return [
                (number, DevicePixels(block.address, self._shape, strides, block, self.stream.gpu))
                for number, block in zip(targets[1::2], filled, strict=False)
            ]

        return frames

    def close(self) -> None:
        calls = Calls()
        calls.add(self._close, ctypes.addressof(self._video))
        calls.run(self.stream)
        self.stream.close()
        del self._callback, self._pool, self._blocks  # now, though the callback holds this in a cycle


def run_together(calls: Calls, decoders: Sequence[Nvdec]) -> None:
    """What these have ordered, in one turn at the GIL."""
    for each in decoders[1:]:
        calls.sleep_for(each.stream)
    calls.finish(decoders[0].stream, spins=False)
