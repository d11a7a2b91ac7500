import csv
import io
import json
from html.parser import HTMLParser

import pytest

from tests.records.reports import DETR, INTERRUPTED, YOLO, edited, flat
from tests.support import python, wtk

HOSTILE = "=cmd|<script>alert(1)</script> $x$ *y* {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.ids, self.text = [], [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]
        self.ids += [value for name, value in attributes if name == "id"]

    def handle_data(self, data):
        self.text += data


def hostile(report, _):
    report["model"]["name"] = report["environment"]["gpu"]["name"] = HOSTILE
    report["command"] = f"wtk compare {HOSTILE}"


def test_a_page_is_drawn_without_any_backend_and_needs_no_network(tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxruntime", "tensorrt_rtx", "cuda", "pynvml"]))
sys.argv[1:] = ["report", {str(edited(tmp_path, hostile))!r}, "--p99", "8ms", "-o", {str(tmp_path)!r}]
import toolkit.__main__
"""
    process = python("-c", code)
    assert "Wrote" in process.communicate()[1] and process.returncode == 0
    page = Page(tmp_path / "report.html")
    order = ["Deploy trt fp16 tuned at batch 5", "First calls", "7.0s", "Cold start", "Latency against"]
    order += ["budget 8 ms", "Accuracy", "Findings", "Environment", f"wtk compare {HOSTILE}"]
    # The verdict names the budget too, before the chart does.
    places = [(page.text.rindex if "budget" in text else page.text.index)(text) for text in order]
    assert places == sorted(places)
    assert page.tags.count("svg") == 6 and not {"script", "link", "img"} & set(page.tags)
    assert len(set(page.ids)) == len(page.ids) and {link[1:] for link in page.links} <= set(page.ids)


def test_csv_has_a_line_a_size_and_no_formula(tmp_path):
    lines = list(
        csv.DictReader(io.StringIO(wtk("report", edited(tmp_path, hostile), "--format", "csv").stdout))
    )
    (chosen,) = [line for line in lines if line["recommended"] == "yes"]
    assert len(lines) == 12 * 8 and lines[0]["report"] == f"'{HOSTILE}"
    assert [chosen[key] for key in ("backend", "precision", "batch", "p99_ms")] == ["trt", "fp16", "8", ""]
    assert float(chosen["p50_ms"]) == pytest.approx(10.3, abs=0.05)


def test_machines_stand_side_by_side_and_their_names_stay_text(tmp_path):
    result = wtk("report", DETR, edited(tmp_path, hostile), "-o", tmp_path / "both.md")
    text = (tmp_path / "both.md").read_text()
    assert "| trt fp16 tuned | 6.18 | 6.18 (+0%) |" in text and "trt fp16 tuned 6.18 6.18" in flat(
        result.stdout
    )
    assert r"| Configuration | NVIDIA H100 80GB HBM3 | =cmd\|\<script\>" in text
    assert "The models differ" in result.stderr


def test_two_reports_from_one_machine_are_told_apart():
    labels = [
        each["label"] for each in json.loads(wtk("report", DETR, INTERRUPTED, "--json").stdout)["reports"]
    ]
    assert labels == [DETR.stem, INTERRUPTED.stem]


def test_budgets_that_nothing_meets_exit_1_and_flags_override_the_profile():
    result = wtk("report", DETR, "--profile", "single-camera")
    assert result.exit_code == 0 and "Deploy trt fp16 tuned at batch 1:" in result.stdout
    result = wtk("report", DETR, "--profile", "single-camera", "--p99", "2ms")
    assert result.exit_code == 1 and "The closest is trt fp16 tuned" in flat(result.stdout)


@pytest.mark.parametrize("name", ["notes.md", "table.csv", "page.html"])
def test_only_wtks_own_files_are_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert wtk("report", DETR, "-o", tmp_path / name).exit_code == 2
    assert (tmp_path / name).read_text() == "mine"
    empty = edited(tmp_path, lambda report, _: report.update(rows=[]))
    assert [wtk("report", empty, "-o", tmp_path / "new" / name).exit_code for _ in range(2)] == [0, 0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda report, _: report.update(format=99), "Upgrade wtk"),
        (lambda report, _: report.pop("tool"), "is not a report"),
        (lambda report, _: report.pop("settings"), "is damaged: settings"),
        (lambda _, rows: rows["ort fp16 tuned"]["batches"][2].update(samples_ms=[]), "of ort fp16 tuned"),
    ],
)
def test_a_damaged_or_newer_report_is_refused(tmp_path, change, message):
    result = wtk("report", edited(tmp_path, change))
    assert result.exit_code == 2 and message in result.stderr


def test_a_profile_is_applied_whole_or_refused(tmp_path):
    (tmp_path / "mine.yaml").write_text("batch: 1-2\nprecision: fp32\nsize: 800")
    assert (
        "Deploy trt fp32 tuned at batch 2:" in wtk("report", DETR, "--profile", tmp_path / "mine.yaml").stdout
    )
    assert "did not replay" in wtk("report", DETR, "--profile", "batching-server").stderr
    assert "has batch 16,32" in wtk("report", DETR, "--profile", "offline").stderr
    assert "mAP was not checked" in wtk("report", edited(tmp_path, no_map), "--max-map-drop", 0.1).stdout


def no_map(_, rows):
    for row in rows.values():
        row["accuracy"].update(map=None, map_drop=None)


def test_a_real_disagreement_is_drawn_with_both_boxes(tmp_path):
    assert wtk("report", YOLO, "-o", tmp_path).exit_code == 0
    page = (tmp_path / "report.html").read_text()
    assert page.count('class="reference alone"') == page.count('class="found alone"') == 1
    assert "astronaut.jpg, trt fp16 tuned: 1 missed, 1 extra" in flat(page)
