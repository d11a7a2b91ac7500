"""Against a real report: YOLOv5s on an H100, interrupted before its last row."""

from rich.console import Console

from tests.records.reports import INTERRUPTED
from toolkit.analysis.assessment import open_report
from toolkit.report.comparison import document
from toolkit.report.terminal import render


def printed():
    console = Console(width=100, color_system=None)
    with console.capture() as captured:
        console.print(render(document({"H100": open_report(INTERRUPTED)}, None, [])))
    return captured.get()


def test_each_row_takes_one_line_and_only_plain_rows_stall():
    _, _, _, *lines = printed().partition("New batch size")[2].partition("\n\n")[0].splitlines()
    assert [(line.split()[2], line.count("!")) for line in lines] == [("plain", 8), ("tuned", 0)] * 3 + [
        ("plain", 8)
    ]
    assert lines[0].endswith("156x, call 2")


def test_the_verdict_and_the_unfinished_row_are_said():
    text = " ".join(printed().split())
    assert (
        "Fastest correct configuration: trt fp32 tuned, 1.30 ms a call at batch 1-8, 5.4 times as fast"
        in text
    )
    assert "Skipped: trt fp16 tuned The run was interrupted" in text
    assert "so it makes no new recommendation" in text and "Deploy trt" not in text
    assert "Provisional verdict: trt fp32 tuned at batch 8" in text
