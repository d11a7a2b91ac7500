"""The threads that decode every camera, and what they leave out when they cannot keep up.

A frame needs those before it, back to a key frame. So a camera is relieved only by skipping to its next one.
"""

import threading
import time

from toolkit.runtime.cameras.board import STALE_S, Board
from toolkit.runtime.cameras.feed import Arrival, Feed, Work, decode_together

GPU_THREADS = 16  # each waits for one of NVDEC's engines at a time
PACKETS_A_TURN = 8  # of several cameras on the GPU, for one turn at the GIL
_GRACE_S = 0.5  # a hold-up that is over by then is caught up with, since skipping loses far more
_CALM_S = 2.0  # without lateness, after which there is grace again
_MOST_BACKLOG = 120  # packets
_IDLE_S = 1


class Decoders:
    """Thread-safe."""

    def __init__(self, board: Board) -> None:
        self._board, self._lock = board, threading.RLock()
        self._has_work, self._has_let_go = threading.Condition(self._lock), threading.Condition(self._lock)
        self._due: dict[Feed, None] = {}  # in the order of their turns
        self._feeds: set[Feed] = set()
        self._late_since = self._last_late = -_CALM_S
        self._was_behind = False

    def add(self, feed: Feed) -> None:
        with self._lock:
            feed.skipped_s = min((each.skipped_s for each in self._feeds), default=0)
            self._feeds.add(feed)

    def retire(self, feed: Feed, finishes: bool) -> None:
        """Once this returns, no thread has it."""
        with self._lock:
            while feed.is_busy or (finishes and feed in self._due and not self._board.stop.is_set()):
                self._has_let_go.wait(0.05)
            self._feeds.discard(feed)
            self._due.pop(feed, None)

    def put(self, feed: Feed, arrival: Arrival) -> None:
        with self._lock:
            if len(feed.backlog) >= _MOST_BACKLOG:
                self._skip(feed, arrival.arrived)
            if feed.is_skipping:
                if not arrival.packet.is_keyframe:
                    return self._board.count_undecoded(feed.channel, 1)
                feed.is_skipping, feed.oldest_wanted = False, arrival.arrived
                feed.skipped_s += arrival.arrived - feed.skipping_since
            feed.backlog.append(arrival)
            if not feed.is_busy:
                self._due[feed] = None
                self._has_work.notify()

    def serve(self) -> None:
        """A thread's whole work."""
        while work := self._take():
            try:
                self._board.offer([(feed.channel, shots) for feed, shots in decode_together(work)])
            finally:
                self._let_go(work)
                del work  # its packets, while this waits

    def close(self) -> None:
        # The garbage collector may run this under the board's lock, for which this lock's holder may wait.
        if self._lock.acquire(timeout=_IDLE_S):
            self._has_work.notify_all()
            self._lock.release()

    def _take(self) -> Work:
        with self._lock:
            while not self._board.stop.is_set():
                self._relieve(time.monotonic())
                if self._due:
                    return self._next_turn()
                self._has_work.wait(_IDLE_S)
            return []

    def _next_turn(self) -> Work:
        work, packets = Work(), 0
        for feed in self._due:
            can_share = feed.on_gpu and feed.has_frames  # or it takes long, and is better done side by side
            if work and not can_share:
                break
            work.append((feed, feed.backlog))
            packets += len(feed.backlog)
            if not can_share or packets >= PACKETS_A_TURN:
                break
        for feed, _ in work:
            feed.backlog, feed.is_busy = [], True
            del self._due[feed]
        return work

    def _let_go(self, work: Work) -> None:
        with self._lock:
            for feed, _ in work:
                feed.is_busy = False
                if feed.backlog and not feed.failure:
                    self._due[feed] = None
                    self._has_work.notify()
            self._has_let_go.notify_all()

    def _relieve(self, now: float) -> None:
        """While decoding is late, each turn has the camera that has lost the least so far skip."""
        first = next(iter(self._due), None)
        if first is None or not first.has_frames or now - first.backlog[0].arrived < STALE_S:
            self._was_behind = self._was_behind and now - self._last_late < _CALM_S
            self._late_since = now
            return
        self._was_behind |= now - self._late_since > _GRACE_S
        self._last_late = now
        decoding = [each for each in self._feeds if each.has_frames and not each.is_skipping]
        if self._was_behind and decoding:
            self._skip(min(decoding, key=lambda each: each.skipped_s), now)

    def _skip(self, feed: Feed, now: float) -> None:
        """To the newest key frame in its backlog, or else to the next that comes."""
        keys = [at for at, each in enumerate(feed.backlog) if at and each.packet.is_keyframe]
        count = keys[-1] if keys else len(feed.backlog)
        self._board.count_undecoded(feed.channel, count)
        if keys:
            feed.skipped_s += feed.backlog[count].arrived - feed.backlog[0].arrived
            feed.oldest_wanted = feed.backlog[count].arrived
        else:
            feed.is_skipping, feed.skipping_since = True, feed.backlog[0].arrived if count else now
            self._due.pop(feed, None)
        del feed.backlog[:count]
