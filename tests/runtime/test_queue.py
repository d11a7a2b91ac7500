"""The rules that form a batch and choose its lane."""

from collections import deque

import pytest

from toolkit.runtime.job import Job, Options
from toolkit.runtime.scheduling.lane import Lane, free_lane
from toolkit.runtime.scheduling.queue import next_batch


def job(arrival, batch=4):
    return Job(None, Options(None, batch, 1), ready_at=arrival)


@pytest.mark.parametrize(
    ("waiting", "expected"),
    [
        ([[]], []),
        ([[5]], [5]),  # a lone request never waits for company
        ([[1, 2, 3, 4, 5, 6]], [1, 2, 3, 4]),
        ([[2, 3, 4], [1, 5]], [1, 5]),
        ([[2, 3, 4, 5], [1]], [1]),  # a busier input size does not jump the queue
    ],
)
def test_the_oldest_jobs_input_size_goes_first(waiting, expected):
    assert [each.ready_at for each in next_batch([deque(map(job, each)) for each in waiting])] == expected


@pytest.mark.parametrize(("limits", "size"), [([1, 4], 1), ([4, 1], 1), ([4, 2, 4], 2), ([4, 4, 2], 2)])
def test_no_job_is_in_a_larger_batch_than_it_allows(limits, size):
    assert len(next_batch([deque(job(*each) for each in enumerate(limits))])) == size


def test_the_second_lane_takes_its_own_sizes_while_the_first_is_busy():
    lanes = first, second = Lane(None, range(1, 5)), Lane(None, {2, 4})
    assert free_lane(lanes, 2) is first and free_lane(lanes, 2, taken=first) is second
    with first.lock:
        assert [free_lane(lanes, size) for size in range(1, 5)] == [None, second, None, second]
