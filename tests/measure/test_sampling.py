from itertools import cycle

import numpy as np

from toolkit.compare.protocol import DEFAULT
from toolkit.measure.sampling import Effort, extremes, replay, sample, sample_each
from toolkit.measure.stopwatch import Stopwatch
from toolkit.records.statistics import interval
from toolkit.system.subprocesses import Birth


class Machine:
    """A clock that moves only in calls: a millisecond an image, and 50 more after a change of size."""

    now, size = 0.0, None

    def call(self, size):
        self.now += (size + 50 * (size != self.size)) / 1000
        self.size = size

    def sample(self, sizes, **budget):
        limits = {"least": 3, "enough": 10, "most": 100, "settle_s": 0, "limit_s": 10} | budget
        return sample(self.call, sizes, Effort(**limits), lambda: None, lambda: self.now)


def test_one_size_is_timed_without_the_cost_of_arriving_at_it():
    assert Machine().sample([4]) == [4] * 10


def test_rotation_pays_for_every_switch():
    assert Machine().sample([1, 2], enough=3) == [51, 52] * 3


def test_fast_calls_get_more_samples_and_slow_ones_fewer_but_never_too_few():
    assert len(Machine().sample([1], settle_s=5)) == 100
    assert len(Machine().sample([2100])) == 5
    assert len(Machine().sample([60_000])) == 3


def test_the_fastest_and_the_slowest_input_are_found_and_one_slow_call_is_not_blamed_on_its_input():
    machine, costs, hiccups = Machine(), [2, 1, 9, 3], {3: 50}

    def call(index):
        machine.now += (costs[index] + hiccups.pop(index, 0)) / 1000

    assert extremes(call, 4, 10, lambda: None, lambda: machine.now) == [(1, 1), (2, 9)]


def test_phases_add_up_and_leave_out_what_is_not_start_up():
    ticks = iter([12, 20, 21, 23, 24])
    watch = Stopwatch(Birth(10, 11), lambda: next(ticks))
    for phase in ("reading inputs", "load", "imports", "first_result"):
        watch.mark(phase)
    cold = watch.cold()
    assert (cold.python_s, cold.imports_s, cold.load_s, cold.ready_s) == (1, 3, 1, 6)


def test_a_replay_keeps_the_first_call_and_every_switch_and_stops_at_its_limit():
    machine = Machine()
    assert replay(machine.call, [1, 1, 4, 4, 1, 1], 0.15, lambda _: None, lambda: machine.now) == [
        51,
        1,
        54,
        4,
        51,
    ]


def adaptively(costs_ms, budget=DEFAULT.warm):
    machine, costs = Machine(), cycle(costs_ms)

    def call(size):
        machine.now += next(costs) / 1000

    return sample(call, [1], budget, lambda: None, lambda: machine.now)


def test_steady_calls_stop_as_soon_as_there_is_a_p99_and_unsteady_ones_go_on():
    random = np.random.default_rng(0)
    assert len(adaptively(random.normal(4, 0.04, 2000))) == 100
    unsteady = adaptively(random.normal(4, 0.7, 2000))
    low, high = interval(unsteady, np.median)
    assert 100 < len(unsteady) < 1000 and high - low < 0.04 * np.median(unsteady)


def test_slow_steady_calls_stop_sooner_unless_a_p99_is_wanted():
    assert len(adaptively([70])) == 22
    assert len(adaptively([70], DEFAULT.for_p99().warm)) == 100


def test_a_glance_is_twenty_calls_or_three_slow_ones():
    budget = DEFAULT.for_glance().warm
    assert [len(adaptively([ms], budget)) for ms in (5, 2000)] == [20, 3]


def test_a_slow_spell_of_the_host_falls_on_every_size_and_moves_no_median():
    machine, sizes = Machine(), range(1, 9)
    last = [0]

    def call(size):
        switching, last[0] = 5 * (size != last[0]), size
        machine.now += (switching + (1.1 if 0.5 < machine.now < 1.2 else 1)) / 1000

    series = sample_each(call, [([size], DEFAULT.warm) for size in sizes], lambda: None, lambda: machine.now)
    assert [(np.median(each), max(each)) for each in series] == [(1, 1.1)] * 8
    assert all(len(each) >= 100 for each in series)


def test_a_size_that_is_steady_at_first_goes_on_for_as_long_as_the_others():
    machine, noise = Machine(), np.random.default_rng(0)

    def call(size):
        machine.now += (1 + (machine.now > 0.8) if size == 1 else noise.uniform(0.5, 1.5)) / 1000

    patterns = [([size], DEFAULT.warm) for size in (1, 2)]
    assert set(sample_each(call, patterns, lambda: None, lambda: machine.now)[0]) == {1, 2}
