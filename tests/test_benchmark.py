"""The benchmark's tables, which are drawn only after the measuring."""

import json
import sys

from tests.support import ROOT, python

sys.path.insert(0, str(ROOT / "scripts"))
from benchmarks import table

CROWDS = {"failures": ["It crashed."], "1,000 discs": [0.9, 0.6], "no disc": [0.5, 0.5]}


def test_a_failure_costs_a_part_none_of_its_other_rows():
    assert [met for *_, met in table.TARGETS["crowds"](CROWDS)] == [False, False, True]


def test_saved_results_replace_only_their_own_tables_in_a_page(tmp_path):
    kept = "Text.\n\n<!-- benchmark: tiles -->\nnot measured again\n<!-- end -->\n"
    (page := tmp_path / "page.md").write_text(f"<!-- benchmark: crowds -->\nold\n<!-- end -->\n{kept}")
    (tmp_path / "results.json").write_text(json.dumps({"crowds": {"gpu": "L4", "found": CROWDS}}))
    process = python(ROOT / "scripts/benchmark", "--work", tmp_path, "--write", page, "--parts")
    assert process.communicate() == ("", "") and process.returncode == 0
    text = page.read_text()
    assert text.endswith(kept) and "old" not in text
    assert "| On the L4 |" in text and "| 1,000 discs over no disc, GPU | 1.80 | 1.5 | **no** |" in text
