"""Splitting a worker's cold start into phases."""

import time
from collections import defaultdict
from collections.abc import Callable

from toolkit.package.manifest import Cold

PHASES = ("python", "imports", "cuda", "load", "prepare", "first_result")


class Stopwatch:
    def __init__(
        self, spawned_at: float, booted_at: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._clock, self._last = clock, booted_at
        self._seconds: dict[str, float] = defaultdict(float, python=booted_at - spawned_at)

    def mark(self, phase: str) -> None:
        """Book the time since the last mark to `phase`. A name outside PHASES leaves it out."""
        now = self._clock()
        self._seconds[phase] += now - self._last
        self._last = now

    def cold(self) -> Cold:
        phases = {f"{phase}_s": round(self._seconds[phase], 6) for phase in PHASES}
        return Cold(**phases, ready_s=round(sum(phases.values()), 6))
