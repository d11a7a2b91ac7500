"""One source of a watch: its frames on their way, and its counts."""

import math
import statistics
from collections import Counter, deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Literal

from toolkit.runtime.frame import Frame
from toolkit.runtime.gpu.pixels import Pixels
from toolkit.runtime.job import Outcome

State = Literal["connecting", "live", "reconnecting", "playing", "ended", "failed", "stopped"]
DroppedAt = Literal["decoding", "model", "loop"]  # that a frame waits for
Picture = Pixels | Callable[[], Pixels]  # or what makes it, if it is wanted

OVER = "ended", "failed", "stopped"
_LATENCIES = 200


@dataclass(frozen=True)
class SourceStats:
    state: State
    done: int  # frames that the caller has had
    dropped: int  # as stale. Those that `fps` leaves out are not among them.
    dropped_at: dict[DroppedAt, int]  # by what they were waiting for
    reconnections: int
    latency_ms: float | None  # the median of the last frames, from their arrival until the caller had them
    latency_p99_ms: float | None
    error: str | None  # why it is not live


@dataclass(eq=False, slots=True)
class Shot:
    """A decoded frame. Its times are `time.monotonic`'s."""

    picture: Picture | None  # None if it is not wanted
    arrived: float
    index: int = 0
    time: float = 0
    decoded: float = 0
    available: float = 0  # to the caller: once it and all frames before it have their outcomes
    frame: Frame | None = None  # once it has gone to the model
    outcome: Outcome | None = None

    def pixels(self) -> Pixels:
        """It can be asked once."""
        picture, self.picture = self.picture, None
        assert picture is not None
        return picture() if callable(picture) else picture


@dataclass(eq=False)
class Channel:
    """Its reader sets every state but "live". All else is the board's, under its lock."""

    key: Hashable
    name: str  # without secrets
    is_live: bool  # its stale frames are dropped
    state: State = "connecting"
    error: Exception | None = None
    reconnections: int = 0
    waiting: deque[Shot] = field(default_factory=deque)  # for the model
    ahead: deque[Shot] = field(default_factory=deque)  # with the model or finished, in order
    seen: int = 0  # frames of a camera, over all its connections
    first_arrived: float | None = None
    last_arrived: float = 0
    last_stale: float = -math.inf  # when a waiting frame last gave way to a newer
    next_due: float = 0  # under a cap on its rate
    done: int = 0
    dropped: Counter[DroppedAt] = field(default_factory=Counter)
    latencies_s: deque[float] = field(default_factory=lambda: deque(maxlen=_LATENCIES))
    _last_stats: SourceStats | None = None  # once nothing can change

    def go_live(self) -> bool:
        """Whether it is back from a loss."""
        is_back = self.state == "reconnecting"
        self.reconnections += is_back
        self.state, self.error = "live", None
        return is_back

    def stats(self) -> SourceStats:
        """It has not ended while some of its frames are still to come."""
        if self._last_stats:
            return self._last_stats
        state, ms = self.state, sorted(1000 * each for each in self.latencies_s)
        if state in OVER and (self.waiting or self.ahead):
            state = "live" if self.is_live else "playing"
        stats = SourceStats(
            state=state,
            done=self.done,
            dropped=self.dropped.total(),
            dropped_at=dict(+self.dropped),
            reconnections=self.reconnections,
            latency_ms=statistics.median(ms) if ms else None,
            latency_p99_ms=ms[len(ms) * 99 // 100] if ms else None,
            error=str(self.error) if self.error else None,
        )
        self._last_stats = stats if state in OVER else None
        return stats

    def stop(self) -> None:
        """Its frames are let go, since they may hold much of the GPU's memory."""
        if self.state not in OVER or self.waiting or self.ahead:
            self.state = "failed" if self.state == "failed" else "stopped"
        self.waiting.clear()
        self.ahead.clear()
