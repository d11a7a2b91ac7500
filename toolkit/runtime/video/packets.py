"""A video's packets, and the count of its frames that damage has cost. FFmpeg skips damage without a word."""

import logging
import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit.errors import BadInput
from toolkit.runtime.video.opening import import_av

log = logging.getLogger(__name__)

_MOST_FAILURES = 100  # to read a packet, in a row
_MOST_FRAMING = 64  # bytes between two packets, in a container that stores them whole
_FEW_HOLES = 3
_PLACEHOLDER_BYTES = 19  # MPEG-4 marks a frame that it leaves out with a packet of at most this size
_STORED_WHOLE = "matroska", "avi", "flv"
# Others have packets that are no frames, such as VP8's hidden references.
_A_FRAME_A_PACKET = {"h264", "hevc", "av1", "vp9", "mjpeg", "mpeg1video", "mpeg2video", "mpeg4", "prores"}


class Packets:
    """Iterate over it once. The last packet, an empty one, flushes the decoder."""

    def __init__(self, stream: Any, name: str, is_live: bool) -> None:
        self._stream, self._name, self._is_live = stream, name, is_live
        self._kind, self._codec = stream.container.format.name, stream.codec_context.codec.canonical_name
        self._count = self._due = self._refused = 0  # packets: all, those that hold a frame, and bad ones
        self._stamps = array("q")  # a camera's would grow for ever, and are not kept
        self._reach_s = self._own_reach_s = 0.0  # where the longest stream ends, and this one
        self._has_gap = self._is_cut = False
        # An AVI that has lost its index lists only the few packets that opening it has read.
        entries = stream.index_entries if "mp4" in self._kind or "avi" in self._kind else ()
        is_whole = len(entries) and (
            "mp4" in self._kind or entries[len(entries) - 1].timestamp >= stream.frames - 1
        )
        self._indexed, self.lost = len(entries) if is_whole else 0, 0

    def __iter__(self) -> Iterator[Any]:
        first_key = None
        for packet in self._of_every_stream():
            end_s = (
                0 if packet.pts is None else float((packet.pts + (packet.duration or 0)) * packet.time_base)
            )
            self._reach_s = max(self._reach_s, end_s)
            if packet.stream.index != self._stream.index:
                continue
            self._own_reach_s = max(self._own_reach_s, end_s)
            if packet.is_corrupt and ("mp4" in self._kind or self._count < self._stream.frames):
                self._is_cut = True
                continue
            self._has_gap |= packet.is_corrupt
            if packet.size:
                self._count, self._is_cut = self._count + 1, False
                first_key = packet if first_key is None and packet.is_keyframe else first_key
                self._due += self._is_due(packet, first_key)
                if packet.pts is not None and not self._is_live:
                    self._stamps.append(packet.pts)
            yield packet

    def _is_due(self, packet: Any, first_key: Any) -> bool:
        """A camera is joined between key frames, and a cut file's first frames may need earlier ones."""
        if self._codec == "mpeg4" and packet.size <= _PLACEHOLDER_BYTES:
            return False
        if first_key is None:
            return not self._is_live
        return not packet.is_discard and (None in (packet.pts, first_key.pts) or packet.pts >= first_key.pts)

    def _of_every_stream(self) -> Iterator[Any]:
        av, failures, end = import_av(), 0, None
        is_stored_whole = any(kind in self._kind for kind in _STORED_WHOLE)
        is_stored_whole &= "alpha_mode" not in map(str.lower, self._stream.metadata)  # that lies beside them
        while True:
            try:
                for packet in self._stream.container.demux():
                    if is_stored_whole and packet.size and packet.pos is not None:
                        self._has_gap |= end is not None and packet.pos - end > _MOST_FRAMING
                        # Laced packets share one position.
                        end = max(packet.pos, end or 0) + packet.size
                    failures = 0
                    yield packet
                return
            except IndexError:  # PyAV's, after the last packet, if damage has made a new stream appear
                return
            except av.InvalidDataError:
                self._has_gap, failures = True, failures + 1
                if failures > _MOST_FAILURES:
                    raise

    def refused(self) -> None:
        """The decoder could not read a packet."""
        self._refused += 1
        if self._refused == 1 and self._is_live:  # which may have no end
            log.warning("%s has a damaged frame. Such frames are skipped.", self._name)

    def close_accounts(self, decoded: int, is_interlaced: bool) -> None:
        """Say what was lost, by holding the frames that were `decoded` against what the file states."""
        stream, is_cut = self._stream, self._is_cut_short()
        is_countable = self._codec in _A_FRAME_A_PACKET and not is_interlaced
        self.lost = max(self._due - decoded, 0) if is_countable else self._refused
        self.lost += self._missing_packets(is_cut)
        # Unless an edit list has shortened it, an MP4 shows every frame that it counts.
        if "mp4" in self._kind and not is_cut and abs(self._frames_in_duration() - stream.frames) < 0.5:
            self.lost = max(self.lost, stream.frames - decoded)
        if self.lost:
            log.warning(
                "%s is damaged: %s of its %s frames are missing or could not be read, and were skipped.",
                self._name,
                f"{self.lost:,}",
                f"{decoded + self.lost:,}",
            )
        if is_cut:
            stated = f" of its {stream.frames:,}" * (stream.frames > self._count)
            raise BadInput(f"{self._name} is cut short, after {self._count:,}{stated} frames. Replace it.")

    def _missing_packets(self, is_cut: bool) -> int:
        if self._indexed and not is_cut:
            return max(self._indexed - self._count, 0)
        steps = np.diff(np.unique(self._stamps))
        if not len(steps):
            return 0
        steps, step_s = steps / np.median(steps), np.median(steps) * float(self._stream.time_base)
        holes = max(round(steps.sum()) + 1 - self._count, 0)
        # Holes in the times may be a variable frame rate. They count beside a gap in the bytes, or where
        # they are few and the clock is otherwise steady.
        is_steady = (np.abs(steps - steps.round()) < 0.1).all() and steps.min() > 0.9
        if not (self._has_gap or (is_steady and holes <= min(_FEW_HOLES, self._count // 50))):
            holes = 0
        stated = re.fullmatch(r"(\d+):(\d+):(\d+\.\d+)", self._stream.metadata.get("DURATION", ""))
        if is_cut or not stated or "matroska" not in self._kind:
            return holes
        end_s = 3600 * int(stated[1]) + 60 * int(stated[2]) + float(stated[3])
        return holes + max(round((end_s - self._own_reach_s) / step_s - 0.25), 0)

    def _frames_in_duration(self) -> float:
        stream = self._stream
        return (stream.duration or 0) * stream.time_base * (stream.average_rate or 0)

    def _is_cut_short(self) -> bool:
        """FFmpeg ends such a file as it ends a whole one."""
        stream = self._stream
        # These state only the length of their longest stream. A camera's is not yet known.
        if "matroska" in self._kind or (self._kind in ("flv", "asf") and not self._is_live):
            return (
                self._reach_s + max(0.5, 2 / (stream.average_rate or 1))
                < (stream.container.duration or 0) / 1e6
            )
        # An edit list leaves frames out too, and shortens the duration to match.
        ends_early = self._count + 1 < self._frames_in_duration()
        # Other containers count frames that they do not store.
        return self._is_cut or ("mp4" in self._kind and self._count < stream.frames and ends_early)
