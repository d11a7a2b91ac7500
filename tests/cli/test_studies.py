"""wtk soak, wtk pipeline and wtk doctor, with real workers."""

import json
import shutil
import signal

import psutil
import pytest

from tests.support import assert_gone, python, wtk
from toolkit.engine.run import build_engine

CPU = ("--device", "cpu", "--backend", "ort")


def saved(folder, kind):
    return json.loads((folder / f"{kind}.json").read_text())


def start_soak(package, monkeypatch, *options):
    """The command and its worker, once that has been under load for a while."""
    monkeypatch.setenv("TTY_COMPATIBLE", "1")  # the live display, which does not wait ten seconds
    monkeypatch.setenv("TERM", "xterm")
    process = python("-m", "toolkit", "soak", package, "--idle", "none", "--duration", "5m", *options)
    assert any("images/s" in line for line in process.stderr)
    return process, psutil.Process(process.pid).children()[0]


def test_a_soak_keeps_samples_and_pauses_and_can_be_redrawn(package):
    result = wtk(
        "soak", package, *CPU, "--duration", "2s", "--batch", "1,3", "--idle", "50ms", "--max-drop", 1
    )
    assert result.exit_code == 0, result.output
    study = saved(package, "soak")
    assert study["complete"] and sum(sample["seconds"] for sample in study["samples"]) >= 1.99
    assert all(sample["images"] % 4 == 0 and sample["host_memory_mb"] > 20 for sample in study["samples"])
    assert [(each["gap_s"], len(each["calls_ms"])) for each in study["idle"]][1:] == [(0.05, 3)]
    assert study["summary"] in (package / "soak.html").read_text()
    assert "## Over time" in wtk("report", package / "soak.json", "--format", "md").stdout


@pytest.mark.parametrize(("killed", "status", "words"), [(False, 130, "Stopped at"), (True, 1, "SIGKILL")])
def test_ctrl_c_or_a_dead_worker_keeps_what_was_measured(package, monkeypatch, killed, status, words):
    process, worker = start_soak(package, monkeypatch, *CPU)
    worker.kill() if killed else process.send_signal(signal.SIGINT)
    process.communicate()
    study = saved(package, "soak")
    assert process.returncode == status and words in study["summary"]
    assert study["samples"] and not study["complete"] and (package / "soak.html").exists()
    assert_gone([worker])


def test_a_sweep_covers_the_grid_and_leaves_out_a_corrupt_file(package, scenes, tmp_path):
    images = shutil.copytree(scenes, tmp_path / "images")
    (images / "broken.jpg").write_bytes(b"\xff\xd8 cut short")
    result = wtk(
        "pipeline", package, *CPU, "--images", images, "--workers", "1,2", "--batch", "1,4", "--quick"
    )
    assert result.exit_code == 0, result.output
    study = saved(package, "pipeline")
    rates = {(cell["workers"], cell["batch"]): cell["images_per_s"] for cell in study["cells"]}
    assert list(rates) == [(1, 1), (1, 4), (2, 1), (2, 4)] and study["images"] == 6
    good = [setting for setting, rate in rates.items() if rate >= 0.95 * max(rates.values())]
    assert tuple(study["recommended"].values()) == (*good[0], "cpu")
    assert "broken.jpg" in result.stdout and "<svg" in (package / "pipeline.html").read_text()


@pytest.mark.parametrize("name", ["soak.json", "soak.html", "pipeline.json"])
def test_a_users_own_file_is_refused_before_measuring(package, name):
    (package / name).write_text("mine")
    result = wtk(name.partition(".")[0], package, *CPU)
    assert result.exit_code == 2 and (package / name).read_text() == "mine"


def test_the_doctor_runs_each_backend_and_names_a_real_problem(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path / "file" / "cache"))
    result = wtk("doctor", "--device", "cpu", "--json", "-o", tmp_path)
    study = json.loads(result.stdout)
    assert [trial["status"] for trial in study["trials"]] == ["ok", "ok", "skipped"]
    assert all(trial["cold"]["ready_s"] > 0 and trial["version"] for trial in study["trials"][:2])
    assert result.exit_code == 1 and "not writable" in (tmp_path / "doctor.html").read_text()


def test_a_library_that_crashes_costs_only_its_own_trial(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    result = wtk("doctor", "--device", "cpu", "--json", "-o", tmp_path)
    crashed, ran, _ = json.loads(result.stdout)["trials"]
    assert result.exit_code == 1 and "SIGABRT" in crashed["reason"] and ran["status"] == "ok"


@pytest.mark.gpu
def test_the_doctor_runs_every_backend_on_the_gpu(tmp_path):
    trials = json.loads(wtk("doctor", "--json", "-o", tmp_path).stdout)["trials"]
    assert [(trial["status"], trial["device"]) for trial in trials] == [("ok", "cuda")] * 3
    assert trials[0]["architectures"] and trials[0]["fp16_speedup"] > 0 and trials[2]["build_s"] > 0


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["trt", "ort", "torch"])
def test_each_backend_soaks_and_sweeps_on_the_gpu(package, scenes, backend):
    options = ("--backend", backend, "--precision", "fp32", "--batch", "1,2", "--images", scenes)
    if backend == "trt":
        build_engine(package, "fp32", [1, 2])
    result = wtk("soak", package, *options, "--duration", "2s", "--idle", "100ms", "--max-drop", 1)
    assert result.exit_code == 0, result.output
    last = saved(package, "soak")["samples"][-1]
    assert (
        min(last[name] for name in ("clock_mhz", "temperature_c", "power_w", "gpu_used_mb", "device_ms")) > 0
    )
    result = wtk("pipeline", package, *options, "--workers", "2", "--quick")
    assert result.exit_code == 0, result.output
    cells = saved(package, "pipeline")["cells"]
    assert [cell.get("decode", "cpu") for cell in cells] == ["cpu", "cpu", "gpu", "gpu"]
    found = json.loads(wtk("detect", package, scenes, *options[:4], "--json", "--batch", 2).stdout)
    assert len(found) == 12
