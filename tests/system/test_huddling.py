import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count, islice
from pathlib import Path

import pytest

from toolkit.system import huddling

pytestmark = pytest.mark.skipif(
    not Path("/proc/thread-self/schedstat").exists(), reason="needs Linux's statistics of threads"
)


def placement():
    return os.sched_getaffinity(0), os.sched_getscheduler(0)


def placements(core):
    """Of another thread: at each of four items, and after them."""

    def take():
        with closing(huddling.on_core(count(), core)) as items:
            seen = [(item, placement()) for item in islice(items, 4)]
        assert [item for item, _ in seen] == [0, 1, 2, 3]
        return [*(each for _, each in seen), placement()]

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(take).result()


def test_a_thread_is_on_the_core_only_while_it_takes_items():
    core = huddling.some_core()
    assert placements(core) == [({core}, os.SCHED_BATCH)] * 4 + [placement()]
    assert placements(None) == placements(100_000) == [placement()] * 5


def test_a_thread_leaves_a_core_that_it_has_to_wait_for(monkeypatch):
    core, waits = huddling.some_core(), iter([0, 0, 0, 1000])
    monkeypatch.setattr(huddling, "_LOOK_S", 0)
    monkeypatch.setattr(huddling, "_waited_s", lambda: next(waits))
    assert placements(core) == [({core}, os.SCHED_BATCH)] * 2 + [placement()] * 3
