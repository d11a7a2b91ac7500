"""Decoding video on the GPU's NVDEC engine, with PyNvVideoCodec."""

import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator
from typing import Any

from toolkit.errors import BadInput, Unavailable, summarise
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import Calls
from toolkit.runtime.gpu.kernels import Kernel
from toolkit.runtime.gpu.pixels import Block, DevicePixels, shared_pool
from toolkit.runtime.video.opening import import_av, shown_width

_CODECS = {"h264": "H264", "hevc": "HEVC", "vp9": "VP9"}
_PIXEL_FORMATS = "yuv420p", "yuvj420p"
# The bytes of a key frame that hold its size and format: the sequence parameter set, or VP9's own header.
_FORMATS = {
    "h264": re.compile(rb"\x00\x00\x01[\x27\x47\x67](.*?)\x00+\x00\x01", re.DOTALL),
    "hevc": re.compile(rb"\x00\x00\x01\x42\x01(.*?)\x00+\x00\x01", re.DOTALL),
    "vp9": re.compile(rb"\x49\x83\x42(.{5})", re.DOTALL),
}
# The shares of red and blue in luma, by FFmpeg's number for the colour space. BT.601 is the default.
_SHARES = {1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}
_FULL_RANGE = 2
_BLOCK = 32, 8
_ROOM_BEFORE = 1 << 32  # for frames that are shown before the first to be decoded
# NVDEC carries a number from each packet to a frame. By that: the timestamp, and whether it is hidden.
_Stamps = dict[int, tuple[int | None, bool]]


def is_likely(stream: Any) -> bool:
    """Whether the GPU will take a PyAV stream, as far as can be told without decoding it."""
    context = stream.codec_context
    is_known = context.codec.canonical_name in _CODECS and context.pix_fmt in _PIXEL_FORMATS
    return is_known and importlib.util.find_spec("PyNvVideoCodec") is not None


def colour_fields(space: int, is_full_range: bool) -> list[int]:
    """The last numbers of nv12.cu's Job."""
    red, blue = _SHARES.get(space, (0.299, 0.114))
    black, gain, chroma = (0, 1.0, 1.0) if is_full_range else (16, 255 / 219, 255 / 224)
    red_v, blue_u, green = 2 * (1 - red) * chroma, 2 * (1 - blue) * chroma, 1 - red - blue
    factors = gain, red_v, blue_u * blue / green, red_v * red / green, blue_u
    return [black, *(round(factor * 65536) for factor in factors)]


def stated_format(packet: Any, codec: str) -> bytes | None:
    """Bytes that change when the video's size or colours do, if this packet states them."""
    found = _FORMATS[codec].search(memoryview(packet)[:4096]) if packet.is_keyframe else None
    return bytes(found[1]) if found else None


def numbered(packets: Iterable[Any]) -> Iterator[tuple[int, Any]]:
    """With numbers that rise in the order of display. NVDEC hands them to its frames in rising order."""
    greatest, offset, last_dts = 0, None, None
    for packet in packets:
        has_restarted = None not in (packet.dts, last_dts) and packet.dts < last_dts
        if packet.pts is not None and (offset is None or has_restarted):
            offset = greatest + _ROOM_BEFORE - packet.pts
        number = greatest + 1 if packet.pts is None else packet.pts + offset
        greatest, last_dts = max(greatest, number), packet.dts
        yield number, packet


def decoded_alone(key_frame: Any, codec: str) -> Any:
    av = import_av()
    decoder: Any = av.CodecContext.create(codec, "r")
    for frame in [*decoder.decode(av.Packet(bytes(key_frame))), *decoder.decode()]:
        return frame
    raise Unavailable("its format changes at a frame that cannot be decoded")


@functools.cache
def _limits(library: Any, gpu: int, kind: object) -> Any:
    return library.GetDecoderCaps(gpu, kind, library.cudaVideoChromaFormat(1), 8)


