"""Decoding one connection to a camera, a few packets at a time and on any thread."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from toolkit.errors import BadInput
from toolkit.images.admission import MAX_PIXELS
from toolkit.package.literals import Decode
from toolkit.runtime.cameras.channel import Channel, Picture, Shot
from toolkit.runtime.gpu.calls import Calls
from toolkit.runtime.gpu.nvdec import run_together
from toolkit.runtime.gpu.pixels import Pixels, upright
from toolkit.runtime.video import pictures
from toolkit.runtime.video.on_gpu import VideoDecoder, gpu_decoder, is_likely
from toolkit.runtime.video.opening import import_av

_SLICE_THREADS = 4
_MOST_HELD = 32  # frames that a decoder can keep back
_MOST_FRUITLESS = 600  # packets in a row that give no frame. Key frames are seldom further apart.


class TimedPacket(NamedTuple):
    packet: Any
    arrived: float


class Feed:
    """The pool gives it to one thread at a time."""

    def __init__(self, channel: Channel, stream: Any, decode: Decode, gpu: int) -> None:
        self.channel, self._stream, self._decode, self._gpu = channel, stream, decode, gpu
        stream.thread_type = "SLICE"  # frame threads would each hold a frame back
        # FFmpeg would start one for each core, for every camera.
        stream.thread_count = 1 if decode != "cpu" and is_likely(stream) else _SLICE_THREADS
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS), "max_frame_delay": "1"}  # AV1's
        self._colours, self._orientation = pictures.Colours(stream), 1
        self._since_key: list[TimedPacket] | None = []  # until a first frame tells who is to decode
        self._on_cpu: dict[int | None, TimedPacket] = {}  # by timestamp
        self.on_gpu: VideoDecoder | None = None
        self.has_frames, self._fruitless = False, 0
        # These are the pool's, under its lock.
        self.backlog: list[TimedPacket] = []
        self.is_skipping = self.is_busy = False
        self.skipped_s = self.skipping_since = self.oldest_wanted = 0.0
        self.failure: Exception | None = None

    @property
    def has_key_waiting(self) -> bool:
        return bool(self.backlog) and self.backlog[0].packet.is_keyframe

    def begin(self, arrivals: Sequence[TimedPacket], calls: Calls) -> Callable[[], list[Shot]]:
        """On the GPU, the frames can be had once `calls` are made."""
        self._fruitless += len(arrivals)
        if self._fruitless > _MOST_FRUITLESS:
            raise BadInput(f"{self.channel.name} sends nothing that can be decoded. Check its settings.")
        made = list[tuple[Picture, TimedPacket | None]]()
        for arrival in arrivals:
            made += self.on_gpu.push(arrival.packet, arrival) if self.on_gpu else self._decoded(arrival)
        rest = self.on_gpu.order(calls) if self.on_gpu else list
        return lambda: self._shots([*made, *rest()], arrivals[-1])

    def _decoded(self, arrival: TimedPacket) -> list[tuple[Picture, TimedPacket | None]]:
        packet = arrival.packet
        if self._since_key is not None:
            self._since_key = [*(() if packet.is_keyframe else self._since_key), arrival]
        self._on_cpu[packet.pts] = arrival
        if len(self._on_cpu) > _MOST_HELD:
            del self._on_cpu[next(iter(self._on_cpu))]
        try:
            frames = self._stream.codec_context.decode(packet)
        except import_av().FFmpegError:
            return []
        if frames and self._since_key is not None:
            read, self._since_key, self._orientation = self._since_key, None, pictures.orientation(frames[0])
            self.on_gpu = gpu_decoder(
                self._stream, frames[0], self.channel.name, True, self._decode, self._gpu
            )
            if self.on_gpu:
                return [frame for each in read for frame in self.on_gpu.push(each.packet, each)]
        return [(self._colours.later(each), self._on_cpu.pop(each.pts, None)) for each in frames]

    def _shots(self, made: Sequence[tuple[Picture, TimedPacket | None]], last: TimedPacket) -> list[Shot]:
        shots = []
        for picture, own in made:
            self.has_frames, self._fruitless, arrived = True, 0, (own or last).arrived
            # The decoder may have kept it back while packets were skipped.
            shots.append(Shot(self._upright(picture) if arrived >= self.oldest_wanted else None, arrived))
        return shots

    def _upright(self, picture: Picture) -> Picture:
        if self._orientation == 1:
            return picture
        return functools.partial(_turned, picture, self._orientation)

    def close(self) -> None:
        if self.on_gpu:
            self.on_gpu.close()


Work = list[tuple[Feed, list[TimedPacket]]]


def decode_together(work: Work) -> list[tuple[Feed, list[Shot]]]:
    """A failure stays with its own feed, whose reader then connects again."""
    calls, begun, done = Calls(), dict[Feed, Callable[[], list[Shot]]](), []
    for feed, arrivals in work:
        try:
            begun[feed] = feed.begin(arrivals, calls)
        except Exception as error:
            feed.failure = error
    try:
        if engines := [feed.on_gpu.engine for feed in begun if feed.on_gpu]:
            run_together(calls, engines)
    except Exception as error:
        for feed in begun:
            feed.failure = error
        return []
    for feed, shots in begun.items():
        try:
            done.append((feed, shots()))
        except Exception as error:
            feed.failure = error
    return done


def _turned(picture: Picture, orientation: int) -> Pixels:
    return upright(picture() if callable(picture) else picture, orientation)
