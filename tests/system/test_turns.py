"""`huddling.in_turns`."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from toolkit.system import huddling
from toolkit.system.huddling import in_turns


@pytest.mark.parametrize("length", [0, 3, 4, 9])
def test_every_item_comes_in_order_and_before_a_failure(length):
    def failing():
        yield from range(length)
        raise OSError("cut short")

    assert list(in_turns(range(length), 4)) == list(range(length))
    given = []
    with pytest.raises(OSError, match="cut short"):
        given.extend(in_turns(failing(), 4))
    assert given == list(range(length))


def test_no_reader_interrupts_anothers_turn(monkeypatch):
    monkeypatch.setattr(huddling, "_PATIENCE_S", 60)
    read = []

    def items(reader):
        for at in range(12):
            time.sleep(0.001)
            read.append(reader)
            yield at

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda reader: sum(in_turns(items(reader), 4)), range(4))) == [66] * 4
    assert all(len(set(read[at : at + 4])) == 1 for at in range(0, 48, 4))


def test_a_stalled_reader_stops_no_other():
    has_stalled, may_go_on = threading.Event(), threading.Event()

    def stalling():
        has_stalled.set()
        yield may_go_on.wait(30)

    with ThreadPoolExecutor(1) as pool:
        stalled = pool.submit(list, in_turns(stalling(), 4))
        has_stalled.wait()
        assert list(in_turns(range(9), 4)) == list(range(9))
        may_go_on.set()
        assert stalled.result() == [True]
