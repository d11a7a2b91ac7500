"""Splitting a worker's cold start into phases."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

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


def first_start_of_all(starts: Sequence[Cold | None]) -> Cold | None:
    """From each input size's own start. A process imports its libraries and starts CUDA only once."""
    if not (known := [each for each in starts if each]) or len(known) < len(starts):
        return None
    first, *others = known
    load_s, prepare_s = sum(each.load_s for each in others), sum(each.prepare_s for each in others)
    more = {"load_s": load_s, "prepare_s": prepare_s, "ready_s": load_s + prepare_s}
    return first.model_copy(update={name: round(getattr(first, name) + more[name], 6) for name in more})
