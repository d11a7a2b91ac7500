"""Percentiles and means with intervals. No sample is dropped."""

from collections.abc import Callable, Sequence

import numpy as np

from toolkit.records.schema import BatchTimes, Interval, Replay, Rotation

P99_SAMPLES = 100  # with fewer, a p99 is just the slowest call
SWITCHING_CALLS = 20  # with fewer calls of mixed sizes, the intervals say too little
_BLOCKS, _RESAMPLES = 10, 1000
_MOST_AT_ONCE = 1 << 20  # numbers, so that memory does not grow with the resamples


def interval(samples: Sequence[float] | np.ndarray, statistic: Callable[..., np.ndarray]) -> Interval:
    """A 95% bootstrap interval. It resamples runs of calls, since neighbours share clocks and caches."""
    values = np.asarray(samples, dtype=float)
    length = max(1, len(values) // _BLOCKS)
    starts = np.random.default_rng(0).integers(len(values), size=(_RESAMPLES, -(-len(values) // length), 1))
    figures = []
    for chunk in np.array_split(starts, min(_RESAMPLES, 1 + _RESAMPLES * len(values) // _MOST_AT_ONCE)):
        picks = ((chunk + np.arange(length)) % len(values)).reshape(len(chunk), -1)[:, : len(values)]
        figures.append(statistic(values[picks], axis=1))
    low, high = np.percentile(np.concatenate(figures), [2.5, 97.5])
    return _round(low), _round(high)


def overlap(first: Interval, second: Interval) -> bool:
    return first[0] <= second[1] and second[0] <= first[1]


def _round(value: float | np.floating | np.ndarray) -> float:
    return round(float(value), 4)


def _p99(values: Sequence[float] | np.ndarray, axis: int = 0) -> np.ndarray:
    return np.percentile(values, 99, axis=axis)


def p99_interval(samples_ms: Sequence[float]) -> Interval | None:
    return interval(samples_ms, _p99) if len(samples_ms) >= P99_SAMPLES else None


def throughput_interval(samples_ms: Sequence[float], images_per_call: float) -> Interval:
    low, high = interval(samples_ms, np.mean)
    return 1000 * images_per_call / high, 1000 * images_per_call / low


def batch_times(
    batch: int,
    first_calls_ms: Sequence[float],
    samples_ms: Sequence[float],
    device_samples_ms: Sequence[float],
) -> BatchTimes:
    return BatchTimes(
        batch=batch,
        first_calls_ms=tuple(first_calls_ms),
        samples_ms=tuple(samples_ms),
        p50_ms=_round(np.median(samples_ms)),
        p50_interval_ms=interval(samples_ms, np.median),
        p99_ms=_round(_p99(samples_ms)),
        p99_interval_ms=p99_interval(samples_ms),
        images_per_s=_round(1000 * batch / np.mean(samples_ms)),
        device_samples_ms=tuple(device_samples_ms),
        device_p50_ms=_round(np.median(device_samples_ms)) if device_samples_ms else None,
    )


def rotation(batches: Sequence[int], samples_ms: Sequence[float]) -> Rotation:
    """`samples_ms` holds whole rounds of `batches`."""
    rounds = np.reshape(samples_ms, (-1, len(batches))).mean(axis=1)
    return Rotation(
        samples_ms=tuple(samples_ms),
        mean_ms=_round(rounds.mean()),
        mean_interval_ms=interval(rounds, np.mean),
        images_per_s=_round(1000 * np.mean(batches) / rounds.mean()),
    )


def replay(sizes: Sequence[int], samples_ms: Sequence[float]) -> Replay:
    return Replay(
        samples_ms=tuple(samples_ms),
        mean_ms=_round(np.mean(samples_ms)),
        # A call that was met, not a blend of a stall and a warm call.
        p99_ms=_round(np.percentile(samples_ms, 99, method="higher")),
        p99_interval_ms=p99_interval(samples_ms),
        images_per_s=_round(1000 * sum(sizes[: len(samples_ms)]) / sum(samples_ms)),
    )


def replay_throughput_interval(sizes: Sequence[int], samples_ms: Sequence[float]) -> Interval:
    """Every row gets the same mix of sizes, so only how calls vary within each size is noise."""
    times, kinds = np.array(samples_ms), np.array(sizes[: len(samples_ms)])
    for size in np.unique(kinds):
        times[kinds == size] += np.mean(samples_ms) - times[kinds == size].mean()
    low, high = interval(times, np.mean)
    return 1000 * float(kinds.mean()) / high, 1000 * float(kinds.mean()) / max(low, min(samples_ms))
