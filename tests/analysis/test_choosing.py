"""The choice among candidates, from a real report with other figures."""

import numpy as np
import pytest

from tests.records.reports import YOLOX_DEFAULT
from toolkit.analysis.assessment import assess, open_report, rejudge
from toolkit.analysis.choosing import choose
from toolkit.records.candidates import Entrant
from toolkit.records.schema import Budgets
from toolkit.records.scores import Part

REAL = open_report(YOLOX_DEFAULT)
LUCK = np.random.default_rng(0).normal(0, 3, 400)  # of the images drawn, which all candidates share


def entrant(name, score, slowdown, noise=0.1, annotated=80, **budgets):
    row, own = REAL.best, np.random.default_rng(list(name.encode())).normal(0, noise, 400)
    scores = {"map": score, "resampled_maps": tuple(score + LUCK + own)} if annotated else {"map": None}
    batches = [
        each.model_copy(
            update={
                "p50_ms": each.p50_ms * slowdown,
                "p99_ms": each.p99_ms * slowdown,
                "samples_ms": tuple(ms * slowdown for ms in each.samples_ms),
                "images_per_s": each.images_per_s / slowdown,
            }
        )
        for each in row.batches
    ]
    row = row.model_copy(
        update={"accuracy": row.accuracy.model_copy(update=scores), "batches": tuple(batches)}
    )
    inputs = REAL.inputs.model_copy(update={"annotated": annotated})
    report = assess(REAL.model_copy(update={"rows": (row,), "inputs": inputs}))
    return Entrant(name=name, package=f"build/{name}", report=rejudge(report, Budgets(**budgets), None, None))


def field(**options):
    figures = ("small", 30, 1), ("poor", 29, 2), ("medium", 40, 3), ("large", 41, 20)
    return [entrant(*each, **options) for each in figures]


def test_the_most_accurate_wins_since_the_bootstrap_is_paired():
    contest = choose(field())
    assert contest.chosen == "large" and '("build/large", "trt", precision="fp16"' in contest.load
    assert [each.name for each in contest.candidates if each.on_frontier] == ["small", "medium", "large"]
    assert contest.candidates[2].map_gap == pytest.approx((-1.28, -0.72), abs=0.03)


def test_of_a_tie_the_faster_wins():
    contest = choose(field(noise=1))
    assert contest.chosen == "medium" and "lead of 1.00 mAP may be chance" in contest.reason
    assert [each.is_tie for each in contest.candidates] == [False, False, True, None]


def test_a_budget_rules_out_the_most_accurate():
    contest = choose(field(p99_ms=5 * REAL.best.batches[0].p99_ms))
    assert contest.chosen == "medium" and "over the p99 budget" in contest.candidates[3].reason


@pytest.mark.parametrize(("least", "chosen"), [(20, "small"), (35, "medium"), (41, "large"), (50, None)])
def test_min_map_takes_the_fastest_that_reaches_it(least, chosen):
    contest = choose(field(min_map=least))
    assert contest.chosen == chosen
    assert chosen or "The closest is large. It scores 41.00 mAP, under --min-map 50" in contest.reason


def test_without_annotations_there_are_times_and_no_choice():
    contest = choose(field(annotated=0))
    assert contest.chosen is None and "Accuracy cannot be ranked" in contest.reason
    assert all(each.p50_ms and not each.on_frontier for each in contest.candidates)


def test_reports_with_different_budgets_are_all_held_to_the_strictest():
    contest = choose([entrant("small", 30, 1), entrant("medium", 40, 3, min_map=35)])
    assert contest.chosen == "medium" and "strictest" in contest.caveats[0]


def test_a_fixed_batch_size_does_not_win_by_being_small():
    def at(name, slowdown, batch, **model):
        own = entrant(name, 30, slowdown, min_map=20)
        row, report = own.report.best, own.report
        changes = {
            "rows": (row.model_copy(update={"batches": row.batches[batch - 1 : batch]}),),
            "settings": report.settings.model_copy(update={"batches": (batch,)}),
            "model": report.model.model_copy(update=model),
        }
        return own.model_copy(update={"report": assess(report.model_copy(update=changes))})

    contest = choose([at("fixed", 1, 1, fixed_batch=1), at("free", 1, 8)])
    assert contest.chosen == "free" and "as many calls as 8 images take" in contest.caveats[0]


def test_a_failure_is_listed_and_the_others_are_judged():
    contest = choose([Entrant(name="broken", failure="It is cut short."), *field()])
    assert contest.chosen == "large" and contest.candidates[0].reason == "It is cut short."


@pytest.mark.parametrize(("ap", "objects", "is_found"), [(40, 30, True), (58, 300, False), (40, 1, False)])
def test_a_class_that_a_lower_precision_harms_is_a_finding(ap, objects, is_found):
    accuracy = REAL.best.accuracy.model_copy(update={"classes": {"kite": Part(ap=ap, objects=objects)}})
    inputs = REAL.inputs.model_copy(update={"reference_classes": {"kite": Part(ap=60, objects=objects)}})
    rows = (REAL.best.model_copy(update={"accuracy": accuracy}),)
    findings = assess(REAL.model_copy(update={"rows": rows, "inputs": inputs})).findings
    assert any(each.kind == "class" and "kite" in each.title for each in findings) == is_found
