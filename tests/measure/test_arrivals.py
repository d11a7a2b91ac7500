"""The generator against a single server on a clock of its own, whose queueing is known in closed form."""

from collections import Counter, deque
from concurrent.futures import Future
from itertools import count
from types import SimpleNamespace

import pytest

from toolkit import Overloaded
from toolkit.analysis.loads import faults, holds
from toolkit.measure.arrivals import search, send, summarise


class Server:
    """Takes 1 ms a request, in order."""

    def __init__(self, most=10**9, stall_at=None):
        self.now, self._queue, self._most, self._stall_at = 0.0, deque(), most, stall_at

    def submit(self, item):
        if self._stall_at and self.now > self._stall_at:
            self._stall_at = None
            self.sleep(0.5)
        if len(self._queue) >= self._most:
            raise Overloaded("full")
        self._queue.append((max(self.now, self._queue[-1][0] if self._queue else 0) + 0.001, Future()))
        return self._queue[-1][1]

    def sleep(self, seconds):
        end = self.now + seconds
        while self._queue and self._queue[0][0] <= end:
            self.now, future = self._queue.popleft()
            if future.set_running_or_notify_cancel():
                future.set_result(None)
        self.now = end


def run(rate, seconds=10, **options):
    server = Server(**options)
    return summarise(
        send(server.submit, [0], rate, seconds, tuple, lambda: server.now, server.sleep), Counter()
    )


def test_a_steady_queue_waits_as_theory_says():
    server = Server()
    trial = send(server.submit, [0], 500, 40, tuple, lambda: server.now, server.sleep)
    # An M/D/1 queue at half load waits half a service on average.
    assert (trial.done - trial.due).mean() == pytest.approx(0.0015, rel=0.03)
    load = summarise(trial, Counter())
    assert holds(load, 10) and not holds(load, 2) and load.requests == 20_000 and load.late_ms < 0.01


@pytest.mark.parametrize("rate", [1030, 5000])
def test_a_growing_queue_fails_even_a_generous_budget(rate):
    assert [text for *_, text in faults(run(rate, 5), 1e6)] == [
        f"At {rate:,} requests/s its queue keeps growing."
    ]


def test_refusals_fail_although_the_rest_are_quick():
    load = run(2000, 5, most=4)
    assert load.refused == pytest.approx(0.5, abs=0.03) and load.p99_ms < 5 and not holds(load, 10)


def test_a_late_generator_counts_from_when_each_was_due_and_never_passes():
    load = run(100, stall_at=3)
    assert 300 < load.late_ms < load.p99_ms < 600
    ((*_, text),) = faults(load, 600)
    assert "generator itself ran" in text


@pytest.mark.parametrize("guess", [400, 1000, 6000])
def test_the_search_closes_in_on_the_highest_rate(guess):
    turns = count()

    def trial(rate):
        """The second is held up by chance."""
        return SimpleNamespace(
            rate=rate, refused=0, growing=rate > 900, holds=next(turns) != 1 and rate <= 800
        )

    loads = search(trial, lambda load: load.holds, guess)
    assert max(load.rate for load in loads if load.rate <= 800) > 750 and len(loads) <= 12


def test_the_search_gives_up_where_nothing_holds():
    assert len(search(lambda rate: SimpleNamespace(rate=rate, refused=1), lambda load: False, 1000)) == 3
