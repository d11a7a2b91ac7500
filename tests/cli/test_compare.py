import json
import logging
import shutil
import signal
import time
from itertools import pairwise

import numpy as np
import psutil
import pytest

import toolkit
from tests.support import ROOT, SIZE, TINY, assert_gone, export_model, python, scene, wtk, zoo
from tests.system import jobs
from toolkit.compare import measuring

SMALL = ("--device", "cpu", "--batch", "1", "--quick")


def rows(folder):
    report = json.loads((folder / "report.json").read_text())
    return {f"{row['backend']} {row['precision']} {row['mode']}": row for row in report["rows"]}


@pytest.fixture(scope="module")
def compared(tmp_path_factory, scenes):
    folder = tmp_path_factory.mktemp("compared")
    options = ("--size", SIZE, "--images", scenes, "--device", "cpu", "--batch", "1,3", "--quick")
    options += ("--pictures", 4)
    result = wtk("compare", TINY, "-o", folder, *options)
    assert result.exit_code == 0, result.output
    return folder, result, options


def test_the_report_keeps_raw_samples_cold_phases_and_agreement(compared):
    measured = {name: row for name, row in rows(compared[0]).items() if row["status"] == "ok"}
    assert list(measured) == ["torch fp32 plain", "torch fp32 tuned", "ort fp32 plain", "ort fp32 tuned"]
    for row in measured.values():
        assert (row["accuracy"]["matched"], row["accuracy"]["paired"]) == (1, 12)
        *phases, ready = row["cold"].values()
        assert sum(phases) == pytest.approx(ready, abs=1e-4) and ready > 0
        assert [times["batch"] for times in row["batches"]] == [1, 3]
        for times in row["batches"]:
            assert len(times["first_calls_ms"]) == 3
            assert min(times["samples_ms"]) <= times["p50_ms"] <= times["p99_ms"] <= max(times["samples_ms"])
    assert "eager" in measured["torch fp32 plain"]["runs"]


def test_the_table_fits_and_says_what_was_skipped_and_what_won(compared):
    folder, result, _ = compared
    assert max(len(line) for line in result.stdout.splitlines() if str(folder) not in line) <= 100
    assert "TensorRT runs only on an NVIDIA GPU" in result.stdout
    best = json.loads((folder / "report.json").read_text())["verdict"]["recommended"]
    assert f"toolkit.load runs {best['backend']} fp32 tuned" in result.stdout
    assert toolkit.load(folder, device="cpu", max_batch=1).backend == best["backend"]


@pytest.mark.slow
def test_only_a_stale_export_is_made_again(compared, tmp_path):
    folder = shutil.copytree(compared[0], tmp_path / "copy")
    again = ("compare", TINY, "-o", folder, *compared[2], "--backends", "ort")
    assert "is up to date" in wtk(*again).stderr
    assert "NMS at IoU 0.6" in wtk(*again, "--iou", 0.6).stderr


@pytest.mark.parametrize("method", ["--modes tuned", "--thorough"])  # by default, plain may be cut short
def test_a_first_start_and_a_restart_are_measured_apart(package, scenes, method):
    flags = f"--device cpu --batch 1 --backends ort --json {method}"
    result = wtk("compare", package, "--images", scenes, *flags.split())
    row = json.loads(result.stdout)["rows"][0]
    assert 0 < row["first_start"]["ready_s"] != row["cold"]["ready_s"]
    assert row["batches"][0]["p99_interval_ms"]


def test_a_model_that_finds_nothing_is_not_verified_and_not_recommended(tmp_path):
    export_model(zoo("Blind"), tmp_path)
    result = wtk("compare", tmp_path, *SMALL, "--backends", "ort")
    assert "not verified" in result.stdout and "Fastest" not in result.stdout
    assert rows(tmp_path)["ort fp32 tuned"]["accuracy"]["matched"] is None


