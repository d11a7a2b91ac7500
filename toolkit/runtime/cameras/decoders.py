"""The threads that decode every camera, and what they leave out when they cannot keep up.

A frame needs those before it, back to a key frame. So a camera is relieved only by skipping to its next one.
"""

import math
import threading
import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from toolkit.errors import Unavailable
from toolkit.runtime.cameras.board import STALE_S, Board
from toolkit.runtime.cameras.feed import Feed, TimedPacket, Work, decode_together
from toolkit.system.threads import when_free

GPU_THREADS = 16  # each waits for one of NVDEC's engines at a time
PACKETS_A_TURN = 8  # of several cameras on the GPU, for one turn at the GIL
_BUSY_PER_S, _GATHER_S = 500, 0.003  # from so many packets, a thread waits so long to fill its turn
_GRACE_S = 0.5  # a hold-up that is over by then is caught up with, since skipping loses far more
_WAIT_S = 0.04  # for a decoder, once they are behind
_SOON_SPARED = 6  # of the packets that a camera is about to send
_CALM_S = 3  # without skipping, after which there is grace again
_PACE_S = 0.25
_MOST_BACKLOG = 120  # packets
_MOST_SKIPPED_S = 60  # some cameras send a key frame only to whoever connects
_IDLE_S = 1


class DecoderPool:
    """Thread-safe."""

    def __init__(self, board: Board) -> None:
        self._board, self._lock = board, threading.RLock()
        self._has_let_go = threading.Condition(self._lock)
        self._arrived: deque[tuple[Feed, TimedPacket]] = deque()
        self._bell: SimpleQueue[None] = SimpleQueue()
        self._has_rung = False  # for a thread, which will see all that has arrived by then
        self._due: dict[Feed, None] = {}  # in the order of their turns
        self._feeds: set[Feed] = set()
        self._late_since, self._pace = time.monotonic(), _Pace()
        self._behind_until = self._relieved_at = -math.inf

    def add(self, feed: Feed) -> None:
        with when_free(self._lock):
            feed.skipped_s = min((each.skipped_s for each in self._feeds), default=0)
            self._feeds.add(feed)

    def retire(self, feed: Feed, finishes: bool) -> None:
        """Once this returns, no thread has it."""
        with when_free(self._lock):
            self._sort_arrivals()
            while feed.is_busy or (finishes and feed in self._due and not self._board.stop.is_set()):
                self._has_let_go.wait(0.05)
            self._feeds.discard(feed)
            self._due.pop(feed, None)

    def put(self, feed: Feed, arrival: TimedPacket) -> None:
        """It takes no lock, which the cameras' many threads would crowd."""
        self._arrived.append((feed, arrival))
        self._ring()

    def serve(self) -> None:
        """A thread's whole work."""
        while work := self._take():
            try:
                self._board.offer([(feed.channel, shots) for feed, shots in decode_together(work)])
            finally:
                self._let_go(work)
                del work  # its packets, while this waits

    def close(self) -> None:
        self._bell.put(None)

    def _ring(self) -> None:
        if not self._has_rung:
            self._has_rung = True
            self._bell.put(None)

    def _take(self) -> Work:
        while not self._board.stop.is_set():
            with suppress(Empty):
                self._bell.get(timeout=_IDLE_S)
            if self._pace.is_busy and len(self._arrived) + len(self._due) < PACKETS_A_TURN:
                time.sleep(_GATHER_S)
            with when_free(self._lock):
                self._has_rung = False
                self._sort_arrivals()
                self._relieve(time.monotonic())
                work = self._next_turn()
                if self._due:
                    self._ring()
            if work:
                return work
        self._bell.put(None)  # for the next thread to end
        return []

    def _sort_arrivals(self) -> None:
        while self._arrived:
            feed, arrival = self._arrived.popleft()
            if len(feed.backlog) >= _MOST_BACKLOG:
                self._skip(feed, arrival.arrived)
            if feed.is_skipping and not arrival.packet.is_keyframe:
                self._board.count_undecoded(feed.channel, 1)
                if arrival.arrived - feed.skipping_since > _MOST_SKIPPED_S:
                    name = feed.channel.name
                    feed.failure = Unavailable(f"{name} has sent no key frame for {_MOST_SKIPPED_S} s.")
                continue
            if feed.is_skipping:
                feed.is_skipping, feed.oldest_wanted = False, arrival.arrived
                feed.skipped_s += arrival.arrived - feed.skipping_since
            feed.backlog.append(arrival)
            if not feed.is_busy:
                self._due[feed] = None

    def _next_turn(self) -> Work:
        work, packets = Work(), 0
        for feed in self._due:
            can_share = feed.on_gpu and feed.has_frames  # or it takes long, and is better done side by side
            if work and not can_share:
                break
            work.append((feed, taken := feed.backlog[:PACKETS_A_TURN]))  # each needs a frame's memory
            packets += len(taken)
            if not can_share or packets >= PACKETS_A_TURN:
                break
        for feed, _ in work:
            feed.backlog, feed.is_busy = feed.backlog[PACKETS_A_TURN:], True
            del self._due[feed]
        return work

    def _let_go(self, work: Work) -> None:
        with when_free(self._lock):
            self._pace.add(sum(len(arrivals) for _, arrivals in work), time.monotonic())
            for feed, _ in work:
                feed.is_busy = False
                if feed.backlog and not feed.failure:
                    self._due[feed] = None
                    self._ring()
            self._has_let_go.notify_all()

    def _relieve(self, now: float) -> None:
        """While decoding is behind, the cameras that have lost the least so far skip.

        Their number follows the excess of packets. The lateness itself lasts longer, and would cost them all.
        """
        waited_s = now - next(iter(self._due)).backlog[0].arrived if self._due else 0
        if waited_s < STALE_S:
            self._late_since = now
        if now - self._late_since > _GRACE_S:
            self._behind_until = now + _CALM_S
        if now > self._behind_until or waited_s < _WAIT_S or now - self._relieved_at < _WAIT_S:
            return
        excess = sum(len(each.backlog) for each in self._due) - self._pace.per_second(now) * _WAIT_S
        if excess > 0:
            self._behind_until, self._relieved_at = now + _CALM_S, now
            # A key frame is what a camera has been waiting for.
            can_skip = (each for each in self._feeds if each.has_frames and not each.is_skipping)
            for feed in sorted(can_skip, key=lambda each: (each.has_key_waiting, each.skipped_s)):
                excess -= len(feed.backlog) + _SOON_SPARED
                self._skip(feed, now)
                if excess <= 0:
                    return

    def _skip(self, feed: Feed, now: float) -> None:
        self._board.count_undecoded(feed.channel, len(feed.backlog))
        feed.is_skipping, feed.skipping_since = True, feed.backlog[0].arrived if feed.backlog else now
        feed.backlog = []
        self._due.pop(feed, None)


class _Pace:
    """Packets that were decoded lately."""

    def __init__(self) -> None:
        self._count, self._at = 0.0, 0.0

    def add(self, packets: int, now: float) -> None:
        self._count, self._at = self._count * math.exp((self._at - now) / _PACE_S) + packets, now

    @property
    def is_busy(self) -> bool:
        return self._count > _BUSY_PER_S * _PACE_S

    def per_second(self, now: float) -> float:
        self.add(0, now)
        return self._count / _PACE_S
