"""Timing calls. One clock, outside the backends."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from toolkit.records.statistics import interval

FIRST_CALLS = 3

Clock = Callable[[], float]


@dataclass(frozen=True)
class Budget:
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


QUICK = Budget(least=3, enough=100, most=100, settle_s=0, limit_s=0.5)


def timed_ms(call: Callable[[int], object], size: int, clock: Clock = time.perf_counter) -> float:
    start = clock()
    call(size)
    return round((clock() - start) * 1000, 4)


def sample(
    call: Callable[[int], object],
    sizes: Sequence[int],
    budget: Budget,
    alive: Callable[[], None],
    clock: Clock = time.perf_counter,
) -> list[float]:
    """Whole rounds of `sizes`. `alive` is called about once a second, between calls."""
    # One round unrecorded: it starts from some other size, which is not the pattern being measured.
    for size in sizes:
        if timed_ms(call, size, clock) > 1000:
            alive()
    samples: list[float] = []
    rounds: list[float] = []
    start = reported = clock()
    next_look = 0.0
    while not budget.is_spent(count := len(rounds), seconds := clock() - start):
        if budget.is_enough(count, seconds) and count >= next_look:
            if budget.precision is None or _is_precise(rounds, budget.precision):
                break
            next_look = 1.5 * count  # a look takes milliseconds, in which the GPU idles
        for size in sizes:
            samples.append(timed_ms(call, size, clock))
            if clock() - reported > 1:
                alive()
                reported = clock()
        rounds.append(sum(samples[-len(sizes) :]) / len(sizes))
    return samples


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
    again = sample(call, pair, Budget(least=3, enough=15, most=15, settle_s=0, limit_s=limit_s), alive, clock)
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
