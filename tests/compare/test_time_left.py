from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from tests.records.reports import DETR_DEFAULT, YOLOX_DEFAULT, row
from toolkit.compare.time_left import Ahead, TimeLeft, seconds_left
from toolkit.records.reader import read_report
from toolkit.records.schema import Step

FIRST, TUNED, PLAIN, ENGINE = (
    row(name, 1).key for name in ("trt fp16 tuned", "ort fp16 tuned", "ort fp16 plain", "trt fp16 plain")
)


def test_a_backend_that_starts_slowly_is_expected_to_do_so_again():
    assert seconds_left({FIRST: 10, TUNED: 60}, [Ahead(PLAIN)]) == pytest.approx(63)
    assert seconds_left({FIRST: 10, TUNED: 60}, [Ahead(ENGINE)]) == seconds_left({FIRST: 10}, [Ahead(ENGINE)])


def test_a_row_that_is_overdue_is_not_always_about_to_end():
    took = {FIRST: 10, TUNED: 10}
    assert [seconds_left(took, [Ahead(PLAIN)], running_s) for running_s in (4, 70)] == [9, 63]


def test_a_row_whose_stalls_were_short_is_about_to_end_once_they_are_over():
    clock = SimpleNamespace(steps=[], now=lambda: now_s)
    left = TimeLeft(clock)
    for key, start_s, stalled_s, waiting in (FIRST, 0, 9, [TUNED, PLAIN]), (TUNED, 10, 69, [PLAIN]):
        now_s = stalled_s
        left.before("1/3 a row: timing warm calls")
        now_s += 1
        clock.steps.append(Step(name=key.name, kind="row", start_s=start_s, seconds=now_s - start_s))
        left.after(key, list(map(Ahead, waiting)))
    now_s = 80
    assert left.before("3/3: loading").startswith("[about 50 s left]")
    assert left.before("3/3: timing warm calls").startswith("[about 4 s left]")


def test_whole_rows_and_slow_builds_count():
    assert seconds_left({FIRST: 900}, [Ahead(TUNED, is_partial=False)]) > 900
    assert 480 < seconds_left({FIRST: 10}, [Ahead(ENGINE, build_s=480)]) < 520


@pytest.mark.parametrize("path", [DETR_DEFAULT, YOLOX_DEFAULT])
def test_it_is_within_a_factor_of_two_all_through_a_real_run(path):
    report = read_report(path)
    keys = {row.name: row.key for row in report.rows}
    rows = [step for step in report.steps if step.kind == "row"]
    builds = [step for step in report.steps if step.kind == "engine"]
    end_s, took = rows[-1].end_s + 3, {}
    for done, (last, step) in enumerate(pairwise(rows), 1):
        inside = [each.seconds for each in builds if last.start_s <= each.start_s < last.end_s]
        took[keys[last.name]] = last.seconds - max(inside, default=0)
        waiting = [Ahead(keys[each.name]) for each in rows[done:]]
        for now in np.arange(last.end_s, step.end_s):
            assert 0.5 < seconds_left(took, waiting, now - last.end_s) / (end_s - now) < 2, (step.name, now)
