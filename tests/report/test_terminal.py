"""Against real reports from an H100 and an H200."""

import pytest

from tests.records.reports import CANDIDATES, DETR, DETR_DEFAULT, INTERRUPTED, YOLOX_DEFAULT
from tests.support import wtk


@pytest.mark.parametrize("report", [DETR, DETR_DEFAULT, YOLOX_DEFAULT])
def test_a_comparison_fits_one_screen_with_the_verdict_last(report):
    text = wtk("report", report).stdout
    assert len(text.splitlines()) <= 36 and max(map(len, text.splitlines())) <= 100
    assert text.rpartition("\n\n")[2].startswith("Deploy trt fp16 tuned")


def test_each_row_takes_one_line_and_only_plain_rows_stall():
    lines = wtk("report", INTERRUPTED).stdout.splitlines()
    rows = [line for line in lines if line.startswith(("torch fp", "ort fp", "trt fp"))]
    assert [(line.split()[2], "!" in line) for line in rows] == [
        *[("plain", True), ("tuned", False)] * 3,
        ("plain", True),
    ]


def test_the_verdict_and_the_unfinished_row_are_said():
    text = " ".join(wtk("report", INTERRUPTED).stdout.split())
    assert "Skipped: trt fp16 tuned The run was interrupted" in text
    assert "so it makes no new recommendation" in text and "Deploy trt" not in text
    assert "Provisional verdict: trt fp32 tuned at batch 8" in text


def test_markdown_has_the_tables_in_full():
    text = wtk("report", INTERRUPTED, "--format", "md").stdout
    _, _, *lines = text.partition("New batch size")[2].split("\n\n")[1].splitlines()
    stalls = [(line.split()[3], line.count("!")) for line in lines]
    assert stalls == [("plain", 8), ("tuned", 0)] * 3 + [("plain", 8)]
    assert lines[0].endswith("156x, call 2 |")
    assert (
        "Fastest correct configuration: trt fp32 tuned, a mean of 1.30 ms a call at batch 1-8, "
        "5.4 times as fast" in text
    )


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [((), "detr-resnet-50-480"), (("--min-map", 41), "detr-resnet-50-640"), (("--p99", "1ms"), "yolox_nano")],
)
def test_real_candidates_fit_one_screen_and_follow_the_budgets(flags, chosen):
    text = wtk("report", CANDIDATES, *flags).stdout
    assert len(text.splitlines()) <= 24 and text.rpartition("\n\n")[2].startswith(f"Deploy {chosen} with")


def test_the_page_of_real_candidates_has_the_gpus_time_by_module():
    page = wtk("report", CANDIDATES, "--format", "html").stdout
    assert "model.backbone.model.layer3" in page and "The slowest layers" in page