@pytest.mark.slow
def test_a_changed_source_is_not_taken_for_the_exported_model(tmp_path, scenes):
    code = shutil.copy(ROOT / "models" / "tiny.py", tmp_path / "mine.py")
    export_model(f"{code}:yolov8", tmp_path / "out", scenes)
    code.write_text(code.read_text().replace("-2.0", "-20.0"))
    wtk("compare", tmp_path / "out", *SMALL, "--backends", "torch", "--images", scenes)
    plain = rows(tmp_path / "out")["torch fp32 plain"]
    assert "gone or changed" in plain["runs"] and plain["accuracy"]["paired"] == 12


@pytest.mark.slow
def test_an_edit_to_an_imported_module_makes_the_export_stale(tmp_path, scenes):
    code = shutil.copy(ROOT / "models" / "tiny.py", tmp_path / "my_net.py")
    (tmp_path / "entry.py").write_text("from my_net import yolov8 as build")
    export_model(f"{tmp_path / 'entry.py'}:build", tmp_path / "out", scenes)
    code.write_text(code.read_text().replace("mass + 0.01", "mass + 0.02  "))
    options = ("-o", tmp_path / "out", "--size", SIZE, "--precision", "fp32", "--backends", "ort", *SMALL)
    _, err = python("-m", "toolkit", "compare", f"{tmp_path / 'entry.py'}:build", *options).communicate()
    assert "Exported to" in err and "up to date" not in err
    assert (tmp_path / "out" / "model.fp16.onnx").exists()


def test_annotations_give_each_row_its_map(package, scenes, tmp_path):
    for seed in range(6):
        truth = scene(seed)
        centred = np.hstack(
            [truth.boxes[:, :2] + truth.boxes[:, 2:], 2 * (truth.boxes[:, 2:] - truth.boxes[:, :2])]
        )
        np.savetxt(tmp_path / f"{seed}.txt", np.column_stack([truth.labels, centred / 2 / SIZE]), "%g")
    result = wtk(
        "compare", package, *SMALL, "--backends", "ort", "--images", scenes, "--annotations", tmp_path
    )
    accuracy = rows(package)["ort fp32 tuned"]["accuracy"]
    assert accuracy["map"] == 100 and accuracy["map_drop"] == 0
    assert "whose mAP is 100.00" in " ".join(result.stdout.split())


def test_a_crashed_worker_costs_only_its_row(package, scenes, monkeypatch):
    real = measuring.run_worker

    def crash_plain_rows(work, job, *options):
        if work is measuring.measure_row and job.row.mode == "plain":
            return real(jobs.crash, job, env={"PYTHONPATH": str(ROOT)})
        return real(work, job, *options)

    monkeypatch.setattr(measuring, "run_worker", crash_plain_rows)
    result = wtk("compare", package, *SMALL, "--backends", "ort", "--images", scenes)
    assert result.exit_code == 1
    assert (
        "Failed: ort fp32 plain" in result.stdout and "SIGABRT" in rows(package)["ort fp32 plain"]["reason"]
    )
    assert rows(package)["ort fp32 tuned"]["status"] == "ok"


