import pytest

from tests.records.reports import SETTINGS, YOLOX_DEFAULT, detr, flat, row
from toolkit.analysis import gate
from toolkit.analysis.assessment import assess, rejudge
from toolkit.compare.leader import beats, leader_of
from toolkit.package.manifest import Compilation
from toolkit.records.reader import read_report
from toolkit.records.schema import Budgets
from toolkit.records.statistics import rotation
from toolkit.report.comparison import document


def report_of(*rows, complete=False, **settings):
    settings = SETTINGS.model_copy(update={"batches": (1, 2, 3), "protocol": "default", **settings})
    return assess(detr().model_copy(update={"rows": rows, "settings": settings, "complete": complete}))


def glance(name, first_ms, last_ms, **others):
    whole = row(name, [first_ms, 1, last_ms], partial=True, cut_short=(1, 3), **others)
    mixed = rotation([1, 3], [first_ms, last_ms] * 20)
    return whole.model_copy(update={"batches": whole.batches[::2], "rotation": mixed})


def test_a_rival_is_beaten_only_if_it_is_clearly_slower():
    leader = leader_of(report_of(row("trt fp16 tuned", [1, 2, 3])))
    assert beats(leader, glance("ort fp16 tuned", 3, 4), None)
    assert not beats(leader, glance("ort fp16 tuned", 3, 3.2), None)
    # Its small calls are as quick, and that wins nothing.
    leader = leader_of(report_of(row("trt fp16 tuned", [1, 1.2, 1.4])))
    assert beats(leader, glance("trt fp32 tuned", 1, 1.8), None)


@pytest.mark.parametrize(
    ("first", "settings"),
    [
        (row("trt fp16 tuned", [1, 2, 3], matched=0.5), {}),
        (row("trt fp16 tuned", [1, 2, 3], matched=None), {}),
        (row("trt fp16 plain", [1, 2, 3]), {}),
        (row("trt fp16 tuned", [1, 2, 3]), {"budgets": Budgets(p99_ms=0.5)}),
    ],
)
def test_a_row_that_could_not_be_recommended_does_not_lead(first, settings):
    assert leader_of(report_of(first, **settings)) is None


def test_rows_with_cuda_graphs_are_told_apart_by_the_gpus_own_time():
    rows = {row.name: row for row in read_report(YOLOX_DEFAULT).measured}
    half, full = (rows[f"trt {precision} tuned"] for precision in ("fp16", "fp32"))
    at_a_glance = [
        each.model_copy(update={"batches": each.batches[::7], "partial": True}) for each in (half, full)
    ]
    # FP32's calls take only 7% longer at batch 8, which a spell of the host could explain.
    assert beats(half, at_a_glance[1], None)
    assert not beats(full, at_a_glance[0], None) and not beats(half, at_a_glance[0], None)


def test_a_steadier_row_keeps_its_chance_where_the_leaders_tail_breaks_the_budget():
    first, rival = row("trt fp16 tuned", [1, 1.1, 1.2]), glance("ort fp16 tuned", 1.6, 2.4)
    spiky = first.batches[2].model_copy(update={"samples_ms": (*first.batches[2].samples_ms, 9)})
    leader = first.model_copy(update={"batches": (*first.batches[:2], spiky)})
    assert beats(leader, rival, None) and not beats(leader, rival, 5)


def test_the_report_says_what_was_cut_short_and_what_compiling_took():
    cold = detr().measured[-1].cold
    first = row("trt fp16 tuned", [1, 2, 3], cold=cold, compilation=Compilation(seconds=40, processes=7))
    report = report_of(first, glance("ort fp16 tuned", 3, 4, beaten_by=first.key))
    (note,) = document({"": report}, None, []).parts[0].notes
    assert note.lead == "Cut short: ort fp16 tuned" and "batch 1,3, where trt fp16 tuned" in note.lines[0]
    assert any("40.0 s in 7 processes" in line for each in report.findings for line in each.evidence)


def test_a_partial_row_is_never_recommended_since_its_start_flatters_it():
    slow, quick = (detr().measured[-1].cold.model_copy(update={"ready_s": each}) for each in (9, 1))
    rows = row("trt fp16 tuned", [1, 2, 3], cold=slow), glance("ort fp16 tuned", 3, 4, cold=quick)
    verdict = rejudge(report_of(*rows, complete=True), Budgets(cold_start_s=2), None, None).verdict
    assert verdict.recommended is None and "glance was taken at ort fp16 tuned" in flat(verdict.caveats[-1])


def test_a_partial_row_is_compared_at_its_own_batch_sizes():
    whole, part = row("trt fp16 tuned", [2, 30, 4]), glance("trt fp32 tuned", 3, 6)
    assert "fp16" not in [each.kind for each in report_of(whole, part).findings]
    assert "fp16" in [each.kind for each in report_of(whole, glance("trt fp32 tuned", 2, 4)).findings]
    before, after = report_of(glance("trt fp16 tuned", 2, 4)), report_of(whole)
    assert not gate.check(before, after, 0.1).regressions
    assert gate.check(before, report_of(row("trt fp16 tuned", [4, 30, 8])), 0.1).regressions
