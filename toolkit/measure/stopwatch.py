"""Splitting a worker's cold start into phases."""

import time
from collections import defaultdict
from collections.abc import Callable

from toolkit.package.manifest import Cold
from toolkit.system.subprocesses import Birth, birth

PHASES = ("python", "imports", "cuda", "load", "prepare", "first_result")


class Stopwatch:
    """Make it first thing in a worker: the time until then is booked to imports."""

    def __init__(self, since: Birth = birth, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._last = clock, since.booted_at
        self._seconds: dict[str, float] = defaultdict(float, python=since.booted_at - since.spawned_at)
        self.mark("imports")

    def mark(self, phase: str) -> None:
        """Book the time since the last mark to `phase`. A name outside PHASES leaves it out."""
        now = self._clock()
        self._seconds[phase] += now - self._last
        self._last = now

    def cold(self) -> Cold:
        phases = {f"{phase}_s": round(self._seconds[phase], 6) for phase in PHASES}
        return Cold(**phases, ready_s=round(sum(phases.values()), 6))
