"""Decoding a PyAV stream on the GPU."""

import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from toolkit.errors import BadInput, Unavailable
from toolkit.package.literals import Decode
from toolkit.runtime.gpu import cuda
from toolkit.runtime.gpu.calls import Calls
from toolkit.runtime.gpu.nvdec import CODECS, Format, Nvdec, run_together
from toolkit.runtime.gpu.pixels import DevicePixels
from toolkit.runtime.video.bitstream import DisplayOrder, StartCodes, decoded_alone, stated_format
from toolkit.runtime.video.opening import import_av, shown_width
from toolkit.runtime.video.pictures import is_hdr

log = logging.getLogger(__name__)

PACKETS = 8  # of a file, in one call to the GPU

_PIXEL_FORMATS = "yuv420p", "yuvj420p"
_FULL_RANGE = 2
_MOST_STAMPS = 1000  # a lost frame leaves its own behind

Stamped = tuple[DevicePixels, Any]


def is_likely(stream: Any) -> bool:
    """Whether the GPU will take it, as far as can be told without decoding it."""
    context = stream.codec_context
    is_known = context.codec.canonical_name in CODECS and context.pix_fmt in _PIXEL_FORMATS
    return is_known and not (context.width % 2 or context.height % 2)


class VideoDecoder:
    """`first` is a frame of the stream. Making one raises `Unavailable` if the GPU cannot decode it."""

    def __init__(self, stream: Any, first: Any, is_live: bool, gpu: int) -> None:
        self._codec = stream.codec_context.codec.canonical_name
        if self._codec not in CODECS:
            raise Unavailable(f"it is {self._codec}")
        self._stream, self._is_live, self._gpu = stream, is_live, gpu
        self._start_codes, self.engine = StartCodes(stream), self._engine_for(first, stream.codec_context)
        self._waiting: list[tuple[int, bytes]] = []
        self._numbering = DisplayOrder()
        self._format: bytes | None = None
        # By the number that NVDEC carries from a packet to a frame: its timestamp, and whether it is hidden.
        self._stamps: dict[int, tuple[Any, bool]] = {}

    def _engine_for(self, frame: Any, context: Any) -> Nvdec:
        width, height = context.width, context.height  # FFmpeg's own frames keep part of a crop at the left
        if frame.format.name not in _PIXEL_FORMATS or width % 2 or height % 2:
            raise Unavailable(f"it is {self._codec} in {frame.format.name}, {width}x{height}")
        colours = frame.colorspace, frame.color_range == _FULL_RANGE
        form = Format(self._codec, width, height, shown_width(self._stream, width), *colours)
        return Nvdec(form, self._is_live, self._gpu)

    def decode(self, packets: Iterable[Any]) -> Iterator[Stamped]:
        """Frames in the order of display, each with its timestamp."""
        try:
            yield from self._feed(packets)
        except (BadInput, import_av().FFmpegError):  # a file that is cut short still gives what was read
            yield from self._due(ends=True)
            raise
        yield from self._due(ends=True)

    def _feed(self, packets: Iterable[Any]) -> Iterator[Stamped]:
        for packet in (each for each in packets if each.size):
            yield from self.push(packet, packet.pts)
            if self._is_live or len(self._waiting) >= PACKETS:
                yield from self._due(ends=False)

    def push(self, packet: Any, stamp: Any) -> list[Stamped]:
        """It waits for `order`, and its frame gets this stamp. A new format gives the old one's frames."""
        number, is_key, frames = self._numbering.of(packet), packet.is_keyframe, []
        self._stamps[number] = stamp, packet.is_discard
        if not (content := self._start_codes.of(packet)):
            return []  # its frame never comes out, and so is counted as lost
        if is_key and (stated := stated_format(content, self._codec)):
            if self._format not in (None, stated):
                frames = self._due(ends=True)
                ended, self.engine = self.engine, self._engine_for(*decoded_alone(content, self._codec))
                ended.close()
            self._format = stated
        self._waiting.append((number, content))
        return frames

    def order(self, calls: Calls, ends: bool = False) -> Callable[[], list[Stamped]]:
        """As `Nvdec.order`, for the packets that wait."""
        packets, self._waiting = self._waiting, []
        numbered = self.engine.order(calls, packets, ends)

        def frames() -> list[Stamped]:
            found = [(pixels, *self._stamps.pop(number, (None, False))) for number, pixels in numbered()]
            while len(self._stamps) > _MOST_STAMPS:
                del self._stamps[next(iter(self._stamps))]
            # An edit list hides the frames from a key frame up to the cut.
            return [(pixels, stamp) for pixels, stamp, is_cut_out in found if not is_cut_out]

        return frames

    def _due(self, ends: bool) -> list[Stamped]:
        frames = self.order(calls := Calls(), ends)
        run_together(calls, [self.engine])
        return frames()

    def close(self) -> None:
        self.engine.close()


def gpu_decoder(
    stream: Any, first: Any, name: str, is_live: bool, decode: Decode, gpu: int
) -> VideoDecoder | None:
    """None if the CPU is to decode it."""
    if decode == "cpu" or cuda.probe(gpu)[0] is None:
        return None
    try:
        if is_hdr(first):
            raise Unavailable("it is HDR")
        return VideoDecoder(stream, first, is_live, gpu)
    except (Unavailable, cuda.CudaError) as error:
        if decode == "gpu":
            raise Unavailable(f"{name} cannot be decoded on the GPU: {error}. Decode on the cpu.") from error
        log.warning("%s is decoded on the CPU: %s.", name, error)
        return None
