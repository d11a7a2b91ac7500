"""The benchmark's table, which is drawn only after all the measuring."""

import sys

from tests.support import ROOT

sys.path.insert(0, str(ROOT / "scripts"))
from benchmarks import table


def test_parts_that_were_left_out_or_failed_cost_no_other_its_rows():
    crowds = {"failures": ["It crashed."], "1,000 discs": [0.9, 0.6], "no disc": [0.5, 0.5]}
    assert table.render({"models": {}}) == ""
    assert [met for *_, met in table.targets({"models": {}, "crowds": crowds})] == [False, False, True]
