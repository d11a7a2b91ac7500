"""The batching rule, on a clock of its own."""

from types import SimpleNamespace

import numpy as np
import pytest

from toolkit.runtime.requests import next_batch


def lists(*numbers):
    return [[SimpleNamespace(number=number) for number in each] for each in numbers]


@pytest.mark.parametrize(
    ("waiting", "running", "expected"),
    [
        ([[]], 0, []),
        ([[5]], 0, [5]),
        ([[1, 2, 3, 4, 5, 6]], 0, [1, 2, 3, 4]),
        ([[2, 3, 4], [1, 5]], 0, [1, 5]),
        ([[1, 2]], 3, []),
        ([[1, 2, 3]], 3, [1, 2, 3]),
        ([[1, 2, 3, 4, 5]], 8, [1, 2, 3, 4]),
        ([[2, 3, 4, 5], [1]], 2, []),  # a busier size does not jump the queue
    ],
)
def test_the_oldest_requests_size_goes_first(waiting, running, expected):
    assert [each.number for each in next_batch(lists(*waiting), running, 4)] == expected


def simulate(rate, most):
    """Latencies in ms and batch sizes, where an upload takes 0.1 ms an image and the GPU 0.5 + 0.14."""
    arrivals = np.random.default_rng(0).exponential(1000 / rate, 5000).cumsum().tolist()
    coming, waiting, flights, latencies, sizes = arrivals[::-1], [], [], [], []
    now = uploaded = 0
    while coming or flights:
        now = min([*coming[-1:], *(end for end, _ in flights[:1])])
        if flights and flights[0][0] == now:
            latencies += [now - each.number for each in flights.pop(0)[1]]
        else:
            waiting.append(SimpleNamespace(number=coming.pop()))
        while len(flights) < 2 and (batch := next_batch([waiting], sum(len(b) for _, b in flights), most)):
            del waiting[: len(batch)]
            uploaded = max(now, uploaded) + 0.1 * len(batch)
            flights.append((max([uploaded, *(end for end, _ in flights)]) + 0.5 + 0.14 * len(batch), batch))
            sizes.append(len(batch))
    assert len(latencies) == len(arrivals)
    return np.array(latencies), np.array(sizes)


def test_a_lone_request_never_waits_for_company():
    assert np.percentile(simulate(5, 8)[0], 95) == pytest.approx(0.74)


def test_batches_grow_with_the_rate_and_hold_the_tail_where_single_calls_drown():
    (_, few), (latencies, many) = simulate(500, 8), simulate(3000, 8)
    assert few.mean() < 1.1 and many.mean() > 2
    assert np.percentile(latencies, 99) < 5 and np.percentile(simulate(3000, 1)[0], 99) > 1000
