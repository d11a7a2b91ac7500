"""What a type checker makes of a program that uses wtk."""

import re

import pytest

from tests.support import ROOT, python

PROGRAM = """
import toolkit
detector = toolkit.load("x", "trt", precision="fp16", device="cuda")
print(detector(["a.jpg"])[0].boxes, [found.error for found in detector.stream(["a.jpg"])])
toolkit.load("x", precision="fp61")
detector(["a.jpg"])[0].bxoes
next(detector.stream(["a.jpg"])).bxoes
toolkit.laod("x")
"""


@pytest.mark.slow
def test_mypy_rejects_misspelt_arguments_and_fields(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    out, err = python("-m", "mypy", str(tmp_path / "program.py"), cwd=ROOT).communicate()
    assert re.findall(r"program.py:(\d+): error", out) == ["5", "6", "7", "8"], out + err
