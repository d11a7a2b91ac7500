import json

import numpy as np
import pytest

from tests.records.reports import AGAIN, DETR, INTERRUPTED, SLOWED, YOLO, edited, flat
from tests.support import wtk
from toolkit.records.statistics import replay

BEST = "trt fp16 tuned"


def gate(tmp_path, change, *options):
    result = wtk("report", edited(tmp_path, change), "--baseline", DETR, "--json", *options)
    found = json.loads(result.stdout)["reports"][0]["baseline"]["regressions"]
    assert result.exit_code == bool(found)
    return [(each["row"], each["kind"]) for each in found]


def scaled(factor, name=BEST, sizes=range(8)):
    def change(_, rows):
        for size in sizes:
            times = rows[name]["batches"][size]
            times["samples_ms"] = [sample * factor for sample in times["samples_ms"]]

    return change


@pytest.mark.parametrize(("factor", "fails"), [(1, False), (0.5, False), (1.08, False), (1.2, True)])
@pytest.mark.parametrize("name", [BEST, "torch fp32 plain"])
def test_a_slowdown_fails_beyond_the_threshold(tmp_path, name, factor, fails):
    assert gate(tmp_path, scaled(factor, name)) == [(name, "latency")] * fails


def test_the_threshold_is_a_flag_and_one_slow_size_is_enough(tmp_path):
    assert gate(tmp_path, scaled(1.2), "--max-slowdown", "25%") == []
    assert gate(tmp_path, scaled(1.2, sizes=[3])) == [(BEST, "latency")]


def test_a_median_that_moves_within_the_noise_passes(tmp_path):
    def scatter(_, rows):
        for times in rows[BEST]["batches"]:
            times["samples_ms"] = list(times["p50_ms"] * np.resize([0.5, 1.2, 1.3], 30))

    assert gate(tmp_path, scatter) == []


@pytest.mark.parametrize(
    ("name", "path", "value", "kind"),
    [
        (BEST, ("batches", 4, "first_calls_ms", 1), 90, "stall"),
        (BEST, ("batches", 0, "first_calls_ms", 1), 14, None),  # a scheduler's hiccup
        ("ort fp32 plain", ("batches", 0, "first_calls_ms", 0), 9000, "stall"),
        (BEST, ("accuracy", "matched"), 0.97, "accuracy"),
        (BEST, ("accuracy", "matched"), 0.985, None),
        (BEST, ("accuracy", "matched"), None, "accuracy"),
        (BEST, ("accuracy", "map"), 42.3, "accuracy"),
        (BEST, ("accuracy", "map_drop"), 0.55, "accuracy"),
        (BEST, ("cold", "ready_s"), 30, "resources"),
        (BEST, ("gpu_memory", "peak_mb"), 2000, "resources"),
        (BEST, ("status",), "failed", "status"),
        (BEST, ("status",), "skipped", "status"),
        ("ort fp32 plain", ("status",), "skipped", None),
    ],
)
def test_stalls_accuracy_and_lost_rows_fail_too(tmp_path, name, path, value, kind):
    def change(_, rows):
        place = rows[name]
        for step in path[:-1]:
            place = place[step]
        place[path[-1]] = value

    assert gate(tmp_path, change) == [(name, kind)] * bool(kind)


def test_other_hardware_and_inputs_warn_without_failing(tmp_path):
    def change(report, _):
        report["environment"]["gpu"]["name"] = "Tesla T4"
        report["inputs"]["sha256"] = "0"

    result = wtk("report", edited(tmp_path, change), "--baseline", DETR)
    assert result.exit_code == 0 and "No regression" in result.stdout
    assert "The hardware differs" in result.stderr and "The inputs differ" in result.stderr


def test_reports_with_nothing_in_common_do_not_pass(tmp_path):
    only_ort = edited(tmp_path, lambda report, _: report.update(rows=report["rows"][4:8]))
    result = wtk("report", only_ort, "--baseline", INTERRUPTED)
    assert result.exit_code == 2 and "no measured configuration and batch size in common" in flat(
        result.stderr
    )


def test_many_slow_calls_fail_though_the_median_stays(tmp_path):
    def every_third(_, rows):
        for times in rows[BEST]["batches"]:
            times["samples_ms"][::3] = [2 * sample for sample in times["samples_ms"][::3]]

    assert gate(tmp_path, every_third) == [(BEST, "latency")]


@pytest.mark.parametrize(("pattern", "fails"), [([4.1], False), ([4.8], True), ([4] * 9 + [200], True)])
def test_the_same_calls_are_compared_whatever_their_file_is_called(tmp_path, pattern, fails):
    def replayed(name, pattern):
        def change(report, rows):
            report["settings"]["traffic"] = {"name": name, "calls": 500, "sizes": [2] * 500}
            rows[BEST]["replay"] = replay([2] * 500, np.resize(pattern, 500).tolist()).model_dump()

        return edited(tmp_path, change, name)

    result = wtk("report", replayed("new.json", pattern), "--baseline", replayed("old.json", [4]))
    assert (result.exit_code, "traffic" in result.stdout.partition("baseline")[2]) == (fails, fails)
    assert "differs" not in result.stderr


@pytest.mark.parametrize(("factors", "fails"), [([1.2, 1.0] * 4, False), ([1.3] * 8, True)])
def test_an_unsteady_run_widens_the_limit_unless_every_size_rose_alike(tmp_path, factors, fails):
    def wandering(name, factors):
        def change(_, rows):
            for times, factor in zip(rows[BEST]["batches"], factors, strict=True):
                times["samples_ms"] = list(factor * times["p50_ms"] * np.repeat([1, 1.05, 1.15], 30))

        return edited(tmp_path, change, name)

    result = wtk("report", wandering("new.json", factors), "--baseline", wandering("old.json", [1] * 8))
    assert (result.exit_code, "ran unsteadily" in result.stderr) == (fails, not fails)


@pytest.mark.parametrize(
    ("new", "old", "outcome"),
    [(AGAIN, YOLO, "No regression"), (YOLO, AGAIN, "No regression"), (SLOWED, AGAIN, "2 regressions")],
)
def test_real_runs_pass_against_each_other_and_a_slowed_one_fails(new, old, outcome):
    result = wtk("report", new, "--baseline", old)
    assert outcome in result.stdout and result.exit_code == (new == SLOWED)
