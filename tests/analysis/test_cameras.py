import pytest

from toolkit.analysis import cameras, loads
from toolkit.measure.cameras import search
from toolkit.records.schema import Cameras, Clip, Load, Row

CLIP = Clip(name="a.mp4", sha256="", codec="h264", width=1920, height=1080, fps=30, held_frames=2)


def load(count, dropped=0.0, p99_ms=20.0, late_ms=1.0, decoding_per_s=3000, model_per_s=6000):
    alone = {"decoding_per_s": decoding_per_s, "model_per_s": model_per_s}
    return Load(
        rate=30 * count,
        requests=1000,
        p50_ms=10,
        p99_ms=p99_ms,
        p99_interval_ms=(p99_ms, p99_ms),
        refused=0,
        batches={},
        growing=False,
        late_ms=late_ms,
        cameras=Cameras(
            count=count, dropped=dropped, least_share=1, cores_busy=2, decoded_on="cuda", **alone
        ),
    )


def row(*trials):
    return Row(backend="trt", precision="fp16", mode="tuned", device="cuda", status="ok", load=trials)


@pytest.mark.parametrize(
    ("trials", "most", "stage"),
    [
        ([load(90), load(95, dropped=0.01)], 90, "decoding"),
        ([load(30, model_per_s=1000), load(34, p99_ms=101, model_per_s=1000)], 30, "model"),
        ([load(40, dropped=0.009), load(50, dropped=0.2)], 40, "cpu"),
        ([load(90, p99_ms=200, late_ms=80)], None, "cpu"),
        ([load(10, p99_ms=90, late_ms=80)], 10, "decoding"),
    ],
)
def test_what_holds_and_what_is_the_limit(trials, most, stage):
    assert (cameras.most_held(row(*trials), 100), cameras.bottleneck(row(*trials), CLIP, 100)) == (
        most,
        stage,
    )


@pytest.mark.parametrize("guess", [0.2, 0.9, 1.2, 5])
@pytest.mark.parametrize("true", [0, 1, 7, 100, 1024])
def test_the_search_comes_within_four_percent(true, guess):
    trials = search(
        lambda count: load(count, 0.5 * (count > true)), lambda each: loads.holds(each, 100), guess * true
    )
    assert 0.96 * true <= (cameras.most_held(row(*trials), 100) or 0) <= true


def test_b_frames_that_alone_break_the_budget_are_named_first():
    slow_model = row(load(1, p99_ms=80, model_per_s=100))
    assert cameras.bottleneck(slow_model, CLIP, 50) == "decoding"
    assert "66.7 ms, which alone breaks the budget" in next(cameras.remarks(slow_model, CLIP, 50))
