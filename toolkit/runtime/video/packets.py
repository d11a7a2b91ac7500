"""A video's packets, and the count of its frames that damage has cost. FFmpeg skips damage without a word."""

import logging
import math
import re
import time
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolkit.errors import BadInput
from toolkit.runtime.video import opening

log = logging.getLogger(__name__)

_MOST_FAILURES = 100  # to read a packet, in a row
_MOST_FRAMING = 64  # bytes between two packets, in a container that stores them whole
_FEW_HOLES = 3
_MOST_LEADING = 16  # frames that follow a key frame in the file, and are shown before it
_UNCOUNTED_AVI = 1 << 30  # the frames that FFmpeg states when it writes to a pipe
_PLACEHOLDER_BYTES = 19  # MPEG-4 marks a frame that it leaves out with a packet of at most this size
_STORED_WHOLE = "matroska", "avi", "flv"
# Others have packets that are no frames, such as VP8's hidden references.
_A_FRAME_A_PACKET = {"h264", "hevc", "av1", "vp9", "mjpeg", "mpeg1video", "mpeg2video", "mpeg4", "prores"}


class Packets:
    """Iterate over it once. The last packet, an empty one, flushes the decoder."""

    def __init__(self, stream: Any, name: str, is_live: bool, timeout_s: float = math.inf) -> None:
        self._timeout_s = timeout_s
        self._stream, self._name, self._is_live = stream, name, is_live
        self._kind, self._codec = stream.container.format.name, stream.codec_context.codec.canonical_name
        self._count = self._due = self._refused = 0  # packets: all, those that hold a frame, and bad ones
        self._leading = 0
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
        first_key, waiting_since = None, time.monotonic()
        for packet in self._of_every_stream():
            # Its sound may go on. And FFmpeg answers a first time-out with a packet that it had kept.
            if time.monotonic() - waiting_since >= self._timeout_s:
                raise opening.lost(self._name, f"it sent nothing for {self._timeout_s:g} s")
            pts, base = packet.pts, packet.time_base
            end_s = 0 if pts is None else (pts + (packet.duration or 0)) * base.numerator / base.denominator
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
            waiting_since = time.monotonic()

    def _is_due(self, packet: Any, first_key: Any) -> bool:
        """A camera is joined between key frames, and a cut file's first frames may need earlier ones."""
        if self._codec == "mpeg4" and packet.size <= _PLACEHOLDER_BYTES:
            return False
        if first_key is None:
            return not self._is_live
        is_leading = None not in (packet.pts, first_key.pts) and packet.pts < first_key.pts
        self._leading += is_leading
        return not (packet.is_discard or is_leading)

    def _of_every_stream(self) -> Iterator[Any]:
        av, failures, end = opening.import_av(), 0, None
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
            leading = self._leading if self._leading <= _MOST_LEADING else 0
            self.lost = max(self.lost, stream.frames - leading - decoded)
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
        # Times are rounded to ticks, so a steady rate has steps such as 33, 33 and 34. Their mean is exact.
        middle = np.sort(steps)[len(steps) // 2]
        step = steps[np.abs(steps - middle) <= middle / 3].mean()
        steps, step_s, jitter = steps / step, step * float(self._stream.time_base), min(0.1 + 1 / step, 0.25)
        holes = max(round(steps.sum()) + 1 - self._count, 0)
        # Holes in the times may be a variable frame rate. They count beside a gap in the bytes, or where
        # they are few and the clock is otherwise steady.
        is_steady = (np.abs(steps - steps.round()) < jitter).all() and steps.min() > 1 - jitter
        if not self._has_gap:
            # A clip that was cut without encoding it again lacks B-frames at its ends.
            holes = min(holes, int((steps[2:-8].round() - 1).sum()))
            holes = holes if is_steady and 0 < holes <= min(_FEW_HOLES, self._count // 50) else 0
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
        # FFmpeg shortens an AVI's length by the share of its bytes that is missing.
        if self._kind == "avi" and (stream.duration or 0) < stream.frames < _UNCOUNTED_AVI:
            return self._own_reach_s / stream.time_base < stream.frames - 1
        is_fragmented = "mp4" in self._kind and not stream.frames and not self._is_live
        if is_fragmented and (self._is_cut or self._lists_missing_bytes()):
            return True
        # These state only the length of their longest stream. A camera's is not yet known.
        if "matroska" in self._kind or is_fragmented or (self._kind in ("flv", "asf") and not self._is_live):
            return (
                self._reach_s + max(0.5, 2 / (stream.average_rate or 1))
                < (stream.container.duration or 0) / 1e6
            )
        # An edit list leaves frames out too, and shortens the duration to match.
        ends_early = self._count + 1 < self._frames_in_duration()
        # Other containers count frames that they do not store.
        return self._is_cut or ("mp4" in self._kind and self._count < stream.frames and ends_early)

    def _lists_missing_bytes(self) -> bool:
        container = self._stream.container
        indexes = [stream.index_entries for stream in container.streams]
        last = [index[len(index) - 1] for index in indexes if len(index)]
        return any(0 < container.size < entry.pos + entry.size for entry in last)
