"""Decoding a PyAV stream on the GPU."""

from collections.abc import Iterable, Iterator
from typing import Any

from toolkit.errors import BadInput, Unavailable
from toolkit.runtime.gpu.nvdec import CODECS, Format, Nvdec
from toolkit.runtime.gpu.pixels import DevicePixels
from toolkit.runtime.video.bitstream import StartCodes, decoded_alone, numbered, stated_format
from toolkit.runtime.video.opening import import_av, shown_width

PACKETS = 8  # of a file, in one call to the GPU

_PIXEL_FORMATS = "yuv420p", "yuvj420p"
_FULL_RANGE = 2
_MOST_STAMPS = 1000  # a lost frame leaves its own behind

Stamped = tuple[DevicePixels, int | None]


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
        self._start_codes, self._engine = StartCodes(stream), self._engine_for(first, stream.codec_context)
        self._waiting: list[tuple[int, bytes]] = []
        # By the number that NVDEC carries from a packet to a frame: its timestamp, and whether it is hidden.
        self._stamps: dict[int, tuple[int | None, bool]] = {}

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
        known = None
        for number, packet in numbered(each for each in packets if each.size):
            self._stamps[number], is_key = (packet.pts, packet.is_discard), packet.is_keyframe
            if not (content := self._start_codes.of(packet)):
                continue  # its frame never comes out, and so is counted as lost
            if is_key and (stated := stated_format(content, self._codec)):
                if known and stated != known:
                    yield from self._due(ends=True)
                    ended, self._engine = self._engine, self._engine_for(*decoded_alone(content, self._codec))
                    ended.close()
                known = stated
            self._waiting.append((number, content))
            if self._is_live or len(self._waiting) == PACKETS:
                yield from self._due(ends=False)

    def _due(self, ends: bool) -> list[Stamped]:
        packets, self._waiting, frames = self._waiting, [], []
        for number, pixels in self._engine.decode(packets, ends):
            stamp, is_cut_out = self._stamps.pop(number, (None, False))
            if not is_cut_out:  # an edit list hides the frames from a key frame up to the cut
                frames.append((pixels, stamp))
        while len(self._stamps) > _MOST_STAMPS:
            del self._stamps[next(iter(self._stamps))]
        return frames

    def close(self) -> None:
        self._engine.close()
