"""Reading one source for as long as it is watched: a file to its end, and a camera for ever."""

import logging
import math
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from toolkit.errors import BadInput, Unavailable, WtkError, summarise
from toolkit.package.literals import Decode
from toolkit.runtime.cameras.board import Board
from toolkit.runtime.cameras.channel import Channel, Shot
from toolkit.runtime.cameras.decoders import DecoderPool
from toolkit.runtime.cameras.feed import Feed, TimedPacket
from toolkit.runtime.gpu.pixels import Pixels
from toolkit.runtime.video.opening import (
    Missing,
    Refused,
    VideoSource,
    is_camera,
    is_device,
    is_live,
    is_segmented,
    is_url,
    open_video,
)
from toolkit.runtime.video.packets import Packets
from toolkit.runtime.video.reading import frames_of
from toolkit.system.huddling import on_core

log = logging.getLogger(__name__)

_LEAST_PAUSE_S, _MOST_PAUSE_S = 0.2, 10
_MOST_LATE_S, _MOST_EARLY_S = 0.2, 2  # beyond these, a paced stream has stalled or its clock has jumped
_KEPT_PACKETS = 6
_MOST_REFUSALS = 3  # of a camera that has worked, which may be starting again. More could lock its account.


@dataclass(frozen=True)
class Link:
    """How a source is reached. A subclass may stand in for a camera."""

    source: VideoSource

    @property
    def reconnects(self) -> bool:
        return is_url(self.source) or is_device(self.source)

    def is_live(self, stream: Any) -> bool:
        return is_camera(self.source, stream) or (is_live(self.source) and not self.reconnects)  # a pipe

    def arrivals(self, stream: Any, packets: Packets, stop: threading.Event) -> Iterator[TimedPacket]:
        timely = _paced(packets, stop) if is_segmented(stream) else packets
        return (TimedPacket(each, time.monotonic()) for each in timely if each.size)


def _paced(packets: Iterable[Any], stop: threading.Event) -> Iterator[Any]:
    """As a player shows them. HLS gives seconds at once, and most of those would be dropped as stale."""
    offset_s = -math.inf
    for packet in packets:
        if packet.dts is not None:
            now, own_s = time.monotonic(), float(packet.dts * packet.time_base)
            if not -_MOST_LATE_S < own_s + offset_s - now < _MOST_EARLY_S:
                offset_s = now - own_s
            stop.wait(own_s + offset_s - now)
        yield packet


@dataclass(frozen=True)
class WatchParts:
    board: Board
    decoders: DecoderPool
    decode: Decode
    gpu: int
    timeout_s: float
    core: int | None  # for all the cameras' threads


class Reader:
    def __init__(self, channel: Channel, link: Link, shared: WatchParts) -> None:
        self._channel, self._link, self._shared, self._stop = channel, link, shared, shared.board.stop
        self._down_since, self._refusals = time.monotonic(), 0

    def run(self) -> None:
        channel = self._channel
        try:
            while not self._stop.is_set() and not self._try_once():
                # In proportion to how long it has been gone, so that a short loss stays short.
                pause_s = (time.monotonic() - self._down_since) / 10
                self._stop.wait(min(max(pause_s, _LEAST_PAUSE_S), _MOST_PAUSE_S))
            channel.state = "stopped" if self._stop.is_set() else "ended"
        except Exception as error:
            channel.state, channel.error = "failed", _explained(error, channel)
            log.error("Source %r has failed. %s", channel.key, channel.error)
        finally:
            self._shared.board.reader_has_ended()

    def _try_once(self) -> bool:
        """Whether the source has come to its own end."""
        channel, link, timeout_s = self._channel, self._link, self._shared.timeout_s
        try:
            with open_video(link.source, timeout_s) as stream:
                channel.is_live = channel.seen > 0 or link.is_live(stream)
                patience_s = timeout_s if channel.is_live and link.reconnects else math.inf
                packets = Packets(stream, channel.name, channel.is_live or is_url(link.source), patience_s)
                if not channel.is_live:
                    self._play(stream, packets)
                    return True
                self._follow(stream, link.arrivals(stream, packets, self._stop))
            if self._stop.is_set() or not link.reconnects:
                return True
            raise Unavailable(f"{channel.name} has ended its stream.")
        except Exception as error:
            if self._stop.is_set():
                return True
            self._refusals = self._refusals + 1 if isinstance(error, Refused) else 0
            is_back_soon = channel.seen and (self._refusals <= _MOST_REFUSALS or isinstance(error, Missing))
            is_final = self._refusals and not is_back_soon
            if is_final or not link.reconnects or channel.state == "playing":
                raise
            self._note_loss(_explained(error, channel))
            return False

    def _note_loss(self, error: Exception) -> None:
        channel, cause = self._channel, Unavailable(*error.args)
        if channel.state != "reconnecting":
            self._down_since = time.monotonic()
            log.warning("Source %r will be connected again. %s", channel.key, cause)
        channel.state, channel.error = "reconnecting", cause

    def _follow(self, stream: Any, arrivals: Iterable[TimedPacket]) -> None:
        channel, shared = self._channel, self._shared
        shared.decoders.add(feed := Feed(channel, stream, shared.decode, shared.gpu))
        # PyAV gives up the GIL to free a packet. Here that holds up no other camera.
        kept: deque[TimedPacket] = deque(maxlen=_KEPT_PACKETS)
        with closing(feed), closing(on_core(arrivals, shared.core)) as placed:
            try:
                for arrival in placed:
                    kept.append(arrival)
                    if feed.failure:
                        raise feed.failure
                    if self._stop.is_set():
                        return
                    shared.decoders.put(feed, arrival)
            finally:
                shared.decoders.retire(feed, finishes=not self._link.reconnects)

    def _play(self, stream: Any, packets: Packets) -> None:
        channel, shared, board = self._channel, self._shared, self._shared.board
        channel.state, channel.error, due = "playing", None, time.monotonic()
        with closing(frames_of(stream, packets, self._link.source, shared.decode, shared.gpu)) as frames:
            for frame in frames:
                board.wait_for_room(channel)
                if self._stop.wait(due - time.monotonic()) if board.period_s else self._stop.is_set():
                    return
                now, pixels = time.monotonic(), frame.content
                assert isinstance(pixels, Pixels)
                board.offer([(channel, [Shot(pixels, now, frame.index or 0, frame.time or 0)])])
                due = max(due, now - board.period_s / 2) + board.period_s
        board.count_undecoded(channel, packets.lost)


def _explained(error: Exception, channel: Channel) -> Exception:
    if isinstance(error, WtkError):
        return error.with_traceback(None)  # which would keep its frames' memory
    return BadInput(f"{channel.name} cannot be read ({summarise(error)}). Check the source.")
