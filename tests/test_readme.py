import re
import shlex

import pytest

from tests.support import ROOT, python


@pytest.mark.slow
@pytest.mark.tensorrt
def test_the_readmes_steps_run_as_written(tmp_path):
    for folder in ("models", "toolkit"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    blocks = re.findall(r"```(?:sh|python)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    steps, program = [block for block in blocks if "build/tiny" in block]
    for arguments in [
        *(["-m", "toolkit", *shlex.split(line)[1:]] for line in steps.splitlines()),
        ["-c", program],
    ]:
        process = python(*arguments, cwd=tmp_path)
        out, err = process.communicate()
        assert process.returncode == 0, err
    assert "['red']" in out
