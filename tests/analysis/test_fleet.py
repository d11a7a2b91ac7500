import pytest

from tests.support import ROOT, wtk
from toolkit.analysis import cost, fleet
from toolkit.analysis.assessment import assess, open_report
from toolkit.errors import BadInput


def merged(**prices):
    """The same rows on an H100, and with every call slowed by 20%."""
    files = {"fast": "yolov5s-h100-again.json", "slow": "yolov5s-h100-slowed.json"}
    parts = [
        cost.priced(open_report(ROOT / "tests/records" / file), prices.get(name), name)
        for name, file in files.items()
    ]
    return fleet.merge(parts, {}, True)


@pytest.mark.parametrize(
    ("prices", "words"),
    [
        ({}, "fast is the fastest"),
        ({"fast": 4, "slow": 4}, "fast is the cheapest"),
        ({"fast": 4, "slow": 2}, "slow is the cheapest"),
        ({"slow": 2}, "To rank fast by cost"),
    ],
)
def test_the_type_to_buy_follows_the_prices(prices, words):
    assert words in merged(**prices).purchase


def test_a_type_that_lost_its_tuned_row_is_no_candidate():
    fast, slow = fleet.split(merged(fast=4, slow=1))
    plain = tuple(row for row in slow.rows if row.mode == "plain")
    left = fleet.merge([fast, assess(slow.model_copy(update={"rows": plain}))], {}, True)
    assert "fast is the only candidate" in left.purchase


def test_a_fleets_report_reopens_whole_and_can_be_priced_again_and_gated(tmp_path):
    report, path = merged(fast=4, slow=4), tmp_path / "report.json"
    path.write_text(report.model_dump_json())
    assert open_report(path) == report
    assert "slow is the cheapest" in wtk("report", path, "--price", "Slow=1").stdout
    assert wtk("report", path, "--baseline", path).exit_code == 0


def test_a_lost_type_fails_the_gate_and_a_new_one_is_not_gated(tmp_path):
    whole = merged()
    files = {"whole": whole, "lost": fleet.merge(fleet.split(whole)[:1], {"slow": "It died."}, True)}
    for name, report in files.items():
        (tmp_path / name).write_text(report.model_dump_json())
    assert wtk("report", tmp_path / "lost", "--baseline", tmp_path / "whole").exit_code == 1
    result = wtk("report", tmp_path / "whole", "--baseline", tmp_path / "lost", "-o", tmp_path / "page.md")
    assert result.exit_code == 0 and "no slow" in result.stderr


def test_a_price_names_one_machine():
    names = ["L4", "L40S", "NVIDIA A100 40GB", "NVIDIA A100 80GB"]
    assert cost.match_prices({"l4": 1, "a100-80gb": 2}, names) == {"L4": 1, "NVIDIA A100 80GB": 2}
    for wrong in ("A100", "T4"):
        with pytest.raises(BadInput, match="Use one of"):
            cost.match_prices({wrong: 1}, names)
