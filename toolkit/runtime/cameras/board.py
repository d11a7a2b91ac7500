"""Whose frame goes to the model next, and whose result to the caller. Sources take turns at both."""

import logging
import threading
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from toolkit.runtime.cameras.channel import Channel, DroppedAt, Shot, SourceStats
from toolkit.runtime.frame import Frame
from toolkit.runtime.job import Job, Options, Outcome
from toolkit.runtime.scheduling.scheduler import Scheduler
from toolkit.system.threads import when_free

log = logging.getLogger(__name__)

# A frame or a result is stale once it has waited so long, if there is a newer. Networks deliver in bursts.
STALE_S = 0.1
# For a second after a drop, if cameras are many: waiting longer would only make every result older.
_CROWDED_STALE_S, _CROWDED_S = 0.03, 1
_MOST_WAITING = 8  # of a live source, for the model
_SLOW_S = 0.25  # for the model's answer. Beyond it, fewer frames go at once, so that they go fresher.
_LEAST_RUNNING = 2
_CLOCK_STEP_S = 0.5


@dataclass(slots=True)
class _Ticket:
    """A job's sink."""

    board: "Board"
    channel: Channel
    shot: Shot
    sent: float

    @property
    def is_abandoned(self) -> bool:
        return self.board.stop.is_set()

    def begin(self) -> bool:
        return not self.is_abandoned

    def settle(self, job: Job, outcome: Outcome) -> None:
        self.board.settle(self, outcome)


