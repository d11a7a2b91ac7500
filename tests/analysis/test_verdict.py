import pytest

from tests.records.reports import SETTINGS, detr, row
from toolkit.analysis.assessment import rejudge
from toolkit.analysis.stalls import slowest_first_calls
from toolkit.analysis.verdict import decide
from toolkit.records.schema import Budgets, Replayed
from toolkit.records.statistics import replay


def within(**budgets):
    return SETTINGS.model_copy(update={"budgets": Budgets(**budgets)})


def judged(min_matched=None, max_map_drop=None, **budgets):
    return rejudge(detr(), Budgets(**budgets), min_matched, max_map_drop).verdict


def test_a_fast_row_that_is_wrong_or_unverified_loses():
    rows = [row("trt fp16 tuned", 1, 0.94), row("trt fp32 tuned", 2, 0.97), row("ort fp16 tuned", 3, None)]
    assert decide(rows, SETTINGS).fastest is None
    assert decide([*rows, row("torch fp16 tuned", 9, 0.96)], SETTINGS).recommended.name == "torch fp16 tuned"


def test_overlapping_intervals_tie_and_load_gets_a_tuned_row():
    verdict = decide(
        [row("ort fp32 plain", 1), row("ort fp32 tuned", 1.01), row("torch fp32 tuned", 2)], SETTINGS
    )
    assert verdict.fastest.name == verdict.recommended.name == "ort fp32 tuned"
    assert [key.name for key in verdict.ties] == ["ort fp32 plain"]


def test_a_row_that_loses_too_much_map_is_never_recommended():
    rows = [row("trt fp16 tuned", 1, map_drop=0.51), row("trt fp32 tuned", 2, map_drop=0.5)]
    assert [key.name for key in decide(rows, SETTINGS).ranking] == ["trt fp32 tuned"]


def test_a_stall_on_the_second_call_is_found():
    (stalled,) = slowest_first_calls(row("torch fp32 plain", 5, first=(9, 800, 5)))
    (smooth,) = slowest_first_calls(row("torch fp32 tuned", 5, first=(9, 6, 5)))
    assert (stalled.stalls, stalled.call, stalled.ms, smooth.stalls) == (True, 2, 800, False)


@pytest.mark.parametrize(
    ("limits", "name", "batch"),
    [
        ({}, "trt fp16 tuned", 8),
        ({"p99_ms": 8}, "trt fp16 tuned", 5),
        ({"p99_ms": 2.5, "cold_start_s": 7, "memory_mb": 1100}, "trt fp16 tuned", 1),
        ({"min_matched": 0.995}, "torch fp16 tuned", 8),
        ({"min_matched": 0.99, "max_map_drop": 0.1}, "ort fp16 tuned", 8),
        ({"min_matched": 0.995, "cold_start_s": 8}, "trt fp32 tuned", 7),
    ],
)
def test_on_a_real_report_the_budgets_decide_the_row_and_the_batch(limits, name, batch):
    verdict = judged(**limits)
    assert (verdict.recommended.name, verdict.batch) == (name, batch)
    assert verdict.ranking[0] == verdict.recommended and f"Deploy {name} at batch {batch}" in verdict.reason
    assert len(verdict.losers) + len(verdict.equals) == 11


def test_each_loser_has_the_budgets_that_it_broke():
    losers = {each.row.name: each for each in judged(p99_ms=8, cold_start_s=10, memory_mb=2048).losers}
    assert losers["torch fp32 plain"].broke == ("p99", "cold-start", "max-memory")
    assert losers["torch fp16 tuned"].reason == "Its cold start takes 10.6 s, over the budget of 10 s."
    assert losers["torch fp32 tuned"].broke == ("max-memory",)
    assert losers["trt fp32 tuned"].broke == () and "It is slower" in losers["trt fp32 tuned"].reason


def test_with_nothing_inside_the_budgets_the_nearest_miss_is_given():
    verdict = judged(p99_ms=2)
    assert (verdict.recommended, verdict.batch, verdict.nearest_miss.name) == (None, None, "trt fp16 tuned")
    assert "p99 at batch 1 is 2.15 ms, over the p99 budget of 2 ms" in verdict.reason


def test_rows_and_sizes_whose_intervals_overlap_are_a_tie():
    rows = [
        row("trt fp16 tuned", [1.005, 2]),
        row("ort fp16 tuned", [1.2, 2.01]),
        row("torch fp16 tuned", [2, 3]),
    ]
    verdict = decide(rows, SETTINGS)
    assert [key.name for key in verdict.equals] == ["ort fp16 tuned"]
    assert [loser.row.name for loser in verdict.losers] == ["torch fp16 tuned"]
    assert (
        "tie with ort fp16 tuned" in verdict.caveats[0] and "Batch 1 ties with batch 2" in verdict.caveats[1]
    )


def test_too_few_samples_for_a_p99_are_said_to_be_so():
    few, enough = (decide([row("trt fp16 tuned", 1, count=count)], within(p99_ms=5)) for count in (99, 100))
    assert "99 samples are too few for a p99" in few.caveats[0] and "p99 1" not in few.reason
    assert enough.caveats == () and "p99 1.12 ms (budget 5 ms)" in enough.reason


def test_a_budget_that_could_not_be_measured_is_not_met():
    assert decide([row("trt fp16 tuned", 1)], within(memory_mb=9999)).recommended is None


def test_with_traffic_the_stalls_of_the_replay_count_against_the_p99():
    sizes = [1] * 200
    settings = within(p99_ms=10).model_copy(update={"traffic": Replayed(name="log", calls=200, sizes=sizes)})
    stalling = row("trt fp16 tuned", 1, replay=replay(sizes, [30] * 3 + [1] * 197))
    steady = row("ort fp16 tuned", 2, replay=replay(sizes, [2] * 200))
    verdict = decide([stalling, steady], settings)
    assert verdict.recommended.name == "ort fp16 tuned"
    assert "p99 on this traffic is 30.0 ms" in verdict.losers[0].reason


def test_plain_mode_is_not_called_fastest_where_tuned_mode_is_the_same_code():
    rows = [row("ort fp32 plain", 1.0), row("ort fp32 tuned", 1.2)]
    assert decide(rows, SETTINGS).fastest.mode == "plain"
    verdict = decide([each.model_copy(update={"device": "cpu"}) for each in rows], SETTINGS)
    assert (verdict.fastest.mode, verdict.ties[0].mode) == ("tuned", "plain")
    assert "noise" in verdict.losers[0].reason
