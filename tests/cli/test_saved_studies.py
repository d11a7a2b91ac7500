"""What is derived from studies that were measured on a GPU."""

import pytest

from tests.support import ROOT, wtk
from toolkit.cli.common.saved_files import assess_study, open_saved
from toolkit.pipeline.schema import Pass
from toolkit.report import html


def saved(name):
    return ROOT / "tests" / "records" / f"{name}-h100.json"


def assessed(name, **changes):
    return assess_study(open_saved(saved(name)).model_copy(update=changes))[0]


def test_a_steady_soak_passes():
    study = assessed("soak")
    assert study.passed and "Memory did not grow" in study.summary
    assert [finding.kind for finding in study.findings] == ["idle"]


def test_a_process_that_started_halfway_is_placed_and_named():
    [drop] = assessed("soak-shared").drops
    assert (drop.began_s, drop.causes[0]) == (pytest.approx(30.4, abs=1), "gpu-process")


@pytest.mark.parametrize("name", ["pipeline-resnet50", "pipeline-yolov5s"])
def test_a_gpu_that_could_do_far_more_is_never_the_bound(name):
    study = assessed(name)
    assert {cell.bound for cell in study.cells} == {"decoding"}
    assert study.recommended.workers == 8 and "With 1 worker the GPU starves" in study.findings[0].title


def test_the_gpu_is_the_bound_where_it_is_the_slower_half_and_the_smallest_such_setting_is_chosen():
    passes = [Pass(images=100, seconds=1, waited_s=0)]
    cells = [cell.model_copy(update={"passes": passes}) for cell in assessed("pipeline-yolov5s").cells]
    study = assessed("pipeline-yolov5s", cells=cells, inference_alone=dict.fromkeys(range(33), 101))
    assert study.summary.startswith("Use 1 worker at batch 1: 100 images/s, bound by the GPU")


@pytest.mark.parametrize("name", ["soak-shared", "pipeline-yolov5s"])
def test_a_page_keeps_users_text_as_text(name):
    study = assessed(name)
    named = study.model_copy(update={"model": study.model.model_copy(update={"name": "<script>"})})
    text = html.render(assess_study(named)[1])
    assert "&lt;script&gt;" in text and "<script" not in text and text.count("<svg") == 2


def test_a_sweep_of_both_decoders_recommends_the_faster_and_says_how_to_ask_for_it():
    path = ROOT / "tests/records/pipeline-yolov5s-h200.json"
    study = assess_study(open_saved(path))[0]
    assert dict(study.recommended) == {"workers": 4, "batch": 8, "decode": "gpu"}
    assert study.chosen.bound == "gpu" and "Decoding on the CPU gives 1,769 at best" in study.summary
    assert [finding.title for finding in study.findings] == ["With 1 worker the GPU starves"]
    assert 'decode="gpu").stream(paths, workers=4, batch=8)' in wtk("report", path).stdout


def test_a_study_is_not_gated_or_set_beside_a_comparison():
    result = wtk("report", saved("soak"), saved("yolov5s"))
    assert result.exit_code == 2 and "redrawn alone" in result.stderr
