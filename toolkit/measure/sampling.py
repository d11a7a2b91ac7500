"""Timing calls. One clock, outside the backends."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from toolkit.records.statistics import interval

FIRST_CALLS = 3
_TURN_S, _LEAST_IN_A_TURN = 0.01, 10  # calls, so that the unrecorded call of each turn adds little

Clock = Callable[[], float]


@dataclass(frozen=True)
class Effort:
    """Sample until there are `enough` and `settle_s` has passed; stop at `most`, or after `limit_s`."""

    least: int
    enough: int
    most: int
    settle_s: float
    limit_s: float
    precision: float | None = None  # also go on until the median's interval lies within this share of it
    plenty_s: float = math.inf  # after this long, fewer than `enough` will do

    def is_spent(self, count: int, seconds: float) -> bool:
        return count >= self.least and (count >= self.most or seconds >= self.limit_s)

    def is_enough(self, count: int, seconds: float) -> bool:
        is_many = count >= self.enough or seconds >= self.plenty_s
        return count >= self.least and is_many and seconds >= self.settle_s


QUICK = Effort(least=3, enough=100, most=100, settle_s=0, limit_s=0.5)


def timed_ms(call: Callable[[int], object], size: int, clock: Clock = time.perf_counter) -> float:
    start = clock()
    call(size)
    return round((clock() - start) * 1000, 4)


class _Series:
    """Whole rounds of `sizes`, which may be taken in several turns."""

    def __init__(
        self, call: Callable[[int], object], sizes: Sequence[int], budget: Effort, clock: Clock
    ) -> None:
        self._call, self._sizes, self._budget, self._clock = call, sizes, budget, clock
        self.samples: list[float] = []
        self._rounds: list[float] = []
        self._seconds = self._next_look = 0.0
        self.is_done = False

    def take_turn(self, alive: Callable[[], None], turn_s: float = math.inf) -> None:
        """One that is done goes on for a whole turn, as far as its budget allows."""
        clock, sizes, was_done = self._clock, self._sizes, self.is_done
        # Unrecorded: it follows some other size, which is not the pattern being measured.
        timed_ms(self._call, sizes[-1], clock)
        start, before_s, least = clock(), self._seconds, len(self.samples) + _LEAST_IN_A_TURN
        while self._seconds - before_s < turn_s or len(self.samples) < least:
            for size in sizes:
                self.samples.append(timed_ms(self._call, size, clock))
                alive()
            self._rounds.append(sum(self.samples[-len(sizes) :]) / len(sizes))
            self._seconds = before_s + clock() - start
            self.is_done = was_done or self._is_done()
            if self.is_done and not (was_done and self.has_room):
                return

    @property
    def has_room(self) -> bool:
        budget = self._budget
        return self._seconds < budget.plenty_s and not budget.is_spent(len(self._rounds), self._seconds)

    def _is_done(self) -> bool:
        budget, count = self._budget, len(self._rounds)
        if budget.is_spent(count, self._seconds):
            return True
        if not budget.is_enough(count, self._seconds) or count < self._next_look:
            return False
        self._next_look = 1.5 * count  # a look takes milliseconds, in which the GPU idles
        return budget.precision is None or _is_precise(self._rounds, budget.precision)


def _each_second(alive: Callable[[], None], clock: Clock) -> Callable[[], None]:
    reported = clock()

    def if_due() -> None:
        nonlocal reported
        if clock() - reported > 1:
            alive()
            reported = clock()

    return if_due


def sample(
    call: Callable[[int], object],
    sizes: Sequence[int],
    budget: Effort,
    alive: Callable[[], None],
    clock: Clock = time.perf_counter,
) -> list[float]:
    """Whole rounds of `sizes`. `alive` is called about once a second, between calls."""
    series = _Series(call, sizes, budget, clock)
    series.take_turn(_each_second(alive, clock))
    return series.samples


def sample_each(
    call: Callable[[int], object],
    patterns: Sequence[tuple[Sequence[int], Effort]],
    alive: Callable[[], None],
    clock: Clock = time.perf_counter,
) -> list[list[float]]:
    """Whole rounds of each pattern of sizes, in short turns, until all of them are done.

    A host has spells of up to a second in which calls take a tenth longer. A pattern that was timed in one
    stretch, or that left off early, would see other spells than the rest.
    """
    every, if_due = [_Series(call, *pattern, clock) for pattern in patterns], _each_second(alive, clock)
    while not all(series.is_done for series in every):
        for series in every:
            if not series.is_done or series.has_room:
                series.take_turn(if_due, _TURN_S)
    return [series.samples for series in every]


def _is_precise(samples: Sequence[float], share: float) -> bool:
    (low, high), middle = interval(samples, np.median), median(samples)
    return max(middle - low, high - middle) <= share * middle


def extremes(
    call: Callable[[int], object],
    count: int,
    limit_s: float,
    alive: Callable[[], None],
    clock: Clock = time.perf_counter,
) -> list[tuple[int, float]]:
    """The fastest and the slowest of `count` inputs, with their times. Time may run out before the last."""
    start, times = clock(), list[float]()
    while len(times) < count and (not times or clock() - start < limit_s):
        times.append(min(timed_ms(call, len(times), clock) for _ in range(2)))
    # The extremes of many are partly luck, so those two are timed anew, by turns.
    pair = [times.index(min(times)), times.index(max(times))]
    again = sample(call, pair, Effort(least=3, enough=15, most=15, settle_s=0, limit_s=limit_s), alive, clock)
    return [(index, median(again[turn::2])) for turn, index in enumerate(pair)]


def windows(
    call: Callable[[int], object],
    sizes: Sequence[int],
    duration_s: float,
    window_s: float,
    alive: Callable[[], None],
    clock: Clock = time.perf_counter,
) -> Iterator[tuple[float, float, int, float]]:
    """Each window's start, seconds, images and slowest call. It is whole rounds of `sizes`, with no gaps."""
    start = began = reported = clock()
    while began - start < duration_s:
        images, slowest = 0, 0.0
        while not images or clock() - began < window_s:
            for size in sizes:
                slowest = max(slowest, timed_ms(call, size, clock))
                if clock() - reported > 2 * window_s + 1:
                    alive()
                    reported = clock()
            images += sum(sizes)
        ended = reported = clock()
        yield round(began - start, 4), round(ended - began, 6), images, slowest
        began = ended


def replay(
    call: Callable[[int], object],
    sizes: Sequence[int],
    limit_s: float,
    alive: Callable[[float], None],
    clock: Clock = time.perf_counter,
) -> list[float]:
    """Each call in order with nothing unrecorded before it, until they are done or `limit_s` has passed."""
    samples: list[float] = []
    start = reported = clock()
    for size in sizes:
        samples.append(timed_ms(call, size, clock))
        if clock() - start >= limit_s:
            break
        if clock() - reported > 1:
            alive(len(samples) / len(sizes))
            reported = clock()
    return samples