@pytest.mark.parametrize(("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupt_keeps_finished_rows_and_leaves_no_worker(package, sent, status):
    process = python("-m", "toolkit", "compare", package, *SMALL, "--backends", "torch")
    workers = []
    while not workers and process.poll() is None:
        time.sleep(0.05)
        workers = psutil.Process(process.pid).children() if (package / "report.json").exists() else []
    time.sleep(0.5)
    process.send_signal(sent)
    process.communicate()
    assert process.returncode == status
    assert_gone(workers)
    saved = rows(package)
    assert (
        saved["torch fp32 tuned"]["status"] == "ok" and "interrupted" in saved["torch fp32 plain"]["reason"]
    )
    assert json.loads((package / "report.json").read_text())["verdict"]["recommended"] is None
    assert "Provisional verdict: torch fp32 tuned at batch 1" in (package / "report.html").read_text()

    result = wtk("compare", package, *SMALL, "--backends", "torch", "--resume")
    assert result.exit_code == 0 and "1/1 torch fp32 plain" in result.stderr
    assert rows(package)["torch fp32 tuned"] == saved["torch fp32 tuned"]
    assert toolkit.load(package, device="cpu", max_batch=1).backend == "torch"


def test_someone_elses_report_is_not_overwritten(package):
    (package / "report.json").write_text('{"rows": []}')
    assert wtk("compare", package, *SMALL).exit_code == 2
    assert (package / "report.json").read_text() == '{"rows": []}'


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "asked", [("--device", "cuda"), ("--backends", "trt"), ("--backends", "ort,trt", *SMALL)]
)
def test_asking_for_a_gpu_that_is_not_there_exits_3(package, asked):
    result = wtk("compare", package, *asked)
    assert result.exit_code == 3 and "GPU" in result.output


def test_someone_elses_page_is_not_overwritten(package):
    (package / "report.html").write_text("mine")
    result = wtk("compare", package, *SMALL, "--backends", "ort")
    assert result.exit_code == 0 and "wrote no page" in result.stderr
    assert (package / "report.html").read_text() == "mine"


def test_the_page_shows_images_with_both_sets_of_boxes_and_the_command(compared):
    report, page = (
        json.loads((compared[0] / "report.json").read_text()),
        (compared[0] / "report.html").read_text(),
    )
    assert page.count("data:image/jpeg") == len(report["pictures"]) == 4
    assert page.count('<g class="reference">') == page.count('<g class="found">') == 8
    assert "--batch 1,3" in report["command"] and report["command"] in page


def test_traffic_is_replayed_and_a_budget_that_nothing_meets_exits_1(package, scenes, tmp_path, caplog):
    (tmp_path / "calls.log").write_text("batch_size=1\nbatch_size=3\nbatch_size=1\n" * 40)
    (tmp_path / "site.yaml").write_text("traffic: calls.log\np99: 1us\n")
    options = ("--device", "cpu", "--quick", "--backends", "ort", "--images", scenes)
    result = wtk("compare", package, *options, "--profile", tmp_path / "site.yaml")
    assert result.exit_code == 1 and "The closest is ort fp32 tuned" in result.stdout
    report = json.loads((package / "report.json").read_text())
    assert report["settings"]["traffic"]["sizes"] == [1, 3, 1] * 40 and report["pictures"] == []
    exported = "wtk export models/tiny.py:yolov8 -o 'my package' --size 96x96"
    assert report["command"].startswith(f"{exported}\nwtk compare 'my package'")
    assert len(rows(package)["ort fp32 plain"]["replay"]["samples_ms"]) == 120
    assert wtk("report", package, "--p99", "10s").exit_code == 0

    logging.getLogger("toolkit").propagate = True
    assert toolkit.load(package, device="cpu").max_batch == 3
    assert "Nothing in the report is inside its budgets" in caplog.text


def test_a_profile_for_another_size_is_refused(package, tmp_path):
    (tmp_path / "site.yaml").write_text("size: 640")
    for command in ("compare", "build-engine"):
        result = wtk(command, package, "--profile", tmp_path / "site.yaml")
        assert result.exit_code == 2 and "asks for size 640x640" in result.stderr


def test_the_likely_winner_comes_first_with_a_provisional_verdict_and_the_time_is_accounted_for(compared):
    folder, result, _ = compared
    said = [
        " left] 1/4 ort fp32 tuned",
        "Provisional verdict: ort fp32 tuned",
        "2/4 torch fp32 tuned",
        "4/4 torch fp32 plain",
    ]
    assert (places := list(map(result.stderr.index, said))) == sorted(places)
    steps = json.loads((folder / "report.json").read_text())["steps"]
    assert [step["kind"] for step in steps] == ["export", "reference", *["row"] * 4]
    assert all(a["start_s"] + a["seconds"] <= b["start_s"] + 0.02 for a, b in pairwise(steps))
    assert "4 configurations 0:" in result.stdout
    assert "Where the time went" in (folder / "report.html").read_text()


@pytest.mark.parametrize("flags", ["--quick --thorough", "--resume --ray local"])
def test_flags_that_contradict_each_other_are_refused(tiny, flags):
    result = wtk("compare", tiny, *flags.split())
    assert result.exit_code == 2 and all(flag in result.stderr for flag in flags.split()[:2])
