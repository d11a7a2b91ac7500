import pytest

from tests.records.reports import row
from toolkit.compare.time_left import Ahead, seconds_left

FIRST, TUNED, PLAIN, ENGINE = (
    row(name, 1).key for name in ("trt fp16 tuned", "ort fp16 tuned", "ort fp16 plain", "trt fp16 plain")
)


def test_a_backend_that_starts_slowly_is_expected_to_do_so_again():
    assert seconds_left({FIRST: 10, TUNED: 60}, [Ahead(PLAIN)]) == pytest.approx(60)
    assert seconds_left({FIRST: 10, TUNED: 60}, [Ahead(ENGINE)]) == seconds_left({FIRST: 10}, [Ahead(ENGINE)])


def test_a_row_that_is_overdue_is_not_always_about_to_end():
    took = {FIRST: 10, TUNED: 10}
    assert [seconds_left(took, [Ahead(PLAIN)], running_s) for running_s in (4, 70)] == [6, 60]


def test_whole_rows_and_slow_builds_count():
    assert seconds_left({FIRST: 900}, [Ahead(TUNED, is_partial=False)]) > 900
    assert 480 < seconds_left({FIRST: 10}, [Ahead(ENGINE, build_s=480)]) < 520
