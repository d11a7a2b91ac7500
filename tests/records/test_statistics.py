import tracemalloc

import numpy as np
import pytest

from toolkit.records.statistics import batch_times, interval, rotation


def test_no_outlier_is_dropped():
    times = batch_times(2, [9, 1, 1], [1.0] * 97 + [500.0] * 3, [])
    assert (times.p50_ms, times.p99_ms, len(times.samples_ms)) == (1, 500, 100)
    assert times.images_per_s == pytest.approx(2000 / 15.97, abs=0.01)


def test_a_p99_of_few_samples_has_no_interval():
    assert batch_times(1, [1], [1.0] * 99, []).p99_interval_ms is None


def test_the_interval_usually_holds_the_true_median():
    rng = np.random.default_rng(0)
    bounds = [interval(rng.lognormal(0, 0.3, 200), np.median) for _ in range(100)]
    assert 85 <= sum(low <= 1 <= high for low, high in bounds) < 100


def test_drift_widens_the_interval():
    drifting = np.linspace(1, 2, 500)
    widths = [
        np.ptp(interval(s, np.mean)) for s in (drifting, np.random.default_rng(0).permutation(drifting))
    ]
    assert widths[0] > 3 * widths[1]


def test_rotation_counts_calls_and_images():
    result = rotation([1, 3], [2, 6] * 5)
    assert (result.mean_ms, result.images_per_s) == (4, 500)


def test_an_interval_of_many_samples_takes_little_memory():
    samples = np.random.default_rng(0).exponential(size=100_000)
    tracemalloc.start()
    low, high = interval(samples, np.mean)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert low < samples.mean() < high and peak < 100e6