class Board:
    """Thread-safe. A frame waits here and not in the scheduler, so that a newer one can replace it."""

    def __init__(
        self, scheduler: Scheduler, options: Options, fps: float | None, channels: Sequence[Channel]
    ) -> None:
        self._scheduler, self._options, self.period_s = scheduler, options, 1 / fps if fps else 0
        self.stop = threading.Event()
        self._lock = threading.RLock()  # the garbage collector may close this on a thread that holds it
        self._has_work, self._has_result, self._has_room = (threading.Condition(self._lock) for _ in range(3))
        # Dictionaries, as sets that keep the order of turns.
        self._offering: dict[Channel, None] = {}
        self._finished: dict[Channel, None] = {}
        self._channels, self._readers = channels, len(channels)
        self._running, self._window = 0, _LEAST_RUNNING
        self._is_waking = False  # a dispatcher, which will take all that has come by then
        self._widest = max(_LEAST_RUNNING, 2 * options.batch * len(scheduler.lanes))
        self._clock_offset = time.time() - time.monotonic()
        self._file_room = max(options.batch, self._widest // len(channels))

    def offer(self, decoded: Sequence[tuple[Channel, Sequence[Shot]]]) -> None:
        returned = []
        with when_free(self._lock):
            now = time.monotonic()
            for channel, shots in () if self.stop.is_set() else decoded:
                if shots and channel.is_live and channel.go_live():
                    returned.append(channel)
                for shot in shots:
                    if not channel.is_live or self._admit(channel, shot):
                        shot.decoded = now
                        channel.waiting.append(shot)
                        self._offering[channel] = None
                self._drop_stale(channel, now)
            self._wake_dispatcher()
        for channel in returned:  # outside the lock, since a handler may be slow
            log.info("Source %r is back.", channel.key)

    def count_undecoded(self, channel: Channel, frames: int) -> None:
        with when_free(self._lock):
            channel.dropped["decoding"] += frames
            channel.seen += frames

    def wait_for_room(self, channel: Channel) -> None:
        """For a file, which loses no frame."""
        with when_free(self._lock):
            while len(channel.waiting) + len(channel.ahead) >= self._file_room and not self.stop.is_set():
                self._has_room.wait()

    def reader_has_ended(self) -> None:
        with when_free(self._lock):
            self._readers -= 1
            self._has_result.notify_all()

    def dispatch(self) -> None:
        """A thread's whole work."""
        while tickets := self._next_tickets():
            try:
                self._scheduler.crew.visit(self._scheduler.put, list(map(self._job, tickets)))
            except Exception as error:
                for ticket in tickets:
                    self.settle(ticket, error)

    def settle(self, ticket: _Ticket, outcome: Outcome) -> None:
        channel = ticket.channel
        with when_free(self._lock):
            if self.stop.is_set():
                return
            ticket.shot.outcome, now = outcome, time.monotonic()
            for shot in takewhile(lambda each: each.outcome is not None, channel.ahead):
                shot.available = shot.available or now
            self._running -= 1
            step = 1 if now - ticket.sent < _SLOW_S else -1
            self._window = max(_LEAST_RUNNING, min(self._window + step, self._widest))
            self._drop_untaken(channel, now)
            if channel.ahead[0].outcome is not None:
                self._finished[channel] = None
                self._has_result.notify()
            self._wake_dispatcher()

    def take(self, timeout_s: float) -> Shot | None:
        """The next result, if one comes in time."""
        with self._lock:
            if (
                not self._has_result.wait_for(lambda: self._finished or self.has_ended, timeout_s)
                or self.has_ended
            ):
                return None
            channel, now = _next_turn(self._finished), time.monotonic()
            self._drop_untaken(channel, now)
            shot = channel.ahead.popleft()
            channel.done += 1
            channel.latencies_s.append(now - shot.arrived)
            if channel.ahead and channel.ahead[0].outcome is not None:
                self._finished[channel] = None
            if not channel.is_live and len(channel.waiting) + len(channel.ahead) <= self._file_room // 2:
                self._has_room.notify_all()
            return shot

    @property
    def has_ended(self) -> bool:
        return self.stop.is_set() or not (self._readers or self._offering or self._running or self._finished)

    def stats(self) -> dict[Hashable, SourceStats]:
        with self._lock:
            return {each.key: each.stats() for each in self._channels}

    def close(self) -> None:
        with self._lock:
            self.stop.set()
            for channel in self._channels:
                channel.stop()
            for condition in self._has_work, self._has_result, self._has_room:
                condition.notify_all()

    def _admit(self, channel: Channel, shot: Shot) -> bool:
        """Number a camera's frame, and say whether it is wanted."""
        if channel.first_arrived is None:
            channel.first_arrived = channel.next_due = shot.arrived
        # A frame is of no use before those that are shown before it, such as B-frames, have arrived too.
        channel.last_arrived = shot.arrived = max(shot.arrived, channel.last_arrived)
        shot.index, shot.time = channel.seen, shot.arrived - channel.first_arrived
        channel.seen += 1
        if shot.picture is None:
            channel.dropped["decoding"] += 1
            return False
        if self.period_s:
            if shot.arrived < channel.next_due - self.period_s / 20:
                return False
            channel.next_due = max(channel.next_due, shot.arrived - self.period_s / 2) + self.period_s
        return True

    def _drop_stale(self, channel: Channel, now: float) -> None:
        waiting = channel.waiting
        is_crowded = now - channel.last_stale < _CROWDED_S and len(self._offering) > self._widest
        patience_s = _CROWDED_STALE_S if is_crowded else STALE_S
        while channel.is_live and len(waiting) > 1:
            if len(waiting) <= _MOST_WAITING and now - waiting[0].decoded <= patience_s:
                return
            shot = waiting.popleft()
            stage: DroppedAt = "decoding" if shot.decoded - shot.arrived > now - shot.decoded else "model"
            channel.dropped[stage] += 1
            channel.last_stale = now

    def _drop_untaken(self, channel: Channel, now: float) -> None:
        ahead = channel.ahead
        while (
            channel.is_live
            and len(ahead) > 1
            and _is_result(ahead[0].outcome)
            and _is_result(ahead[1].outcome)
        ):
            if now - ahead[0].available <= STALE_S:
                return
            ahead.popleft()
            channel.dropped["loop"] += 1

    def _can_dispatch(self) -> bool:
        return bool(self._offering) and self._running < self._window

    def _wake_dispatcher(self) -> None:
        if self._can_dispatch() and not self._is_waking:
            self._is_waking = True
            self._has_work.notify()

    def _next_tickets(self) -> list[_Ticket]:
        """Empty once it has stopped. Pictures that are still to be made go singly, so threads share them."""
        with when_free(self._lock):
            while not (self._can_dispatch() or self.stop.is_set()):
                self._is_waking = False
                self._has_work.wait()
            self._is_waking = False
            now, tickets = time.monotonic(), list[_Ticket]()
            while self._can_dispatch() and not self.stop.is_set():
                channel = _next_turn(self._offering)
                self._drop_stale(channel, now)
                channel.ahead.append(shot := channel.waiting.popleft())
                if channel.waiting:
                    self._offering[channel] = None
                tickets.append(_Ticket(self, channel, shot, now))
                self._running += 1
                if callable(shot.picture):
                    self._wake_dispatcher()
                    break
            return tickets

    def _job(self, ticket: _Ticket) -> Job:
        pixels = (shot := ticket.shot).pixels()
        shot.frame = Frame(pixels, shot.index, shot.time, ticket.channel.key, self._wall_time(shot.arrived))
        job = Job(pixels, self._options, ticket)
        self._scheduler.preparer.at_once(job)
        return job

    def _wall_time(self, monotonic: float) -> float:
        """It follows a clock that is set, but not the jitter between two readings."""
        if abs((offset := time.time() - time.monotonic()) - self._clock_offset) > _CLOCK_STEP_S:
            self._clock_offset = offset
        return monotonic + self._clock_offset


def _next_turn(turns: dict[Channel, None]) -> Channel:
    del turns[channel := next(iter(turns))]
    return channel


def _is_result(outcome: Outcome | None) -> bool:
    return outcome is not None and not isinstance(outcome, Exception)
