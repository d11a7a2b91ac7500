"""--device cuda:N. Each runs in a process of its own, since CUDA reads its environment once."""

import json
import os

import pytest

from tests.support import python, wtk
from toolkit.cli.common import options
from toolkit.runtime.gpu import cuda


@pytest.mark.parametrize(("listed", "expected"), [(None, "1"), ("4,GPU-b,2", "GPU-b")])
def test_the_named_gpu_becomes_the_only_one_that_workers_see(monkeypatch, listed, expected):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": listed} if listed else {})
    monkeypatch.setattr(cuda, "probe", lambda: (object(), ""))
    assert options.device("CUDA:1") == "cuda" and os.environ["CUDA_VISIBLE_DEVICES"] == expected


@pytest.mark.parametrize("command", ["detect", "build-engine", "compare"])
def test_a_gpu_that_is_not_there_is_refused(tiny, scenes, command):
    process = python("-m", "toolkit", command, tiny, *[scenes] * (command == "detect"), "--device", "cuda:99")
    assert "--device cuda:99 cannot be used" in process.communicate()[1] and process.returncode == 3


def test_other_spellings_and_a_cluster_are_refused(tiny):
    for flags, complaint in (
        (["--device", "cuda:x"], "or cuda:N"),
        (["--device", "cuda:1", "--ray", "auto"], "Ray"),
    ):
        result = wtk("compare", tiny, *flags)
        assert result.exit_code == 2 and complaint in " ".join(result.stderr.split())


@pytest.mark.gpu
def test_the_first_gpu_can_be_named(tiny, scenes):
    process = python("-m", "toolkit", "detect", tiny, scenes, "--device", "cuda:0", "--json")
    out, err = process.communicate()
    assert len(json.loads(out)) == 12 and "on cuda" in err
