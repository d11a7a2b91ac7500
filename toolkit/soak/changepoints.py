"""Change points: drops in a noisy series of rates, and growth in a series of sizes."""

from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np

ENOUGH = 8  # samples to judge at all
_SHORTEST = 3  # samples in a level
_LEAST_NOISE = 0.01
_SECOND_FALL = 0.15  # within a fall, a step this deep is one of its own


@dataclass(frozen=True)
class Fall:
    start: int
    bottom: slice  # the samples that show it best
    end: int | None  # the first sample after recovery
    sudden: bool
    held: float
    before: float
    lowest: float


def noise(logs: np.ndarray) -> float:
    """The standard deviation around the level. From samples a few apart, since neighbours move together."""
    lag = min(5, max(1, len(logs) // 12))
    steps = logs[lag:] - logs[:-lag]
    return max(_LEAST_NOISE, 1.05 * float(np.median(np.abs(steps - np.median(steps)))))


def fit(rates: np.ndarray) -> np.ndarray:
    """The rates as a few levels and slopes."""
    logs = np.log(rates)
    price = 4 * np.log(len(logs)) * noise(logs) ** 2
    # An odd sample or two is a freeze, not a level.
    width = 5 if len(logs) >= 30 else 3
    inner = np.median(np.lib.stride_tricks.sliding_window_view(logs, width), axis=1)
    smooth = np.pad(inner, width // 2, "edge")
    starts, sloped = _partition(smooth, price)
    fitted = np.empty(len(logs))
    for (start, end), has_slope in zip(pairwise([*starts, len(logs)]), sloped, strict=True):
        places, part = np.arange(end - start), smooth[start:end]
        line = np.polyval(np.polyfit(places, part, 1), places) if has_slope else np.median(part)
        fitted[start:end] = np.clip(line, part.min(), part.max())
    return np.exp(fitted)


def _partition(values: np.ndarray, price: float) -> tuple[list[int], list[bool]]:
    """The pieces with the least squared error, at `price` for each piece and again for each slope."""
    count, values = len(values), values - values.mean()
    sums = [np.append(0, np.cumsum(each)) for each in (values, values**2, values * np.arange(count))]
    best, choice = np.append(0, np.full(count, np.inf)), {}
    for end in range(_SHORTEST, count + 1):
        start = np.arange(end - _SHORTEST + 1)
        length, (total, squares, moment) = end - start, (each[end] - each[start] for each in sums)
        gain = (moment - total * (start + end - 1) / 2) ** 2 / (length * (length**2 - 1.0) / 12) - price
        gain[length < 2 * _SHORTEST] = 0
        cost = best[start] + squares - total**2 / length - np.maximum(gain, 0) + price
        winner = int(cost.argmin())
        best[end], choice[end] = cost[winner], (winner, bool(gain[winner] > 0))
    pieces = [choice[count]]
    while pieces[0][0]:
        pieces.insert(0, choice[pieces[0][0]])
    return [start for start, _ in pieces], [has_slope for _, has_slope in pieces]


def find_falls(rates: np.ndarray, notice: float) -> list[Fall]:
    """Where the rates lay more than `notice`, and more than noise, below what they had held."""
    falls, width = _falls(rates, notice), len(rates) // 20
    if width < 3:
        return falls
    # A rate that begins to swing, as a throttling GPU's does, looks like noise until it is averaged.
    means = rates[: len(rates) // width * width].reshape(-1, width).mean(axis=1)
    for coarse in _falls(means, notice):
        start, end = coarse.start * width, coarse.end * width if coarse.end else None
        if any(fall.start < (end or len(rates)) and (fall.end or len(rates)) > start for fall in falls):
            continue
        near = max(1, start - width)
        low = np.flatnonzero(rates[near : start + width] < coarse.lowest)
        start = near + int(low[0]) if coarse.sudden and len(low) else start
        bottom = slice(coarse.bottom.start * width, coarse.bottom.stop * width)
        falls.append(replace(coarse, start=start, bottom=bottom, end=end))
    return sorted(falls, key=lambda fall: fall.start)


def _falls(rates: np.ndarray, notice: float) -> list[Fall]:
    if len(rates) < ENOUGH:
        return []
    fitted, sigma = fit(rates), noise(np.log(rates))
    # The opening level, or a better one that went on to be the usual one. A short burst is neither.
    opening = fitted[0]
    usual = [np.median(fitted[: place + 1]) for place in range(len(rates))]
    settled = max(_SHORTEST, min(30, len(rates) // 10))
    held = np.maximum.accumulate(
        np.where(np.arange(len(rates)) < settled, opening, np.maximum(usual, opening))
    )
    falls = []
    for is_low, group in groupby(range(len(rates)), (fitted < held * (1 - notice)).__getitem__):
        run = list(group)
        if not is_low or not run[0]:
            continue
        cuts = [run[0], *_second_falls(fitted, rates, run), run[-1] + 1]
        recovered = run[-1] + 1 if run[-1] + 1 < len(rates) else None
        for start, end in pairwise(cuts):
            fall = _describe(fitted, start, end, recovered, float(held[start]), start > run[0])
            if np.log(fall.held / fall.lowest) > 1.5 * sigma + 5 * sigma / np.sqrt(end - start):
                falls.append(fall)
    return falls


def _second_falls(fitted: np.ndarray, rates: np.ndarray, run: list[int]) -> list[int]:
    """Steps down inside a fall. They must stand clear of its scatter, which may be far above the rest's."""
    cuts, side = [run[0]], 2 * _SHORTEST
    for start in range(run[0] + side, run[-1] + 2 - side):
        steepest = (fitted[start : start + 3] / fitted[start - 1 : start + 2]).argmin() == 0
        if (
            steepest
            and start - cuts[-1] >= side
            and fitted[start + 1] < (1 - _SECOND_FALL) * fitted[start - 2]
        ):
            before, after = (
                rates[max(cuts[-1], start - 12) : start],
                rates[start : min(run[-1] + 1, start + 12)],
            )
            if np.percentile(after, 75) < (1 - _SECOND_FALL) * np.percentile(before, 25):
                cuts.append(start)
    return cuts[1:]


def _describe(
    fitted: np.ndarray, start: int, end: int, recovered: int | None, held: float, cut: bool
) -> Fall:
    part = fitted[start:end]
    lowest = float(part.min())
    sudden = cut or fitted[start - 1] - part[: 2 * _SHORTEST].min() >= (held - np.median(part)) / 2
    if sudden:
        bottom = slice(start, min(end, start + 30))
    else:
        lows = start + np.flatnonzero(part <= lowest + (held - lowest) / 5)
        bottom = slice(int(lows[0]), int(lows[-1]) + 1)
        # Back up the slope, and across any level on it that was low already.
        while start and (
            fitted[start - 1] > fitted[start] or fitted[start - 1] == fitted[start] < held * 0.975
        ):
            start -= 1
    before = float(fitted[max(0, start - 1)])
    return Fall(start, bottom, recovered, bool(sudden), held, before, lowest)


def find_growth(sizes: np.ndarray, least: float) -> int | None:
    """Where a rise of `least` or more began that had not stopped by the end. Warming up is not one."""
    # The later stretches too, for a leak that starts late.
    for skipped in (len(sizes) // 10, len(sizes) // 2, 3 * len(sizes) // 4, 9 * len(sizes) // 10):
        if len(part := sizes[skipped:]) < 2 * ENOUGH:
            break
        # The floor of each stretch: what a collector frees again is no leak.
        floors = np.array([each.min() for each in np.array_split(part, ENOUGH)])
        rise, jitter = floors[-1] - floors[0], np.median(np.abs(np.diff(part)))
        rising = np.diff(floors) >= rise / 25
        if rise >= max(least, 4 * jitter) and rising.sum() >= 3 and rising[-2:].any():
            start = int(np.flatnonzero(sizes <= floors[0] + rise / 50)[-1])
            return 0 if start <= len(sizes) // 7 else start
    return None
