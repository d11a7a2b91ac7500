"""The verdict, the cost and the gate under load, on a real report with made-up loads."""

import pytest

from tests.records.reports import YOLO
from toolkit.analysis import cost, gate
from toolkit.analysis.assessment import assess, open_report, rejudge
from toolkit.records.schema import Arrivals, Budgets, Load
from toolkit.report import comparison, html


def load(rate, p99, **others):
    fields = {"refused": 0, "batches": {1: 9, 4: 1}, "growing": False, "late_ms": 0.1, **others}
    return Load(
        rate=rate, requests=5000, p50_ms=1, p99_ms=p99, p99_interval_ms=(p99 * 0.95, p99 * 1.05), **fields
    )


def report(rate, **loads):
    whole = open_report(YOLO)
    rows = [
        row.model_copy(update={"load": loads[row.backend] if row.mode == "tuned" else ()})
        for row in whole.measured
        if row.precision == "fp16" and row.backend in loads
    ]
    changes = {"arrivals": Arrivals(rate=rate, input="jpeg"), "budgets": Budgets(p99_ms=10)}
    return assess(
        whole.model_copy(update={"rows": rows, "settings": whole.settings.model_copy(update=changes)})
    )


@pytest.mark.parametrize(
    "fault", [{"p99": 11}, {"p99": 3, "growing": True}, {"p99": 3, "refused": 0.01}, {"p99": 8, "late_ms": 6}]
)
def test_a_row_that_is_quick_back_to_back_loses_if_it_does_not_hold_under_load(fault):
    assert report(500, trt=[load(500, 3)], torch=[load(500, 9)]).recommended.backend == "trt"
    judged = report(500, trt=[load(500, **fault)], torch=[load(500, 9)])
    assert (
        judged.recommended.backend == "torch"
        and "serves 500 requests/s with p99 9.00 ms" in judged.verdict.reason
    )
    assert report(500, trt=[load(500, **fault)]).recommended is None


def test_the_highest_rate_ranks_rows_sets_the_cost_and_is_drawn():
    judged = report(
        None, trt=[load(1000, 2), load(2000, 9), load(2100, 30)], torch=[load(900, 4), load(1000, 12)]
    )
    assert (
        judged.format == 3
        and "trt fp16 tuned" in judged.verdict.reason
        and "2,000 requests/s" in judged.verdict.reason
    )
    assert cost.offers({"H100": cost.priced(judged, 7.2)})[0].cost == 1
    assert "1,000 requests/s" in rejudge(judged, Budgets(p99_ms=5), None, None).verdict.reason
    document = comparison.document({"": judged}, None, [])
    assert all(title in html.render(document) for title in ("Latency against rate", "Under load"))


@pytest.mark.parametrize(
    ("rate", "before", "after", "words"),
    [
        (500, [load(500, 3)], [load(500, 3.5)], None),
        (500, [load(500, 3)], [load(500, 9)], "The p99 at 500 requests/s rose"),
        (500, [load(500, 3)], [load(500, 3, growing=True)], "no longer keeps up"),
        (None, [load(2000, 9)], [load(1900, 9)], None),
        (None, [load(2000, 9)], [load(1500, 9), load(2000, 14)], "fell from 2,000 to 1,500"),
    ],
)
def test_the_gate_covers_load(rate, before, after, words):
    found = gate.check(report(rate, trt=before), report(rate, trt=after), 0.1).regressions
    assert [each.kind for each in found] == ["load"] * bool(words) and (
        not words or words in found[0].sentence
    )
