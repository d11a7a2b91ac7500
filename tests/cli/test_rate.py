import json

import pytest

from tests.support import wtk

FLAGS = "--quick --batch 1-4 --backends ort --precision fp32 --modes tuned --device cpu --json"


def compare(package, scenes, *flags):
    result = wtk("compare", package, "--images", scenes, *FLAGS.split(), *flags)
    report = json.loads(result.stdout)
    return result.exit_code, report, report["rows"][0]["load"]


def test_a_rate_from_a_profile_is_sent_and_judged(package, scenes, tmp_path):
    (profile := tmp_path / "profile.yaml").write_text("rate: 50/s\ninput: JPEG\np99: 2s")
    status, report, (load,) = compare(package, scenes, "--profile", profile)
    assert status == 0 and report["settings"]["arrivals"] == {"rate": 50, "input": "jpeg"}
    assert (load["rate"], load["refused"], load["growing"]) == (50, 0, False)
    assert sum(int(size) * count for size, count in load["batches"].items()) == load["requests"] == 100
    assert 0 < load["p50_ms"] <= load["p99_ms"] and "serves 50.0 requests/s" in report["verdict"]["reason"]


@pytest.mark.slow
@pytest.mark.parametrize("rate", ["100", "max"])
def test_the_summary_gives_no_warm_figure_in_the_place_of_one_under_load(package, scenes, rate):
    flags = f"--batch 1 --backends ort --precision fp32 --device cpu --rate {rate} --p99 2s --thorough"
    text = wtk("compare", package, "--images", scenes, *flags.split()).stdout
    plain, _ = json.loads((package / "report.json").read_text())["rows"]
    assert plain["mode"] == "plain" and plain["batches"][0]["p99_interval_ms"] and not plain["load"]
    shown = {cells[2]: cells[5:7] for line in text.splitlines() if (cells := line.split())[:1] == ["ort"]}
    p99, images_per_s = shown["plain"]
    assert p99 == "-" and (images_per_s == "-") == (rate == "max")
    assert all(float(cell.replace(",", "")) > 0 for cell in shown["tuned"])
    assert "Not every row is put under load" in " ".join(text.split())


def test_a_rate_that_would_drown_it_exits_1(package, scenes):
    status, report, (load,) = compare(package, scenes, "--rate", "20k", "--input", "array")
    assert status == 1 and load["refused"] > 0.1 and "refuses" in report["verdict"]["reason"]


@pytest.mark.slow
def test_the_highest_rate_lies_between_one_that_held_and_one_that_did_not(package, scenes):
    status, report, loads = compare(package, scenes, "--rate", "max", "--p99", "200ms")
    assert status == 0 and "the highest rate" in report["verdict"]["reason"]
    assert loads[0]["p99_ms"] <= 200 and (loads[-1]["growing"] or loads[-1]["p99_ms"] > 200)
    assert "Latency against rate" in (package / "report.html").read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--rate max", "Add that, as in --p99"),
        ("--rate 0", "not a rate"),
        ("--rate 1,500", "not a rate"),
        ("--input jpeg", "Add a rate"),
        ("--rate 5 --input png", "Use files, jpeg or array"),
        ("--rate 5 --modes plain", "tuned mode"),
    ],
)
def test_flags_that_cannot_be_met_are_refused(tiny, flags, words):
    result = wtk("compare", tiny, *flags.split())
    assert result.exit_code == 2 and words in result.stderr
