import pytest
from toolkit.compare.row_queue import seconds_left

from tests.records.reports import SETTINGS, detr, row
from toolkit.analysis.assessment import assess
from toolkit.compare.leader import leader_of
from toolkit.package.manifest import Compilation
from toolkit.records.schema import Budgets
from toolkit.report.comparison import document


def unfinished(*rows, **settings):
    settings = SETTINGS.model_copy(update={"batches": (1, 2), "adaptive": True, **settings})
    return assess(detr().model_copy(update={"rows": rows, "settings": settings, "complete": False}))


def test_only_sizes_at_which_a_row_is_clearly_slower_are_cut_short():
    leader = leader_of(unfinished(row("trt fp16 tuned", [1, 2])))
    assert leader.beats(row("ort fp16 tuned", [3, 2.3]).batches) == (1,)


@pytest.mark.parametrize(
    ("first", "settings"),
    [
        (row("trt fp16 tuned", [1, 2], matched=0.5), {}),
        (row("trt fp16 tuned", [1, 2], matched=None), {}),
        (row("trt fp16 plain", [1, 2]), {}),
        (row("trt fp16 tuned", [1, 2]), {"budgets": Budgets(p99_ms=0.5)}),
        (row("trt fp16 tuned", [1, 2]), {"adaptive": False}),
    ],
)
def test_a_row_that_could_not_be_recommended_cuts_nothing_short(first, settings):
    assert leader_of(unfinished(first, **settings)) is None


def test_a_steadier_row_keeps_its_chance_where_the_leaders_tail_breaks_the_budget():
    first = row("trt fp16 tuned", [1, 1.2])
    spiky = first.batches[1].model_copy(update={"samples_ms": (*first.batches[1].samples_ms, 9)})
    report = unfinished(
        first.model_copy(update={"batches": (first.batches[0], spiky)}), budgets=Budgets(p99_ms=5)
    )
    assert leader_of(report).beats(row("ort fp16 tuned", [1.6, 1.6]).batches) == (1,)


def test_the_report_says_what_was_cut_short_and_what_compiling_took():
    cold = detr().measured[-1].cold
    first = row("trt fp16 tuned", [1, 2], cold=cold, compilation=Compilation(seconds=40, processes=7))
    report = unfinished(first, row("ort fp16 tuned", [3, 4], cut_short=(1, 2), beaten_by=first.key))
    (note,) = document({"": report}, None, []).parts[0].notes
    assert note.lead == "Cut short: ort fp16 tuned" and "batch 1-2, where trt fp16 tuned" in note.lines[0]
    assert any("40.0 s in 7 processes" in line for each in report.findings for line in each.evidence)


def test_the_time_left_allows_for_plain_engines_being_slow():
    tuned, other, plain = (
        row(name, 1).key for name in ("trt fp16 tuned", "ort fp16 tuned", "trt fp16 plain")
    )
    assert seconds_left({}, [other]) is None
    assert seconds_left({tuned: 10}, [other]) == 10 < seconds_left({tuned: 10}, [plain])
