import pytest

from tests.records.reports import ADAPTIVE, INTERRUPTED, SETTINGS, detr, edited, row
from toolkit.accuracy.matching import floors
from toolkit.analysis.assessment import assess, open_report
from toolkit.records.schema import Shrunk


def found(report, kind):
    return [finding for finding in report.findings if finding.kind == kind]


def rows(finding):
    return [key.name for key in finding.rows]


def test_in_a_real_report_every_plain_row_stalls_and_no_tuned_one():
    (stall,) = found(detr(), "stall")
    assert rows(stall) == [row.name for row in detr().rows if row.mode == "plain"]
    assert "at batch 1-8; call 1 at batch 1 took 6,998 ms" in stall.evidence[-1]


def test_rows_that_were_cut_short_still_show_their_stalls_their_switching_and_the_compiling():
    report = open_report(ADAPTIVE)
    assert [row.name for row in report.rows if not row.cut_short] == [report.recommended.name]
    for kind in "stall", "switching", "fp16":
        assert list(map(rows, found(report, kind))) == list(map(rows, found(detr(), kind)))
    assert "compiling its kernels took 49.8 s in 7 processes" in found(report, "cold-start")[-1].evidence[1]


def test_torchscripts_stall_is_on_the_second_call():
    assert "call 2" in found(open_report(INTERRUPTED), "stall")[0].evidence[0]


def test_only_one_tensorrt_profile_pays_for_switching_sizes():
    (switching,) = found(detr(), "switching")
    assert rows(switching) == ["trt fp32 plain", "trt fp16 plain"] and "+56%" in switching.evidence[1]


def test_fp16_that_gains_nothing_is_found_and_fp16_that_gains_is_not():
    assert rows(found(open_report(INTERRUPTED), "fp16")[0]) == ["torch fp16 plain", "trt fp16 plain"]
    assert found(detr(), "fp16") == []


def test_the_dominant_cold_phase_and_the_copies_are_named():
    imports, prepare, empty = found(detr(), "cold-start")
    assert "imports" in imports.title and rows(imports) == ["torch fp32 tuned"]
    assert "warm-up" in prepare.title and "10.6 of 12.5 s" in prepare.evidence[1]
    assert rows(empty) == ["trt fp32 tuned", "trt fp16 tuned"]
    assert found(detr(), "copies")[0].evidence == ("trt fp16 tuned: 4.22 of 10.3 ms at batch 8 (41%)",)


def test_cpu_nodes_and_other_processes_are_found_and_no_cause_is_stated_as_fact(tmp_path):
    def plant(_, by_name):
        by_name["ort fp32 plain"]["cpu_operators"] = {"Gather": 3, "Det": 1}
        by_name["trt fp16 tuned"]["neighbours"] = {"count": 2, "memory_mb": 1500}

    report = open_report(edited(tmp_path, plant))
    assert found(report, "cpu-nodes")[0].evidence == ("ort fp32 plain: 3 Gather, 1 Det",)
    assert report.findings[0].evidence == ("trt fp16 tuned: 2 other processes held 1,500 MB",)
    assert found(detr(), "cpu-nodes") == found(detr(), "neighbours") == []
    assert all(each.remedy and ("likely" in each.cause.lower() or not each.cause) for each in report.findings)


def test_time_that_depends_on_the_picture_names_both_images(tmp_path):
    def plant(_, by_name):
        times = {"fastest": "sky.jpg", "fastest_ms": 2, "slowest": "crowd.jpg", "slowest_ms": 9}
        by_name["ort fp32 plain"]["uneven"] = {"batch": 1, **times}

    (finding,) = found(open_report(edited(tmp_path, plant)), "pictures")
    assert rows(finding) == ["ort fp32 plain"] and found(detr(), "pictures") == []
    assert (
        "crowd.jpg takes 9" in finding.evidence[0] and "4.5 times as long as sky.jpg" in finding.evidence[0]
    )


def test_int8_is_recommended_only_if_it_is_correct_and_is_faulted_if_it_gains_nothing():
    def judged(ms, **accuracy):
        measured = row("trt fp32 tuned", 3), row("trt fp16 tuned", 2), row("trt int8 tuned", ms, **accuracy)
        settings = SETTINGS.model_copy(update={"floors": floors(0, ["int8"])})
        return assess(detr().model_copy(update={"rows": measured, "settings": settings}))

    assert judged(1.4, matched=0.92).recommended.precision == "int8" and not found(judged(1.4), "int8")
    for accuracy in {"matched": 0.88}, {"map_drop": 0.8}:
        assert [each.precision for each in judged(1.4, **accuracy).verdict.ranking] == ["fp16", "fp32"]
    (finding,) = found(judged(1.97), "int8")
    assert rows(finding) == ["trt int8 tuned"] and finding.evidence[0].endswith("in FP16")


@pytest.mark.parametrize(
    ("maps", "advised"),
    [((None, None), ["--size 1280", "--tile"]), ((30, 28), ["--tile"]), ((30, 20), ["--size 1280"])],
)
def test_for_shrunk_pictures_only_map_tells_whether_a_larger_size_or_tiles_would_help(maps, advised):
    report = open_report(ADAPTIVE)
    changes = {
        "source": report.inputs.source.model_copy(update={"matched": 0, "better_flags": "--size 1280"}),
        "shrunk": Shrunk(images=report.inputs.count, factor=6),
        "source_map": maps[0],
        "reference_map": maps[1],
    }
    report = report.model_copy(update={"inputs": report.inputs.model_copy(update=changes)})
    (finding,) = found(assess(report), "canvas")
    assert [flag for flag in ("--size 1280", "--tile") if flag in finding.remedy] == advised
