"""A clip's packets, played over and over as a camera would send them."""

import hashlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.errors import BadInput
from toolkit.records.schema import Clip
from toolkit.runtime.cameras.feed import TimedPacket
from toolkit.runtime.cameras.readers import Link
from toolkit.runtime.video.opening import import_av, name_of, open_video
from toolkit.runtime.video.packets import Packets
from toolkit.runtime.video.reading import frames

MOST_FRAMES, MOST_BYTES = 1800, 256 << 20  # of the clip's start, which is what is played
MOST_FPS = 240
_MOST_DAMAGED = 0.002
_LATE_FRAMES = 100  # the last ones, whose lateness is kept


class Stored(NamedTuple):
    content: bytes
    place: int  # in the order of display
    is_key: bool


@dataclass(frozen=True)
class Footage:
    path: Path
    clip: Clip
    packets: tuple[Stored, ...]

    @property
    def key_interval_s(self) -> float:
        return len(self.packets) / sum(each.is_key for each in self.packets) / self.clip.fps

    def endless(self) -> Iterator[Any]:
        """New packets each time, since FFmpeg's filters use one up."""
        make = import_av().Packet
        for start in itertools.count(0, len(self.packets)):
            for content, place, is_key in self.packets:
                packet = make(content)
                packet.pts, packet.is_keyframe = start + place, is_key
                yield packet


def read_footage(path: Path, fps: float | None) -> Footage:
    """Without `fps`, it is played at its own rate."""
    if not path.is_file():
        raise BadInput(f"--clip {name_of(path)} is not a file. Give a recording from one of your cameras.")
    with closing(frames(path, decode="cpu")) as decoded:
        height, width, _ = next(decoded).array().shape
    with open_video(path) as stream:
        read, size = list[Any](), 0
        for packet in itertools.dropwhile(lambda each: not each.is_keyframe, stream.container.demux(stream)):
            if len(read) >= MOST_FRAMES or (size := size + packet.size) > MOST_BYTES:
                break
            read += [packet] * bool(packet.size)
        # Frames that are shown before the first key frame need packets that are not there.
        read = [each for each in read if None in (each.pts, read[0].pts) or each.pts >= read[0].pts]
        context, fps = stream.codec_context, fps or float(stream.guessed_rate or 0)
        if len(read) < 2:
            raise BadInput(f"--clip {path} has under two frames. Give a recording of a few seconds or more.")
        if not 0 < fps <= MOST_FPS:
            raise BadInput(f"--clip {path} has no frame rate of up to {MOST_FPS}. Give one with --fps.")
        order = sorted(range(len(read)), key=lambda at: read[at].pts or 0)
        places = {at: place for place, at in enumerate(order)}
        packets = tuple(Stored(bytes(each), places[at], each.is_keyframe) for at, each in enumerate(read))
        clip = Clip(
            name=path.name,
            sha256=hashlib.sha256(b"".join(each.content for each in packets)).hexdigest(),
            codec=context.codec.canonical_name,
            width=width,
            height=height,
            fps=round(fps, 3),
            held_frames=context.reorder_depth,
        )
    return Footage(path, clip, packets)


def refuse_damaged(footage: Footage) -> None:
    """Frames that cannot be decoded would be taken for dropped ones."""
    count, decoded = len(footage.packets), 0
    with open_video(footage.path) as stream:
        stream.thread_type = "AUTO"
        for packet in itertools.chain(itertools.islice(footage.endless(), count), [None]):
            with suppress(import_av().FFmpegError):
                decoded += len(stream.codec_context.decode(packet))
    if decoded < (1 - _MOST_DAMAGED) * count:
        raise BadInput(
            f"--clip {footage.path} gives only {decoded:,} frames from {count:,} packets. Give another."
        )


@dataclass(frozen=True)
class PlayedCamera(Link):
    """The times are fixed beforehand, so a frame that is sent late counts as late."""

    footage: Footage
    delay_s: float  # before its first frame
    late_s: deque[float] = field(default_factory=lambda: deque(maxlen=_LATE_FRAMES))

    def is_live(self, stream: Any) -> bool:
        return True

    def arrivals(self, stream: Any, packets: Packets, stop: threading.Event) -> Iterator[TimedPacket]:
        period_s = 1 / self.footage.clip.fps
        # On a grid that all cameras share, so that their phases do not depend on when each one opened.
        start = time.monotonic() // period_s * period_s + period_s + self.delay_s
        for index, packet in enumerate(self.footage.endless()):
            due = start + index * period_s
            while (early_s := due - time.monotonic()) > 0 and not stop.is_set():
                time.sleep(min(early_s, 0.1))
            self.late_s.append(-early_s)
            yield TimedPacket(packet, due)
