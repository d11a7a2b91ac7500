"""From a container's packets to what NVDEC's parser takes."""

import re
from typing import Any

from toolkit.errors import Unavailable
from toolkit.runtime.video.opening import import_av

# The bytes of a key frame that hold its size and format: the sequence parameter set, or VP9's own header.
_FORMATS = {
    "h264": re.compile(rb"\x00\x00\x01[\x27\x47\x67](.*?)\x00+\x00\x01", re.DOTALL),
    "hevc": re.compile(rb"\x00\x00\x01\x42\x01(.*?)\x00+\x00\x01", re.DOTALL),
    "vp9": re.compile(rb"\x49\x83\x42(.{5})", re.DOTALL),
}
_START_CODE = b"\0\0\0\1"
_LENGTH_WIDTH_AT = {"h264": 4, "hevc": 21}  # in the codec's configuration record
_ROOM_BEFORE = 1 << 32  # for frames that are shown before the first to be decoded


class StartCodes:
    """NVDEC takes H.264 and HEVC with start codes, and their parameter sets among the packets.

    MP4 and Matroska store lengths. RTSP has start codes, but may give those sets only in its description.
    """

    def __init__(self, stream: Any) -> None:
        from av.bitstream import BitStreamFilterContext

        codec, record = stream.codec_context.codec.canonical_name, stream.codec_context.extradata or b""
        at = _LENGTH_WIDTH_AT.get(codec, len(record))
        has_lengths = at < len(record) and not record.startswith((_START_CODE, _START_CODE[1:]))
        self._width = record[at] % 4 + 1 if has_lengths else 0
        self._codec, self._has_begun = codec, False
        self._parameter_sets = record if codec in _LENGTH_WIDTH_AT and not has_lengths else b""
        self._filter = BitStreamFilterContext(f"{codec}_mp4toannexb" if has_lengths else "null", stream)

    def of(self, packet: Any) -> bytes:
        """Empty if the packet is damaged."""
        if self._has_begun and not packet.is_keyframe:
            return _with_start_codes(bytes(packet), self._width) if self._width else bytes(packet)
        is_first = not self._has_begun
        self._has_begun |= packet.is_keyframe
        # FFmpeg's filter adds the parameter sets. It gives up the GIL three times, so only these use it.
        try:
            content = b"".join(map(bytes, self._filter.filter(packet)))
        except import_av().FFmpegError:
            return b""
        lacks_sets = is_first and not stated_format(content, self._codec)
        return self._parameter_sets + content if lacks_sets else content


def _with_start_codes(content: bytes, width: int) -> bytes:
    parts, end = list[bytes](), 0
    while end < len(content):
        start = end + width
        end = start + int.from_bytes(content[end:start])
        parts += _START_CODE, content[start:end]
    return b"".join(parts) if end == len(content) else b""


def stated_format(key_frame: bytes, codec: str) -> bytes | None:
    """Bytes that change when the video's size or colours do, if this packet states them."""
    found = _FORMATS[codec].search(key_frame, 0, 4096)
    return found[1] if found else None


class DisplayOrder:
    """Numbers that rise in the order of display. NVDEC hands them to its frames in rising order."""

    def __init__(self) -> None:
        self._greatest = 0
        self._offset: int | None = None
        self._last_dts: int | None = None

    def of(self, packet: Any) -> int:
        pts, dts = packet.pts, packet.dts
        has_restarted = dts is not None and self._last_dts is not None and dts < self._last_dts
        if pts is not None and (self._offset is None or has_restarted):
            self._offset = self._greatest + _ROOM_BEFORE - pts
        number: int = self._greatest + 1 if pts is None else pts + self._offset
        self._greatest, self._last_dts = max(self._greatest, number), dts
        return number


def decoded_alone(key_frame: bytes, codec: str) -> tuple[Any, Any]:
    """Its frame, and the codec's context."""
    av = import_av()
    decoder: Any = av.CodecContext.create(codec, "r")
    for frame in [*decoder.decode(av.Packet(key_frame)), *decoder.decode()]:
        return frame, decoder
    raise Unavailable("its format changes at a frame that cannot be decoded")
