"""Finding drops in made series."""

import numpy as np
import pytest

from tests.support import ROOT
from toolkit.analysis.assessment import open_report
from toolkit.report import html
from toolkit.soak.findings import assess
from toolkit.soak.schema import Idle, Sample, Soak
from toolkit.soak.timeline import BoundedSamples
from toolkit.soak.view import document

REAL = open_report(ROOT / "tests/records/yolov5s-h100.json")


def levels(*parts):
    """From (value, count) or (first, last, count)."""
    return np.concatenate([np.linspace(part[0], part[-2], part[-1]) for part in parts])


def samples(rates, noise=0.02, seed=0, **readings):
    noisy = rates * np.exp(np.random.default_rng(seed).normal(0, noise, len(rates)))
    return [
        Sample(
            **{"at_s": at, "seconds": 1000 / rate, "images": 1000, "slowest_ms": 20}
            | {name: values[at] for name, values in readings.items()}
        )
        for at, rate in enumerate(noisy)
    ]


def judge(rates, max_drop=0.1, idle=(), **made):
    return assess(
        Soak(
            **{name: getattr(REAL, name) for name in ("created", "environment", "model")},
            row=REAL.recommended,
            complete=True,
            batches=(1, 2),
            duration_s=len(rates),
            max_drop=max_drop,
            idle=idle,
            samples=samples(rates, **made),
        )
    )


@pytest.mark.parametrize("noise", [0, 0.01, 0.05, 0.15])
@pytest.mark.parametrize("length", [30, 180, 600])
def test_a_flat_series_raises_no_alarm(noise, length):
    for seed in range(8):
        memory = 500 + np.random.default_rng(seed).uniform(0, 30, length)
        result = judge(levels((75, length)), noise=noise, seed=seed, host_memory_mb=memory)
        assert result.passed and result.findings == ()


@pytest.mark.parametrize("rates", [levels((50, 75, 20), (75, 160)), levels((75, 60), (95, 10), (75, 110))])
def test_neither_warming_up_nor_the_end_of_a_burst_is_a_drop(rates):
    assert judge(rates).drops == ()


@pytest.mark.parametrize("at", [10, 90, 170])
def test_a_step_is_placed_and_sized_and_fails_only_beyond_the_limit(at):
    rates = levels((75, at), (60, 180 - at))
    result = judge(rates)
    [drop] = result.drops
    assert (drop.kind, drop.began_s, drop.ended_s) == ("step", at, None)
    assert drop.share == pytest.approx(0.2, abs=0.03)
    assert "nothing measured explains it" in result.findings[0].title
    assert not result.passed and judge(rates, max_drop=0.3).passed


def test_a_sag_that_recovers_and_a_later_sinking_each_get_their_own_cause():
    result = judge(
        levels((75, 150), (50, 60), (75, 120), (75, 32, 60), (32, 210)),
        other_processes=levels((0, 150), (1, 60), (0, 390)),
        clock_mhz=levels((1900, 330), (1900, 800, 60), (800, 210)),
        temperature_c=levels((50, 88, 340), (88, 260)),
        throttled=[()] * 330 + [("heat",)] * 270,
    )
    sag, sinking = result.drops
    assert (sag.began_s, sag.ended_s, sag.causes) == (150, 210, ("gpu-process",))
    assert (sinking.kind, sinking.ended_s, sinking.causes) == ("drift", None, ("heat",))
    assert (sinking.began_s, sinking.lowest) == (pytest.approx(330, abs=8), pytest.approx(32, abs=1.5))
    assert "from 0 to 1 at 2:30" in result.findings[0].evidence[1]
    assert html.render(document(result)).count("<svg") == 2


def test_two_steps_without_a_recovery_are_two_drops():
    result = judge(levels((75, 60), (50, 60), (32, 60)), other_cores=levels((0, 120), (15, 60)))
    assert [(drop.began_s, drop.causes) for drop in result.drops] == [(60, ()), (120, ("cpu-load",))]


@pytest.mark.parametrize("cycle", [levels((75, 5), (35, 5)), levels((75, 3), (10, 2))])
def test_a_rate_that_begins_to_swing_is_a_drop(cycle):
    result = judge(np.append(levels((75, 300)), np.resize(cycle, 300)))
    assert not result.passed and result.drops[0].began_s == pytest.approx(303, abs=4)


def test_memory_is_said_not_to_have_grown_only_if_it_was_seen_not_to():
    flat, late = levels((75, 600)), [*levels((500, 500), (500, 3000, 99)), None]
    assert judge(flat, host_memory_mb=late).summary.endswith("Memory grew.")
    assert "rose by 100 MB" in judge(flat, host_memory_mb=levels((500, 400), (600, 200))).summary
    assert "emory" not in judge(flat).summary


def test_a_slow_drift_is_found_from_where_it_began():
    [drop] = judge(levels((75, 300), (75, 55, 300))).drops
    assert (drop.kind, drop.began_s) == ("drift", pytest.approx(300, abs=30))


@pytest.mark.parametrize(
    "readings",
    [
        {"other_processes": levels((0, 20), (1, 160))},  # long before
        {"clock_mhz": levels((1980, 90), (1950, 90)), "throttled": [("power",)] * 180},  # far too little
        {"temperature_c": levels((40, 70, 180))},
        {"other_cores": levels((0, 90), (1, 90)), "own_cores": levels((1, 180))},  # with 14 to spare
    ],
)
def test_a_change_that_cannot_account_for_a_drop_is_not_blamed(readings):
    [drop] = judge(levels((75, 90), (40, 90)), **readings).drops
    assert drop.causes == ()


@pytest.mark.parametrize("reading", ["host_memory_mb", "gpu_memory_mb"])
def test_a_leak_is_found_and_a_single_allocation_is_not(reading):
    flat = levels((75, 600))
    [leak] = judge(flat, **{reading: levels((500, 240), (500, 600, 360)) // 2 * 2}).findings
    assert leak.kind == "leak" and "from 4:0" in leak.title and "1,000 MB an hour" in leak.evidence[0]
    for harmless in (levels((500, 400), (600, 200)), levels((400, 500, 100), (500, 500))):
        assert judge(flat, **{reading: harmless}).findings == ()


def test_one_frozen_call_is_named_and_is_no_drop():
    result = judge(levels((75, 50), (20, 1), (75, 49)), slowest_ms=levels((20, 50), (2500, 1), (20, 49)))
    assert result.passed and "2,500 ms at 0:50" in result.findings[0].evidence[0]


def test_a_slow_call_after_a_pause_is_tied_to_the_clock_only_if_that_sank():
    for clock, tied in ((210, True), (1900, False)):
        idle = [Idle(gap_s=0, calls_ms=[2, 2]), Idle(gap_s=5, calls_ms=[9, 11, 10], clock_mhz=clock)]
        [finding] = judge(levels((75, 30)), idle=idle, clock_mhz=levels((1900, 30))).findings
        assert "5.0 times" in finding.title and ("sunk" in finding.evidence[-1]) == tied


def test_a_long_soak_keeps_few_samples_and_every_image_and_its_drop():
    timeline, made = (
        BoundedSamples(100),
        samples(levels((75, 3000), (50, 2000)), clock_mhz=levels((1900, 5000))),
    )
    for sample in made:
        timeline.add(sample)
        assert len(timeline.samples) <= 100
    assert sum(sample.images for sample in timeline.samples) == 5_000_000
    assert {sample.clock_mhz for sample in timeline.samples} == {1900}
    [drop] = assess(judge(levels((75, 1))).model_copy(update={"samples": timeline.samples})).drops
    assert drop.began_s == pytest.approx(3000, abs=64)