class VideoDecoder:
    """For a PyAV stream, of which `first` is a frame. Raises `Unavailable` if the GPU cannot decode it."""

    def __init__(self, stream: Any, first: Any, is_live: bool, gpu: int) -> None:
        from av.bitstream import BitStreamFilterContext

        self._codec = codec = stream.codec_context.codec.canonical_name
        if codec not in _CODECS:
            raise Unavailable(f"it is {codec}")
        try:
            import PyNvVideoCodec as library
        except (ImportError, RuntimeError) as error:
            raise Unavailable(
                f"PyNvVideoCodec does not load ({summarise(error)}); install wtk[gpu-decode]"
            ) from error
        self._library, self._is_live, self._video = library, is_live, stream
        self.failures = library.PyNvVCException, library.PyNvVCExceptionUnsupported, RuntimeError, Unavailable
        # NVDEC takes H.264 and HEVC with start codes, where MP4 and Matroska store lengths.
        self._filter = BitStreamFilterContext("null" if codec == "vp9" else f"{codec}_mp4toannexb", stream)
        self._pool, self._stream = shared_pool(gpu), cuda.Stream(gpu)
        try:
            with self._stream:
                self._kernel = Kernel(self._stream, "nv12", "to_rgb", 12)
            self._start(first)
        except Exception as error:
            self._stream.close()
            raise error if isinstance(error, Unavailable) else Unavailable(summarise(error)) from None

    def _start(self, first: Any) -> None:
        """A new decoder, for frames like this one."""
        library, codec, width, height = self._library, self._codec, first.width, first.height
        if first.format.name not in _PIXEL_FORMATS or width % 2 or height % 2:
            raise Unavailable(f"it is {codec} in {first.format.name}, {width}x{height}")
        kind = getattr(library.cudaVideoCodec, _CODECS[codec])
        self._colours = colour_fields(first.colorspace, first.color_range == _FULL_RANGE)
        with self._stream:
            limits, sides = _limits(library, self._stream.gpu, kind), (("width", width), ("height", height))
            if not all(limits[f"{side}_min"] <= n <= limits[f"{side}_max"] for side, n in sides):
                raise Unavailable(f"this GPU does not decode {codec} at {width}x{height}")
            self._decoder = library.CreateDecoder(
                gpuid=self._stream.gpu,
                codec=kind,
                cudacontext=cuda.primary_context(self._stream.gpu),
                cudastream=self._stream.handle,
                usedevicememory=True,
                # By default it works four frames behind, which is faster, and which a camera cannot afford.
                latency=getattr(library.DisplayDecodeLatencyType, "LOW" if self._is_live else "NATIVE"),
            )

    def decode(self, packets: Iterable[Any]) -> Iterator[tuple[DevicePixels, int | None]]:
        """Frames in the order of display, each with its timestamp."""
        stamps: _Stamps = {}
        try:
            yield from self._feed(packets, stamps)
        except BadInput:  # a file that is cut short still gives the frames that the decoder holds
            yield from self._frames(self._library.PacketData(), stamps)
            raise
        yield from self._frames(self._library.PacketData(), stamps)

    def _feed(self, packets: Iterable[Any], stamps: _Stamps) -> Iterator[tuple[DevicePixels, int | None]]:
        known = None
        for number, packet in numbered(each for each in packets if each.size):
            stamps[number] = packet.pts, packet.is_discard
            try:
                parts = self._filter.filter(packet)
            except import_av().FFmpegError:  # its frame never comes out, and so is counted as lost
                continue
            for part in parts:
                stated = stated_format(part, self._codec) or known
                if known and stated != known:  # one decoder scales every frame to the first size, or fails
                    yield from self._frames(self._library.PacketData(), stamps)
                    self._start(decoded_alone(part, self._codec))
                known, data = stated, self._library.PacketData()
                data.bsl_data, data.bsl, data.pts = part.buffer_ptr, part.size, number
                data.decode_flag = int(self._library.VideoPacketFlag.ENDOFPICTURE) * self._is_live
                yield from self._frames(data, stamps)

    def _frames(self, data: object, stamps: _Stamps) -> list[tuple[DevicePixels, int | None]]:
        frames, calls = [], Calls()
        for surface in self._decoder.Decode(data):
            stamp, is_cut_out = stamps.pop(surface.getPTS(), (None, False))
            if not is_cut_out:  # an edit list hides the frames from a key frame up to the cut
                frames.append((self._to_rgb(calls, surface), stamp))
        if frames:
            calls.finish(self._stream)  # the next call writes over the surfaces
        return frames

    def _to_rgb(self, calls: Calls, surface: Any) -> DevicePixels:
        height, stored = surface.shape[0] * 2 // 3, surface.shape[1]
        width = shown_width(self._video, stored)
        block = Block(self._pool, height * width * 3)
        fields = [
            surface.GetPtrToPlane(0),
            surface.GetPtrToPlane(1),
            block.address,
            stored,
            height,
            width,
            *self._colours,
        ]
        grid = -(-width // _BLOCK[0]), -(-height // _BLOCK[1]), 1
        self._kernel.launch(calls, self._kernel.arguments(calls, fields), grid, _BLOCK, self._stream.handle)
        return DevicePixels(block.address, (height, width, 3), (width * 3, 3, 1), block, self._stream.gpu)

    def close(self) -> None:
        with self._stream:
            del self._decoder
        self._stream.close()
