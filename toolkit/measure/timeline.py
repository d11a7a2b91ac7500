"""Where a comparison's time goes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from toolkit.records.schema import Step, StepKind


class Timeline:
    """Thread-safe. Its times count from when it was made."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._began = clock, clock()
        self._steps: list[Step] = []

    def now(self) -> float:
        return round(self._clock() - self._began, 2)

    def add(self, name: str, kind: StepKind, start_s: float) -> None:
        """A step that ends now."""
        self._steps.append(
            Step(name=name, kind=kind, start_s=start_s, seconds=round(self.now() - start_s, 2))
        )

    @contextmanager
    def step(self, name: str, kind: StepKind) -> Iterator[None]:
        start_s = self.now()
        try:
            yield
        finally:
            self.add(name, kind, start_s)

    @property
    def steps(self) -> tuple[Step, ...]:
        return tuple(sorted(self._steps, key=lambda step: step.start_s))
